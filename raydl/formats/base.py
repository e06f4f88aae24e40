"""A stream reads a file as blocks of rows, whose bounds depend on nothing but the file.

Saved cursors count these blocks, so their sizes never change. A lane that resumes counts up to its
cursor without parsing them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.data import arrow
from raydl.data.traits import Traits
from raydl.errors import DataError, describe
from raydl.formats import refining
from raydl.formats.options import Options
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import Listing

ROWS_A_BLOCK = 1024
BYTES_A_BLOCK = 4 << 20


class Parsed(NamedTuple):
    """The rows of one block."""

    rows: pa.Table | list[Row]
    numbers: Sequence[int] | np.ndarray  # Of each row in its file; lines, in a text file.

    def numbers_as_array(self) -> np.ndarray:
        if isinstance(self.numbers, range):  # NumPy would go through it number by number.
            return np.arange(self.numbers.start, self.numbers.stop, self.numbers.step)
        return np.asarray(self.numbers, np.int64)

    def take(self, places: Sequence[int] | np.ndarray) -> "Parsed":
        chosen = np.asarray(places, np.int64)
        numbers = self.numbers_as_array()[chosen]
        if isinstance(self.rows, list):
            return Parsed([self.rows[place] for place in chosen.tolist()], numbers)
        return Parsed(self.rows.take(chosen), numbers)


class Found(NamedTuple):
    """Rows that a survey has found in one file."""

    file: int
    parsed: Parsed


LazyBlock = Callable[[], Parsed]  # It parses the block, which a lane that resumes can spare.


class Record(NamedTuple):
    """One row as it is stored."""

    number: int
    size: int  # What it counts toward `BYTES_A_BLOCK`.
    raw: Any


class Format(ABC):
    """Some files of one format, and how to read each from start to end."""

    runs_user_code = False
    traits = Traits(row_noun="row")
    stored_names: Collection[str] = ()  # The keys that a survey has seen, if rows may lack some.
    nulls = arrow.Nulls(as_gaps=True)  # For the blocks that are tables.

    def __init__(self, files: Listing, options: Options) -> None:
        self.files = files
        self.options = options

    def arrow_types(self) -> dict[str, pa.DataType]:
        """Returns the Arrow type of each top-level column whose type is known, after `columns=`."""
        return self.options.stated_types

    def survey(self) -> list[Found]:
        """Learns what a schema would state, and returns rows that show how the rows differ."""
        return []

    def blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        """Yields one file's blocks, filtered, filled and typed as the options say."""
        return (partial(self._refined, each) for each in self.stored_blocks(number, fetcher, start))

    @abstractmethod
    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        """Yields the blocks of file `number` as they are stored, from block `start` on."""

    def _refined(self, block: LazyBlock) -> Parsed:
        return self.typed(self.filtered(block()))

    def filtered(self, parsed: Parsed) -> Parsed:
        """Applies `filter`."""
        if self.options.filter is None or not len(parsed.numbers):
            return parsed
        return parsed.take(refining.matching(parsed.rows, self.options))

    def typed(self, parsed: Parsed) -> Parsed:
        """Applies `fill_null` and `columns`."""
        rows, numbers = parsed
        if not isinstance(rows, list):
            return Parsed(refining.refine_table(rows, self.options), numbers)
        if self.options.columns is not None or self.options.fill_null:
            refine = partial(_attempt, self._refine_row, self.traits.row_noun)
            rows = list(map(refine, rows, numbers))
        return Parsed(rows, numbers)

    def _refine_row(self, row: Row) -> Row:
        return refining.refine_row(row, self.options)


def in_blocks(
    records: Iterable[Record], parse: Callable[[list[Record]], Parsed]
) -> Iterator[LazyBlock]:
    return (partial(parse, block) for block in grouped(records))


def grouped(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Yields the records of each block."""
    block: list[Record] = []
    size = 0
    for record in records:
        block.append(record)
        size += record.size
        if len(block) == ROWS_A_BLOCK or size >= BYTES_A_BLOCK:
            yield block
            block = []
            size = 0
    if block:
        yield block


def one_by_one(parse: Callable[[Any], Row], row_noun: str) -> Callable[[list[Record]], Parsed]:
    """Returns a parser of blocks in which a record that fails is a bad row."""

    def parse_all(records: list[Record]) -> Parsed:
        rows = [_attempt(parse, row_noun, record.raw, record.number) for record in records]
        return Parsed(rows, [record.number for record in records])

    return parse_all


def _attempt(parse: Callable[[Any], Row], row_noun: str, raw: object, number: int) -> Row:
    try:
        return raw if isinstance(raw, Failure) else parse(raw)
    except Exception as error:
        return Failure(DataError(f"{row_noun} {number}: {describe(error)}"))
