"""Short digests of a table, by which a saved state notices other data."""

import hashlib
import json
import os
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint
from raydl.storage.stores.urls import unsigned

_DIGEST_ROWS, _DIGEST_BYTES = 4096, 8 << 20
_ROWS_SEARCHED_FOR_SIGNATURES = 16


def digest_of_values(table: pa.Table, ignore_signatures: bool = False) -> str:
    """Of evenly spaced rows. A folder that all of a column's strings share may change.

    With `ignore_signatures`, URLs may be signed again.
    """
    size = table.nbytes
    if ignore_signatures:  # Their length must not decide which rows are taken.
        size -= sum(column.nbytes for column in table.columns if _has_signatures(column))
    affordable = max(_DIGEST_BYTES * table.num_rows // max(size, 1), 2)
    rows = np.linspace(0, table.num_rows - 1, min(table.num_rows, _DIGEST_ROWS, affordable))
    state = hashlib.blake2b(digest_size=6)
    for name in sorted(table.column_names):
        column = table[name].take(rows.astype(np.int64)).combine_chunks()
        column = getattr(column, "storage", column)
        # As Python objects, times would depend on whether pandas is installed.
        is_time = pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type)
        values = (column.view(f"int{column.type.bit_width}") if is_time else column).to_pylist()
        if ignore_signatures and _has_text(column):
            values = _unsigned(values)
        if texts := [value for value in values if isinstance(value, str)]:
            shared = os.path.commonprefix(texts).rfind("/") + 1  # noqa: RUF071
            values = [value and value[shared:] for value in values]
        state.update(json.dumps(values, default=str).encode())
    return state.hexdigest()


def _has_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return "string" in str(column.type)


def _has_signatures(column: pa.ChunkedArray) -> bool:
    if not _has_text(column):
        return False
    step = max(len(column) // _ROWS_SEARCHED_FOR_SIGNATURES, 1)
    values = [column[row].as_py() for row in range(0, len(column), step)]
    return bool(_unsigned(values) != values)


def _unsigned(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unsigned(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_unsigned, value))
    return unsigned(value) if isinstance(value, str) else value


def digest_of_numbers(table: pa.Table) -> str:
    """All that a state of format 1 knows of a table."""
    rows = np.linspace(0, table.num_rows - 1, min(table.num_rows, 64)).astype(np.int64)
    numeric = [
        c for c in table.columns if pa.types.is_integer(c.type) or pa.types.is_floating(c.type)
    ]
    values = [column.take(rows).to_numpy().astype(np.float64) for column in numeric]
    return fingerprint.digest(*map(np.nan_to_num, values))
