"""Holds and checks the arguments that say how files are read."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.storage.listing import File

MAX_RECORD_BYTES = 256 << 20
MAX_ROW_GROUP_BYTES = 2 << 30

ColumnsArgument: TypeAlias = Sequence[str] | Mapping[str, pa.DataType | None] | pa.Schema | None
ColumnTypes = dict[str, pa.DataType | None]  # Each column to read, with its type if one is stated.
Fills = Mapping[str, object]  # By a column's name, or the dotted path into one.


@dataclass(frozen=True)
class Options:
    columns: ColumnTypes | None = None
    max_record_bytes: int = MAX_RECORD_BYTES
    max_row_group_bytes: int = MAX_ROW_GROUP_BYTES
    fill_null: Fills | None = None
    filter: pc.Expression | None = None
    delimiter: str | None = None

    def __post_init__(self) -> None:
        arguments.integer("max_record_bytes", self.max_record_bytes, 1)
        arguments.integer("max_row_group_bytes", self.max_row_group_bytes, 1)
        fills = {} if self.fill_null is None else self.fill_null
        if not isinstance(fills, Mapping) or any(value is None for value in fills.values()):
            raise ArgumentTypeError(f'fill_null must be like {{"id": -1}}, not {fills!r}.')
        if not isinstance(self.filter, pc.Expression | None):
            raise ArgumentTypeError(
                'filter must be an expression, like pyarrow.compute.field("year") > 2020, not '
                f"{self.filter!r}."
            )
        mark = self.delimiter
        if mark is not None and (not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n'):
            raise ArgumentError(f'delimiter must be one character, like ";", not {mark!r}.')

    @property
    def stated_types(self) -> dict[str, pa.DataType]:
        return {name: kind for name, kind in (self.columns or {}).items() if kind is not None}

    def needs(self, name: str) -> bool:
        """Tells whether a stored column must be read."""
        return self.columns is None or name in self.columns or self.may_filter_on(name)

    def may_filter_on(self, name: str) -> bool:
        """Arrow does not list an expression's fields, but it prints them."""
        if self.filter is None:
            return False
        return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self._filter_text) is not None

    def describe(self) -> str:
        """Returns all that decides which rows and values arrive, for a saved state."""
        columns = sorted(
            f"{name}: {kind}" if kind else name for name, kind in (self.columns or {}).items()
        )
        fills = sorted(f"{name}: {value}" for name, value in (self.fill_null or {}).items())
        given = {
            "columns": columns,
            "fill_null": fills,
            "filter": self._filter_text,
            "delimiter": self.delimiter,
        }
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value)

    @cached_property
    def _filter_text(self) -> str:
        return "" if self.filter is None else str(self.filter)

    def check_size(self, file: File, where: str, size: int) -> None:
        if size > self.max_record_bytes:
            raise DataError(
                f"{file}: the record at {where} is larger than max_record_bytes, "
                f"{self.max_record_bytes:,}. Raise that limit if the file is sound."
            )


def column_types(columns: ColumnsArgument) -> ColumnTypes | None:
    if isinstance(columns, pa.Schema):
        return dict(zip(columns.names, columns.types, strict=True))
    if columns is None:
        return None
    if not isinstance(columns, Mapping):
        return dict.fromkeys(arguments.names("columns", columns))
    for name, kind in columns.items():
        if kind is not None and not isinstance(kind, pa.DataType):
            raise _NoArrowType(
                f"columns[{name!r}] must be an Arrow type, such as pyarrow.int64(); got {kind!r}."
            )
    return dict(columns)


class _NoArrowType(ArgumentError, ArgumentTypeError):
    """Programs catch it as either."""


def choose_columns(wanted: Iterable[str] | None, existing: list[str], place: str) -> list[str]:
    """Returns the names to read, or raises an error that lists those that exist."""
    if wanted is None:
        return existing
    if not (names := list(wanted)):
        raise ArgumentError("columns is empty. Leave it out to read them all.")
    if missing := [name for name in names if name not in existing]:
        raise DataError(
            f"There is no column {arguments.listed(missing)} in {place}. "
            f"The columns are {arguments.listed(existing, 40)}."
        )
    return names
