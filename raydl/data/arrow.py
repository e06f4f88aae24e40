"""Arrow tables as columns of NumPy arrays. docs/sources.md lists what each type becomes."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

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
    names_in,
    rows_of,
)
from raydl.core.tree import Fields, Path, Tree
from raydl.data import json_column
from raydl.errors import DataError

_NOT_A_TIME = np.iinfo(np.int64).min
_NUMBERS = {pa.from_numpy_dtype(code).id for code in "?bBhHiIqQefd"}
_BYTES = {pa.binary().id, pa.large_binary().id}


class Nulls(NamedTuple):
    """What becomes of nulls among integers and bools, which a tensor cannot hold."""

    # Fields that have one anywhere in the source. They are floats in every batch.
    as_floats: Collection[Path] = ()
    # Whether one in any other field is NaN in its own row. Otherwise it is an error.
    as_gaps: bool = False
    in_a_list: bool = False  # There it stays `None`, for `collate.List()`.


def to_columns(table: pa.Table, nulls: Nulls) -> Columns:
    refuse_pickles(table.schema)
    fields = {
        name: _convert(array, (name,), nulls)
        for name, array in zip(table.schema.names, _arrays(table), strict=True)
    }
    return Columns(fields, table.num_rows)


def pick(table: pa.Table, rows: np.ndarray, nulls: Nulls) -> Columns:
    """The columns of `table.take(rows)`. Files among them are copied once, and not twice."""
    refuse_pickles(table.schema)
    fields = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if _is_embedded_file(column.type):
            column = column.flatten()[column.type.get_field_index("bytes")]
        elif column.type.id not in _BYTES:
            fields[name] = _convert(_whole(column.take(rows)), (name,), nulls)
            continue
        fields[name] = PerSample([column[row].as_py() for row in rows.tolist()])
    return Columns(fields, len(rows))


def cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if column.type == kind:
        return column
    converted = column.cast(kind)
    if kind.num_fields:
        try:
            converted.validate()
        except pa.ArrowInvalid:  # Arrow's cast gives a nested field of type null a wrong length.
            return pa.chunked_array([pa.array(column.to_pylist(), kind)])
    return converted


def is_numeric(schema: pa.Schema) -> bool:
    return all(kind.id in _NUMBERS for kind in schema.types)


def refuse_pickles(fields: Iterable[pa.Field], path: Path = ()) -> None:
    """Where Ray is imported, converting such a value to Python would run whatever it holds."""
    if isinstance(fields, pa.Schema) and is_numeric(fields):
        return
    for field in fields:
        if pa.types.is_primitive(kind := field.type):
            continue
        own = (*path, field.name)
        names = [(field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")]
        while isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
            names.append(getattr(kind, "extension_name", ""))
            kind = kind.value_type if pa.types.is_dictionary(kind) else kind.storage_type
        if any("pickled_object" in name for name in names):
            raise DataError(
                f"Column {tree.dotted(own)!r} holds pickled Python objects, which are never "
                "loaded. Leave it out with columns=, or store it as an Arrow type."
            )
        refuse_pickles(map(kind.field, range(kind.num_fields)), own)


def null_paths(table: pa.Table) -> set[Path]:
    def search(array: pa.Array, path: Path) -> Iterator[Path]:
        if pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from search(child, (*path, field.name))
        elif array.null_count:
            yield path

    pairs = zip(table.schema.names, table.columns, strict=True)
    return {path for name, column in pairs for path in search(column, (name,))}


def one_column(columns: Columns, name: str) -> np.ndarray:
    column = columns.fields[name] if name in columns.fields else Fields(name).first(columns.fields)
    if isinstance(column, np.ndarray):
        return column.copy()
    return np.fromiter(rows_of(column, len(columns)), object, len(columns))


def _is_embedded_file(kind: pa.DataType) -> bool:
    """Hugging Face stores an image or a sound as a struct of its bytes and its former path."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _arrays(table: pa.Table) -> list[pa.Array]:
    batches = table.to_batches()
    return batches[0].columns if len(batches) == 1 else list(map(_whole, table.columns))


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _convert(array: pa.Array, path: Path, nulls: Nulls) -> Tree:
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if kind.id in _NUMBERS:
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
        return PerSample(array.flatten()[kind.get_field_index("bytes")].to_pylist())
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


def _convert_field(array: pa.Array, path: Path, nulls: Nulls) -> Tree:
    """A record in a list arrives as a dict, which can hold `None` in place of any value."""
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
        "cannot hold. Give fill_null= a value for it, or a float type in columns=."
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


def is_list(kind: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(
        check(kind) for check in (*checks, pa.types.is_list_view, pa.types.is_large_list_view)
    )


def _convert_list(array: pa.Array, path: Path) -> Column:
    """A null list is an empty one."""
    flat = array.flatten()
    items = _convert(flat, path, Nulls(in_a_list=True))
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        if isinstance(items, np.ndarray) and not array.null_count:
            return items.reshape(len(array), size, *items.shape[1:])
        lengths = array.is_valid().to_numpy(zero_copy_only=False) * size
    else:
        lengths = array.value_lengths().fill_null(0).to_numpy()
    if isinstance(items, np.ndarray):
        return Jagged.of(items, lengths)
    values, ends = rows_of(items, len(flat)), np.cumsum(lengths).tolist()
    rows = [values[end - n : end] for end, n in zip(ends, lengths.tolist(), strict=True)]
    if is_list(flat.type):
        return PerSample(list(map(_stacked_if_even, rows)))
    if pa.types.is_integer(flat.type) or pa.types.is_boolean(flat.type):
        dtype = flat.type.to_pandas_dtype()
        return PerSample([WithNulls(row) if None in row else np.array(row, dtype) for row in rows])
    if pa.types.is_null(flat.type):
        return PerSample(rows)
    return PerSample([row or StoredList() for row in rows])


def _stacked_if_even(row: list[Any]) -> Any:
    """A list of equally long lists, such as boxes, is one array."""
    shapes = {item.shape if isinstance(item, np.ndarray) else None for item in row}
    if len(shapes) == 1 and None not in shapes:
        return np.stack(row)
    return StoredList(row) if row else row


def _convert_extension(array: pa.Array, path: Path, nulls: Nulls) -> Tree:
    if "variable_shaped_tensor" in array.type.extension_name:  # Ray's, with a shape for each row.
        return PerSample(list(array.to_numpy(zero_copy_only=False)))
    column = _convert(array.storage, path, nulls)
    shape = getattr(array.type, "shape", None)
    if shape is None or None in shape or isinstance(column, PerSample) or array.null_count:
        return column
    tensors = (column.values if isinstance(column, Jagged) else column).reshape(len(array), *shape)
    order = getattr(array.type, "permutation", None)
    return tensors.transpose(0, *(axis + 1 for axis in order)) if order else tensors


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second:
        return first
    try:
        schemas = [pa.schema({"value": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def plain_type(kind: pa.DataType) -> pa.DataType:
    """A type for the same values whose rows can be taken and joined, however large they are."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    return kind


def common_types(
    schemas: dict[str, pa.Schema], names: list[str]
) -> tuple[dict[str, pa.DataType], str | None]:
    """The type of each column that has one which fits everywhere, and the first disagreement.

    The keys of `schemas` name places.
    """
    types: dict[str, pa.DataType | None] = {}
    conflict = None
    for place, own_schema in schemas.items():
        own_types = dict(zip(own_schema.names, own_schema.types, strict=True))
        for name in names:
            if name not in own_types:
                lacking = f"{place} lacks the column {name!r}. Read only columns that all have."
                conflict = conflict or lacking
                continue
            own = plain_type(own_types[name])
            if (earlier := types.get(name, own)) is not None:
                types[name] = _common_type(earlier, own)
            if types[name] is None and not conflict:
                conflict = (
                    f"{place} has {own} in column {name!r}, but earlier data has {earlier}. "
                    "Leave that column out, or write it with one type."
                )
    return {name: kind for name, kind in types.items() if kind is not None}, conflict


def transposed(
    rows: Collection[Any], wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, list[object]]:
    """Dict rows as columns, with a null where a row lacks a field."""
    return {name: [row.get(name) for row in rows] for name in names_in(rows) if wanted(name)}
