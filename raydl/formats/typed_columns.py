"""Applies `columns` and `fill_null` to data that is stored with Arrow's types."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from raydl.core.tree import Path
from raydl.data import arrow, hugging_face
from raydl.errors import DataError, describe
from raydl.formats import refining
from raydl.formats.options import Options, choose_columns


class TypedColumns:
    """The chosen columns of some files, each with one type. `schemas` has one for each place."""

    def __init__(self, schemas: Mapping[str, pa.Schema], options: Options, place: str) -> None:
        existing = dict.fromkeys(name for schema in schemas.values() for name in schema.names)
        self.names = choose_columns(options.columns, list(existing), place)
        for file, schema in schemas.items():
            choose_columns(self.names, schema.names, file)
            if len(set(schema.names)) < len(schema.names):
                raise DataError(f"{file} has several columns of one name: {schema.names}.")
            arrow.refuse_pickles(field for field in schema if field.name in self.names)
        stated = options.stated_types
        found, conflict = arrow.common_types(schemas, [n for n in self.names if n not in stated])
        if conflict:
            raise DataError(conflict)
        refining.check_fills(options, self.names)
        self.types = {name: (found | stated)[name] for name in self.names}
        self.class_label = hugging_face.stored_class_label(next(iter(schemas.values())), self.names)
        self.stored_fields = list(
            dict.fromkeys(schema.field(name) for schema in schemas.values() for name in self.names)
        )
        self._options = options

    def nulls(self, stored: Iterable[Path]) -> arrow.Nulls:
        """Says what becomes of nulls, given the fields that are stored with some."""
        return refining.unfilled(stored, self._options)

    def conformed(self, table: pa.Table, names: list[str], place: str) -> pa.Table:
        typed = {name: cast_column(name, table[name], self.types[name], place) for name in names}
        return refining.filled(pa.table(typed), self._options)


def cast_column(
    name: str, column: pa.ChunkedArray, kind: pa.DataType, place: str
) -> pa.ChunkedArray:
    try:
        return arrow.cast(column, kind)
    except pa.ArrowException as error:
        raise DataError(
            f"Column {name!r} of {place} does not fit {kind}: {describe(error)}. State another "
            "type in columns=, or leave it out."
        ) from None
