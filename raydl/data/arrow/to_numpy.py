"""Converts Arrow tables to columns of NumPy arrays. docs/sources.md lists what each type gives."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core import exact, tree
from raydl.core.columns import (
    Column,
    Columns,
    Jagged,
    PerSample,
    StoredList,
    WithNulls,
    rows_of,
)
from raydl.core.tree import Fields, Path, Tree
from raydl.data.arrow import json_column
from raydl.data.arrow.types import NUMBER_IDS, is_list, refuse_pickles
from raydl.errors import DataError

_NOT_A_TIME = np.iinfo(np.int64).min
_BINARY_IDS = {pa.binary().id, pa.large_binary().id}


class Nulls(NamedTuple):
    """What becomes of nulls among integers and bools, which a tensor cannot hold."""

    # Fields that have one anywhere in the source. They are floats in every batch.
    as_floats: Collection[Path] = ()
    # Whether one in any other field is NaN in its own row. Otherwise it is an error.
    as_gaps: bool = False
    in_a_list: bool = False  # There it stays `None`, for `collate.List()`.
    way_out: str = "Give fill_null= a value for it, or a float type in columns=."  # For the error.


def to_columns(table: pa.Table, nulls: Nulls, path: Path = ()) -> Columns:
    """Converts a whole table, whose columns lie at `path` in the samples.

    It copies no numbers where NumPy can use Arrow's memory.
    """
    refuse_pickles(table.schema)
    fields = {
        name: _convert(array, (*path, name), nulls)
        for name, array in zip(table.schema.names, _arrays(table), strict=True)
    }
    return Columns(fields, table.num_rows)


def pick(table: pa.Table, rows: np.ndarray, nulls: Nulls) -> Columns:
    """Converts `table.take(rows)`. It copies the files among the values once, and not twice."""
    refuse_pickles(table.schema)
    fields = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if _is_embedded_file(column.type):
            contents = column.flatten()[column.type.get_field_index("bytes")]
            if not contents.null_count:
                column = contents
        if column.type.id not in _BINARY_IDS:
            fields[name] = _convert(_as_one_array(column.take(rows)), (name,), nulls)
            continue
        fields[name] = PerSample([column[row].as_py() for row in rows.tolist()])
    return Columns(fields, len(rows))


def null_paths(table: pa.Table) -> set[Path]:
    """Returns the fields that have a null in some row. It looks into records, but not lists."""

    def search(array: pa.Array, path: Path) -> Iterator[Path]:
        if pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from search(child, (*path, field.name))
        elif array.null_count:
            yield path

    pairs = zip(table.schema.names, table.columns, strict=True)
    return {path for name, column in pairs for path in search(column, (name,))}


def one_column(columns: Columns, name: str) -> np.ndarray:
    """Returns one field as a new array. Values that do not stack give an array of objects."""
    column = columns.fields[name] if name in columns.fields else Fields(name).first(columns.fields)
    if isinstance(column, np.ndarray):
        return column.copy()
    return np.fromiter(rows_of(column, len(columns)), object, len(columns))


def _is_embedded_file(kind: pa.DataType) -> bool:
    """Hugging Face stores an image or a sound as a struct of its bytes and its former path."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _arrays(table: pa.Table) -> list[pa.Array]:
    batches = table.to_batches()
    if len(batches) == 1:
        return batches[0].columns
    return [_as_one_array(column) for column in table.columns]


def _as_one_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks()


def _convert(array: pa.Array, path: Path, nulls: Nulls) -> Tree:
    """Converts one field. A record gives a dict with a column for each of its fields."""
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if kind.id in NUMBER_IDS:
        return _convert_whole_numbers(array, path, nulls)
    if pa.types.is_decimal(kind):
        return _convert_decimals(array, path)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return counts.cast(pa.int64()).fill_null(_NOT_A_TIME).to_numpy()
    if pa.types.is_dictionary(kind):
        return _convert(array.dictionary_decode(), path, nulls)
    if kind == json_column.JSON:
        return PerSample(array.to_pylist())
    if isinstance(kind, pa.BaseExtensionType):
        return _convert_extension(array, path, nulls)
    if _is_embedded_file(kind):
        return _convert_files(array)
    if pa.types.is_struct(kind):
        if nulls.in_a_list and array.null_count:
            return _convert_around_nulls(array, path)
        return {
            field.name: _convert_field(child, (*path, field.name), nulls)
            for field, child in zip(kind, array.flatten(), strict=True)
        }
    if is_list(kind):
        return _convert_list(array, path)
    return PerSample(array.to_pylist())


def _convert_files(array: pa.Array) -> PerSample:
    """Gives each file's bytes. A file that was not embedded keeps its struct, for its path."""
    parts = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    files = parts["bytes"].to_pylist()
    if parts["bytes"].null_count:
        for row, path in enumerate(parts["path"].to_pylist()):
            if files[row] is None and path is not None:
                files[row] = {"bytes": None, "path": path}
    return PerSample(files)


def _convert_field(array: pa.Array, path: Path, nulls: Nulls) -> Tree:
    """Converts a field of a record. In a list, the record is a dict, which can hold `None`."""
    if nulls.in_a_list and array.null_count:
        return _convert_around_nulls(array, path)
    return _convert(array, path, nulls)


def _convert_around_nulls(array: pa.Array, path: Path) -> PerSample:
    """Gives `None` for each null, and every other value the type that it has without them."""
    if array.null_count == len(array):
        return PerSample([None] * len(array))
    is_valid = array.is_valid()
    valid = array.filter(is_valid)
    values = iter(rows_of(_convert(valid, path, Nulls(in_a_list=True)), len(valid)))
    return PerSample([next(values) if is_there else None for is_there in is_valid.to_pylist()])


def _convert_decimals(array: pa.Array, path: Path) -> np.ndarray:
    # Arrow's direct cast divides, and so misses the nearest float.
    floats = array.cast(pa.string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
    for value in array.take(np.flatnonzero(exact.is_large(floats))).to_pylist():
        if value == int(value) != float(value):
            raise DataError(
                f"Column {tree.dotted(path)!r} has decimals, and float64 would round {value}. "
                "State an integer or string type for it in columns=."
            )
    return floats


def _convert_whole_numbers(array: pa.Array, path: Path, nulls: Nulls) -> Column:
    """Converts integers or bools, whose nulls depend on `nulls`."""
    if path in nulls.as_floats:
        return _with_nan(array, path)
    if not array.null_count:
        return array.to_numpy(zero_copy_only=False)
    if nulls.in_a_list:
        return PerSample(array.to_pylist())
    if nulls.as_gaps:
        return PerSample([math.nan if value is None else value for value in array.to_pylist()])
    raise DataError(
        f"Column {tree.dotted(path)!r} has nulls among its {array.type} values, which a tensor "
        f"cannot hold. {nulls.way_out}"
    )


def _with_nan(array: pa.Array, path: Path) -> np.ndarray:
    try:
        return array.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        raise DataError(
            f"Column {tree.dotted(path)!r} has nulls, and integers too large for the float64 "
            "that could hold those as NaN. Give fill_null= a value for it, or leave it out of "
            "columns=."
        ) from None


def _convert_list(array: pa.Array, path: Path) -> Column:
    """Converts a column of lists. A null list becomes an empty one."""
    flat = array.flatten()
    items = _convert(flat, path, Nulls(in_a_list=True))
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        if isinstance(items, np.ndarray) and not array.null_count:
            return items.reshape(len(array), size, *items.shape[1:])
        lengths = array.is_valid().to_numpy(zero_copy_only=False) * size
    else:
        stored = array.value_lengths()
        lengths = (stored.fill_null(0) if array.null_count else stored).to_numpy()
    if isinstance(items, np.ndarray):
        return Jagged.of(items, lengths)

    values = rows_of(items, len(flat))
    bounds = itertools.pairwise([0, *np.cumsum(lengths).tolist()])
    rows = [values[start:stop] for start, stop in bounds]
    if is_list(flat.type):
        return PerSample([_stacked_if_even(row) for row in rows])
    if pa.types.is_integer(flat.type) or pa.types.is_boolean(flat.type):
        dtype = flat.type.to_pandas_dtype()
        return PerSample([WithNulls(row) if None in row else np.array(row, dtype) for row in rows])
    if pa.types.is_null(flat.type):
        return PerSample(rows)
    return PerSample([row or StoredList() for row in rows])


def _stacked_if_even(row: list[Tree]) -> np.ndarray | list[Tree]:
    """Makes one array of a list of equally long lists, such as boxes."""
    if not row:
        return row
    shapes = {item.shape if isinstance(item, np.ndarray) else None for item in row}
    if len(shapes) == 1 and None not in shapes:
        return np.stack(row)
    return StoredList(row)


def _convert_extension(array: pa.Array, path: Path, nulls: Nulls) -> Tree:
    """Converts an extension type as its storage, and gives tensors their shape."""
    if "variable_shaped_tensor" in array.type.extension_name:  # Ray's, with a shape for each row.
        return PerSample(list(array.to_numpy(zero_copy_only=False)))
    column = _convert(array.storage, path, nulls)
    shape = getattr(array.type, "shape", None)
    if shape is None or None in shape or isinstance(column, PerSample) or array.null_count:
        return column
    if isinstance(column, Jagged):
        column = column.values
    tensors = column.reshape(len(array), *shape)
    permutation = getattr(array.type, "permutation", None)
    if not permutation:
        return tensors
    return tensors.transpose(0, *(axis + 1 for axis in permutation))
