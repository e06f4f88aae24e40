"""Arrow tables as columns of NumPy arrays. docs/sources.md lists what each type becomes."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint, tree
from raydl.core.columns import Columns, Jagged, PerSample, rows_of
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import DataError

_NOT_A_TIME = np.iinfo(np.int64).min


def to_columns(table: Any, with_nulls: Collection[Path] = ()) -> Columns:
    """`with_nulls` names integer and bool fields that have a null anywhere in the source.

    They become floats in every batch, so that no dtype depends on which rows came together.
    """
    fields = {
        name: _convert(_whole(column), (name,), with_nulls)
        for name, column in zip(table.schema.names, table.columns, strict=True)
    }
    return Columns(fields, table.num_rows)


def null_paths(table: Any) -> set[Path]:
    def search(array: Any, path: Path) -> Iterator[Path]:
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


def _is_embedded_file(kind: Any) -> bool:
    """Hugging Face stores an image or a sound as a struct of its bytes and its former path."""
    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _whole(column: Any) -> Any:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _convert(array: Any, path: Path, with_nulls: Collection[Path]) -> Tree:
    kind = array.type
    if pa.types.is_floating(kind):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return _convert_whole_numbers(array, path, path in with_nulls)
    if pa.types.is_decimal(kind):
        return array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return counts.cast(pa.int64()).fill_null(_NOT_A_TIME).to_numpy()
    if pa.types.is_dictionary(kind):
        return _convert(array.dictionary_decode(), path, with_nulls)
    if isinstance(kind, pa.BaseExtensionType):
        return _convert_extension(array, path, with_nulls)
    if _is_embedded_file(kind):
        return PerSample(array.flatten()[kind.get_field_index("bytes")].to_pylist())
    if pa.types.is_struct(kind):
        return {
            field.name: _convert(child, (*path, field.name), with_nulls)
            for field, child in zip(kind, array.flatten(), strict=True)
        }
    if _is_list(kind):
        return _convert_list(array, path)
    return PerSample(array.to_pylist())


def _convert_whole_numbers(array: Any, path: Path, as_floats: bool) -> np.ndarray:
    if as_floats:
        try:
            array = array.cast(pa.float64())
        except pa.ArrowInvalid:
            raise DataError(
                f"Column {tree.dotted(path)!r} has nulls, and integers too large for the float64 "
                "that could hold those as NaN. Fill the nulls, or leave the column out."
            ) from None
    elif array.null_count:
        raise DataError(
            f"Column {tree.dotted(path)!r} has nulls among its {array.type} values, which a tensor "
            "cannot hold. Fill them, store the column as floats, or leave it out."
        )
    return array.to_numpy(zero_copy_only=False)


def _is_list(kind: Any) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(
        check(kind) for check in (*checks, pa.types.is_list_view, pa.types.is_large_list_view)
    )


def _convert_list(array: Any, path: Path) -> Any:
    """A null list is an empty one."""
    flat = array.flatten()
    items = _convert(flat, path, ())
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
    return PerSample(list(map(_stacked_if_even, rows)) if _is_list(flat.type) else rows)


def _stacked_if_even(row: list[Any]) -> Any:
    """A list of equally long lists, such as boxes, is one array."""
    shapes = {item.shape if isinstance(item, np.ndarray) else None for item in row}
    return np.stack(row) if len(shapes) == 1 and None not in shapes else row


def _convert_extension(array: Any, path: Path, with_nulls: Collection[Path]) -> Tree:
    if "variable_shaped_tensor" in array.type.extension_name:  # Ray's, with a shape for each row.
        return PerSample(list(array.to_numpy(zero_copy_only=False)))
    column = _convert(array.storage, path, with_nulls)
    shape = getattr(array.type, "shape", None)
    if shape is None or None in shape or isinstance(column, PerSample) or array.null_count:
        return column
    tensors = (column.values if isinstance(column, Jagged) else column).reshape(len(array), *shape)
    order = getattr(array.type, "permutation", None)
    return tensors.transpose(0, *(axis + 1 for axis in order)) if order else tensors


def _common_type(first: Any, second: Any) -> Any:
    if first == second:
        return first
    try:
        schemas = [pa.schema({"value": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def plain_type(kind: Any) -> Any:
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


def common_types(schemas: dict[str, Any], names: list[str] | None = None) -> dict[str, Any]:
    """One type for each column that fits it everywhere. The keys of `schemas` name places."""
    if names is None:
        names = list(dict.fromkeys(name for own in schemas.values() for name in own.names))
    types: dict[str, Any] = {}
    for place, own_schema in schemas.items():
        own_types = dict(zip(own_schema.names, own_schema.types, strict=True))
        for name in names:
            if name not in own_types:
                raise DataError(
                    f"{place} lacks the column {name!r}. Read only columns that all have."
                )
            own = plain_type(own_types[name])
            agreed = _common_type(types.get(name, own), own)
            if agreed is None:
                raise DataError(
                    f"{place} has {own} in column {name!r}, but earlier data has {types[name]}. "
                    "Leave that column out, or write it with one type."
                )
            types[name] = agreed
    return types


def digest_of_numbers(table: Any) -> str:
    """Of some evenly spaced rows. Strings are left out: they may be paths, and data may move."""
    rows = np.linspace(0, table.num_rows - 1, min(table.num_rows, 64)).astype(np.int64)
    numeric = [
        c for c in table.columns if pa.types.is_integer(c.type) or pa.types.is_floating(c.type)
    ]
    values = [column.take(rows).to_numpy().astype(np.float64) for column in numeric]
    return fingerprint.digest(*map(np.nan_to_num, values))
