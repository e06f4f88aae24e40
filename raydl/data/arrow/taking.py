"""Takes rows out of an Arrow table, with one copy for the columns that NumPy can read in place."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import columns
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns
from raydl.data.arrow.to_numpy import Nulls, to_columns


def take(table: pa.Table, rows: np.ndarray, nulls: Nulls, pool: BufferPool) -> Columns:
    """Returns `to_columns(table.take(rows))`, with plain numbers in the pool's memory.

    The rows must exist. A table of several chunks is copied whole, so it must not be much longer.
    """
    names = table.schema.names
    in_place = {}
    others = []
    for number, (name, column) in enumerate(zip(names, table.columns, strict=True)):
        views = [_view(chunk) for chunk in column.chunks]
        arrays = [view for view in views if view is not None]
        if arrays and len(arrays) == len(views) and (name,) not in nulls.as_floats:
            in_place[name] = arrays
        else:
            others.append(number)

    fields = dict.fromkeys(names)
    if others:
        fields |= to_columns(pc.take(table.select(others), rows, boundscheck=False), nulls).fields
    layouts = [((len(rows), *first.shape[1:]), first.dtype) for first, *_ in in_place.values()]
    for (name, arrays), out in zip(in_place.items(), pool.empty_together(layouts), strict=True):
        fields[name] = columns.gather(arrays, rows, out)
    return Columns(fields, len(rows))


def without(table: pa.Table, names: Collection[object]) -> pa.Table:
    """Drops those of the named columns that the table has."""
    return table.select([name for name in table.column_names if name not in names])


def _view(array: pa.Array) -> np.ndarray | None:
    """Returns a view of numbers without nulls, or of fixed-size lists of them."""
    kind = array.type
    if array.null_count:
        return None
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        view = array.to_numpy()
        return view if view.flags.aligned else None  # NumPy would copy all of it for each take.
    if pa.types.is_fixed_size_list(kind):
        items = _view(array.flatten())
        if items is not None:
            return items.reshape(len(array), kind.list_size, *items.shape[1:])
    return None
