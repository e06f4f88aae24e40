"""Short digests of a table, by which a saved state notices other data."""

import hashlib
import json
import os

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint

_DIGEST_ROWS, _DIGEST_BYTES = 4096, 8 << 20


def digest_of_values(table: pa.Table) -> str:
    """Of evenly spaced rows. A folder that all of a column's strings share may change."""
    affordable = max(_DIGEST_BYTES * table.num_rows // max(table.nbytes, 1), 2)
    rows = np.linspace(0, table.num_rows - 1, min(table.num_rows, _DIGEST_ROWS, affordable))
    state = hashlib.blake2b(digest_size=6)
    for name in sorted(table.column_names):
        column = table[name].take(rows.astype(np.int64)).combine_chunks()
        column = getattr(column, "storage", column)
        # As Python objects, times would depend on whether pandas is installed.
        is_time = pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type)
        values = (column.view(f"int{column.type.bit_width}") if is_time else column).to_pylist()
        if texts := [value for value in values if isinstance(value, str)]:
            shared = os.path.commonprefix(texts).rfind("/") + 1  # noqa: RUF071
            values = [value and value[shared:] for value in values]
        state.update(json.dumps(values, default=str).encode())
    return state.hexdigest()


def digest_of_numbers(table: pa.Table) -> str:
    """All that a state of format 1 knows of a table."""
    rows = np.linspace(0, table.num_rows - 1, min(table.num_rows, 64)).astype(np.int64)
    numeric = [
        c for c in table.columns if pa.types.is_integer(c.type) or pa.types.is_floating(c.type)
    ]
    values = [column.take(rows).to_numpy().astype(np.float64) for column in numeric]
    return fingerprint.digest(*map(np.nan_to_num, values))
