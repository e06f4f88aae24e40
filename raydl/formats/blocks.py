"""A stream reads a file as blocks of rows, whose bounds depend on nothing but the file.

Saved cursors count these blocks, so their sizes never change. A lane that resumes counts up to its
cursor without parsing them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa

from raydl.core import arguments
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, describe
from raydl.formats import arrow
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing

MAX_RECORD_BYTES = 256 << 20
ROWS_A_BLOCK = 1024
_BYTES_A_BLOCK = 4 << 20

ColumnsArgument: TypeAlias = Sequence[str] | Mapping[str, pa.DataType | None] | pa.Schema | None
ColumnTypes = dict[str, pa.DataType | None]  # Each column to read, with its type if one is stated.


class Parsed(NamedTuple):
    rows: pa.Table | list[Row]
    numbers: Sequence[int]  # Of each row in its file; lines, in a text file.


Block = Callable[[], Parsed]


class Record(NamedTuple):
    number: int
    size: int
    raw: Any


@dataclass(frozen=True)
class Options:
    columns: ColumnTypes | None = None
    max_record_bytes: int = MAX_RECORD_BYTES

    def check_size(self, file: File, where: str, size: int) -> None:
        if size > self.max_record_bytes:
            raise DataError(
                f"{file}: the record at {where} is larger than max_record_bytes, "
                f"{self.max_record_bytes:,}. Raise that limit if the file is sound."
            )


class Format(ABC):
    """Some files of one format, and how to read each from start to end."""

    runs_user_code = False
    nulls = arrow.Nulls(as_gaps=True)  # For the blocks that are tables.
    conflict: str | None = None  # How the files' schemas disagree.

    def __init__(self, files: Listing, options: Options) -> None:
        self.files = files
        self.options = options

    @abstractmethod
    def blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        """Those of one file."""


def column_types(columns: ColumnsArgument) -> ColumnTypes | None:
    if isinstance(columns, pa.Schema):
        return dict(zip(columns.names, columns.types, strict=True))
    if not isinstance(columns, Mapping):
        return None if columns is None else dict.fromkeys(arguments.names("columns", columns))
    for name, kind in columns.items():
        if kind is not None and not isinstance(kind, pa.DataType):
            raise _NoArrowType(
                f"columns[{name!r}] must be an Arrow type, such as pyarrow.int64(); got {kind!r}."
            )
    return dict(columns)


class _NoArrowType(ArgumentError, ArgumentTypeError):
    """Programs catch it as either."""


def choose_columns(wanted: Iterable[str] | None, existing: list[str], place: str) -> list[str]:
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


def typed_table(table: pa.Table, columns: ColumnTypes | None) -> pa.Table:
    wanted = columns or dict.fromkeys(table.column_names)
    try:
        types = {name: kind or arrow.plain_type(table[name].type) for name, kind in wanted.items()}
        return pa.table({name: table[name].cast(kind) for name, kind in types.items()})
    except (pa.ArrowException, KeyError) as error:
        raise DataError(f"The rows do not fit columns=: {describe(error)}") from None


def typed_row(row: Any, columns: ColumnTypes | None) -> Row:
    if columns is None:
        return row
    if missing := [name for name in columns if name not in row]:
        lacks = f"it lacks {arguments.listed(missing)}, and has {arguments.listed(row)}"
        return Failure(DataError(lacks))
    if stated := {name: kind for name, kind in columns.items() if kind is not None}:
        table = typed_table(pa.table({name: [row[name]] for name in stated}), stated)
        row = row | arrow.to_columns(table, arrow.Nulls()).rows()[0]
    return {name: row[name] for name in columns}


def in_blocks(
    records: Iterable[Record], parse: Callable[[list[Record]], Parsed]
) -> Iterator[Block]:
    block: list[Record] = []
    size = 0
    for record in records:
        block.append(record)
        size += record.size
        if len(block) == ROWS_A_BLOCK or size >= _BYTES_A_BLOCK:
            yield partial(parse, block)
            block, size = [], 0
    if block:
        yield partial(parse, block)


def one_by_one(parse: Callable[[Any], Row], unit: str) -> Callable[[list[Record]], Parsed]:
    def attempt(record: Record) -> Row:
        try:
            return parse(record.raw)
        except Exception as error:
            return Failure(DataError(f"{unit} {record.number}: {describe(error)}"))

    return lambda records: Parsed(list(map(attempt, records)), [each.number for each in records])
