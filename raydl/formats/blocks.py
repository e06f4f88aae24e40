"""A file is read as blocks of rows, whose bounds depend on nothing but the file.

A lane that resumes counts blocks up to its cursor without parsing them.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from raydl.core.failure import Failure
from raydl.errors import DataError, describe
from raydl.storage.listing import File

ROWS_A_BLOCK = 1024
_BYTES_A_BLOCK = 4 << 20


class Rows(NamedTuple):
    rows: Any  # An Arrow table, or a list in which a bad row is a `Failure`.
    numbers: Any  # Of each row in its file; lines, in a text file.


Block = Callable[[], Rows]


class Record(NamedTuple):
    number: int
    size: int
    raw: Any


@dataclass(frozen=True)
class Options:
    columns: Any  # In the form that the format's `prepare` gave it.
    max_record_bytes: int

    def check_size(self, file: File, where: str, size: int) -> None:
        if size > self.max_record_bytes:
            raise DataError(
                f"{file}: the record at {where} is larger than max_record_bytes, "
                f"{self.max_record_bytes:,}. Raise that limit if the file is sound."
            )


def in_blocks(records: Iterable[Record], parse: Callable[[list[Record]], Rows]) -> Iterator[Block]:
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


def one_by_one(parse: Callable[[Any], Any], unit: str) -> Callable[[list[Record]], Rows]:
    def attempt(record: Record) -> Any:
        try:
            return parse(record.raw)
        except Exception as error:
            return Failure(DataError(f"{unit} {record.number}: {describe(error)}"))

    return lambda records: Rows(list(map(attempt, records)), [each.number for each in records])


def lines(plain: Any, file: File, options: Options) -> Iterator[str]:
    """UTF-8 text. Bytes that are not stay as lone surrogates, to be found in their row."""
    text = io.TextIOWrapper(plain, "utf-8-sig", "surrogateescape", newline="")
    for number, line in enumerate(
        iter(partial(text.readline, options.max_record_bytes + 1), ""), 1
    ):
        if number == 1 and "\0" in line:
            raise DataError(f"{file} is not UTF-8 text; perhaps it is UTF-16. Save it as UTF-8.")
        if len(line) > options.max_record_bytes:
            options.check_size(file, f"line {number}", len(line))
        yield line


def require_utf8(text: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        raise DataError("it is not UTF-8. Save the file as UTF-8") from None
