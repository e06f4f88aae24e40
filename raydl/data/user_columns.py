"""Converts the columns that a source's own code returns, without making rows of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core import schema, tree
from raydl.core.columns import Columns, PerSample
from raydl.core.declared import Declared
from raydl.core.tree import Path, Tree
from raydl.data import arrow
from raydl.errors import DataError

_WAY_OUT_OF_NULLS = "Fill them in __getitems__, or give it a float type in the source's schema."
_AXES_OF_AN_IMAGE = 3


class _Wanted(NamedTuple):
    rows: int
    nulls: arrow.Nulls
    method: str
    copies: bool


def are_columns(result: object) -> bool:
    """Tells whether this is a dict of columns, an Arrow batch or table, or a data frame."""
    if isinstance(result, Mapping):
        return bool(result) and all(isinstance(name, str) for name in result)
    return _is_table(result)


def to_columns(
    result: object,
    count: int,
    declared: Declared | None,
    method: str = "__getitems__",
    copies: bool = True,
) -> Columns:
    """Converts the columns of `count` samples. The schema only says where a null is NaN.

    Args:
        method: What has returned them, for error messages.
        copies: Whether arrays are copied, since the source may use their memory again.
    """
    floats = declared.float_fields if declared else ()
    way_out = _WAY_OUT_OF_NULLS if method == "__getitems__" else "Fill them, or return floats."
    nulls = arrow.Nulls(as_floats=floats, way_out=way_out)
    return Columns(_convert(result, (), _Wanted(count, nulls, method, copies)), count)


def arrow_types(result: Any) -> dict[str, pa.DataType]:
    """Returns the type of each column that is converted through Arrow."""
    if _is_table(result):
        stored = _as_table(result).schema
        return dict(zip(stored.names, stored.types, strict=True))
    types = {}
    for name, column in result.items():
        if isinstance(column, Mapping) or _is_table(column):
            types[name] = pa.struct(arrow_types(column))
        elif _needs_arrow(column):
            types[name] = _as_table({name: column}).schema.types[0]
    return types


def _convert(column: Any, path: Path, wanted: _Wanted) -> Tree:
    if isinstance(column, Mapping):
        return {name: _convert(part, (*path, name), wanted) for name, part in column.items()}
    _check_length(column, path, wanted)
    if _is_table(column) or _needs_arrow(column):
        return _convert_through_arrow(column, path, wanted.nulls)
    if schema.is_tensor(column):
        # An image's layout is told from its being a tensor, and NumPy has no bfloat16.
        if column.ndim > _AXES_OF_AN_IMAGE or "bfloat16" in str(column.dtype):
            return PerSample(list(column.detach().clone()))
        column = column.numpy(force=True)
    if not isinstance(column, np.ndarray):
        return PerSample(list(column))
    if column.dtype.names:  # As HDF5's compound types give.
        return _convert({name: column[name] for name in column.dtype.names}, path, wanted)
    if column.dtype.kind not in "biufc":
        return PerSample(column.tolist())
    if np.ma.is_masked(column):
        column = _masked_as_nan(column, path, wanted.nulls)
    convert = np.array if wanted.copies else np.asarray
    return convert(column, column.dtype.newbyteorder("="), order="C")


def _check_length(column: Any, path: Path, wanted: _Wanted) -> None:
    shown = f"the column {tree.dotted(path)!r}" if path else "a table"
    is_one_value = isinstance(column, str | bytes) or getattr(column, "ndim", None) == 0
    if is_one_value or not hasattr(column, "__len__"):
        raise DataError(
            f"{wanted.method} returned {shown} as one {type(column).__name__}. It must be an array "
            "or a list, with a value for each index."
        )
    if len(column) != wanted.rows:
        raise DataError(
            f"{wanted.method} was asked for {wanted.rows:,} rows, but returned {shown} with "
            f"{len(column):,}."
        )


def _is_table(value: object) -> bool:
    is_data_frame = hasattr(type(value), "iloc") and hasattr(value, "columns")
    return is_data_frame or isinstance(value, pa.Table | pa.RecordBatch)


def _needs_arrow(column: object) -> bool:
    """Tells whether it is an Arrow array, a pandas series or an array of times."""
    if isinstance(column, np.ndarray):
        return column.dtype.kind in "mM"
    return isinstance(column, pa.Array | pa.ChunkedArray) or hasattr(type(column), "iloc")


def _as_table(data: Any) -> pa.Table:
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    return arrow.as_arrow(data)


def _convert_through_arrow(column: object, path: Path, nulls: arrow.Nulls) -> Tree:
    if _is_table(column):
        return arrow.to_columns(_as_table(column), nulls, path).fields
    name = str(path[-1])
    return arrow.to_columns(_as_table({name: column}), nulls, path[:-1]).fields[name]


def _masked_as_nan(column: np.ndarray, path: Path, nulls: arrow.Nulls) -> np.ndarray:
    """Treats the masked values of an array, as netCDF gives them, as nulls."""
    if column.dtype.kind not in "fc":
        if path not in nulls.as_floats:
            raise DataError(
                f"Column {tree.dotted(path)!r} has masked values among its {column.dtype} values, "
                f"which a tensor cannot hold. {nulls.way_out}"
            )
        column = column.astype(np.float64)
    return np.ma.filled(column, np.nan)
