"""Inspects Arrow types, and finds the one that a column has in common over many files."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from raydl.core import tree
from raydl.core.tree import Path
from raydl.errors import DataError

NUMBER_IDS = {pa.from_numpy_dtype(code).id for code in "?bBhHiIqQefd"}  # Bools are among them.
_VIEW = re.compile(r"\b(string|binary)_view\b")  # Polars writes these, also inside lists.
_LIST_CHECKS = (
    pa.types.is_list,
    pa.types.is_large_list,
    pa.types.is_fixed_size_list,
    pa.types.is_list_view,
    pa.types.is_large_list_view,
)


class CommonSchema(NamedTuple):
    """What the schemas of several files agree on."""

    types: dict[str, pa.DataType]  # Of each column that has a type which fits everywhere.
    conflict: str | None  # The first disagreement, as a message.


def is_list(kind: pa.DataType) -> bool:
    return any(check(kind) for check in _LIST_CHECKS)


def is_numeric(schema: pa.Schema) -> bool:
    """Tells whether every column holds one number or bool a row."""
    return all(kind.id in NUMBER_IDS for kind in schema.types)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """Returns a type for the same values, whose rows can be taken and joined at any size."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary(kind) or pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    if is_list(kind) and _VIEW.search(str(kind.value_type)):
        items = plain_type(kind.value_type)
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(items, kind.list_size)
        return pa.large_list(items)
    return kind


def cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    """Casts as Arrow does, except that a nested field of type null keeps its length."""
    if column.type == kind:
        return column
    converted = column.cast(kind)
    if kind.num_fields:
        try:
            converted.validate()
        except pa.ArrowInvalid:
            return pa.chunked_array([pa.array(column.to_pylist(), kind)])
    return converted


def common_types(schemas: Mapping[str, pa.Schema], names: Sequence[str]) -> CommonSchema:
    """Unifies the types of the named columns. The keys of `schemas` name places, for messages."""
    types: dict[str, pa.DataType | None] = {}
    conflict = None
    for place, schema in schemas.items():
        stored_types = dict(zip(schema.names, schema.types, strict=True))
        for name in names:
            if name not in stored_types:
                lacking = f"{place} lacks the column {name!r}. Read only columns that all have."
                conflict = conflict or lacking
                continue
            stored = plain_type(stored_types[name])
            earlier = types.get(name, stored)
            if earlier is not None:
                types[name] = _common_type(earlier, stored)
            if types[name] is None and not conflict:
                conflict = (
                    f"{place} has {stored} in column {name!r}, but earlier data has {earlier}. "
                    "Leave that column out, or write it with one type."
                )
    agreed = {name: kind for name, kind in types.items() if kind is not None}
    return CommonSchema(agreed, conflict)


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    if first == second:
        return first
    try:
        schemas = [pa.schema({"value": kind}) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def refuse_pickles(fields: Iterable[pa.Field], path: Path = ()) -> None:
    """Raises for a field of pickled objects. Where Ray is imported, reading one would run it."""
    if isinstance(fields, pa.Schema) and is_numeric(fields):
        return
    for field in fields:
        kind = field.type
        if pa.types.is_primitive(kind):
            continue
        field_path = (*path, field.name)
        unregistered = (field.metadata or {}).get(b"ARROW:extension:name", b"")
        extension_names = [unregistered.decode(errors="replace")]
        while isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
            if pa.types.is_dictionary(kind):
                kind = kind.value_type
            else:
                extension_names.append(kind.extension_name)
                kind = kind.storage_type
        if any("pickled_object" in name for name in extension_names):
            raise DataError(
                f"Column {tree.dotted(field_path)!r} holds pickled Python objects, which are never "
                "loaded. Leave it out with columns=, or store it as an Arrow type."
            )
        refuse_pickles(map(kind.field, range(kind.num_fields)), field_path)
