"""A stream reads a file as blocks of rows, whose bounds depend on nothing but the file.

Saved cursors count these blocks, so their sizes never change. A lane that resumes counts up to its
cursor without parsing them.
"""

import copy
import itertools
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
BY_OFFSET = 1 << 39  # A row's number with this bit is its byte offset. See `Format.true_number`.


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

    def pick(self, rows: range) -> "Parsed":
        cut = slice(rows.start, rows.stop, rows.step)
        if isinstance(self.rows, list) or rows.step == 1:
            return Parsed(self.rows[cut], self.numbers[cut])
        return Parsed(self.rows.take(np.array(rows, np.int64)), self.numbers[cut])

    def rough_size(self) -> int:
        if isinstance(self.rows, pa.Table):
            return self.rows.nbytes
        some = self.rows[::64]
        return len(repr(some)) * len(self.rows) // max(len(some), 1)


class Stretch(NamedTuple):
    """What a lane reads in one go.

    Attributes:
        file: Its number in the listing.
        place: Its number among the files that the pass has, which decides the random values.
        grains: Unless it is the whole file, the part of it. See `Format.grains`.
    """

    file: int
    place: int
    grains: range | None = None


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
    """Some files of one format, and how to read each from start to end.

    Attributes:
        thinning: Blocks and read buffers are so many times smaller than usual.
    """

    runs_user_code = False
    thinning = 1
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

    def thinned(self, thinning: int) -> "Format":
        thin = copy.copy(self)
        thin.thinning = thinning
        return thin

    def held_bytes(self) -> int:
        """Returns about how much each lane holds, however much the format is thinned."""
        return 0

    def has_only_numbers(self) -> bool:
        """Returns whether a row costs far less to read than a lane costs to keep."""
        return False

    def grains(self) -> np.ndarray:
        """Returns for each file how many pieces it has that can be read on their own."""
        return np.ones(len(self.files), np.int64)

    def blocks_of(self, stretch: Stretch, fetcher: Fetcher, start: int) -> Iterator[LazyBlock]:
        """Does for a stretch what `blocks` does for a file."""
        if stretch.grains is None:
            return self.blocks(stretch.file, fetcher, start)
        blocks = itertools.islice(
            self._stored_within(stretch.file, stretch.grains, fetcher), start, None
        )
        return (partial(self._refined, each) for each in blocks)

    def _stored_within(self, number: int, grains: range, fetcher: Fetcher) -> Iterator[LazyBlock]:
        return self.stored_blocks(number, fetcher)

    def true_number(self, file: int, number: int) -> int:
        """Returns a row's number in its file, given the one that `Parsed` has. It may read."""
        return number

    def given_numbers(self, file: int, number: int) -> list[int]:
        """Returns all that `Parsed` may have for a row with this true number. It may read."""
        return [number]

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
    records: Iterable[Record], parse: Callable[[list[Record]], Parsed], thinning: int = 1
) -> Iterator[LazyBlock]:
    return (partial(parse, block) for block in grouped(records, thinning))


def grouped(records: Iterable[Record], thinning: int = 1) -> Iterator[list[Record]]:
    """Yields the records of each block."""
    block: list[Record] = []
    size = 0
    most_rows = max(ROWS_A_BLOCK // thinning, 1)
    most_bytes = BYTES_A_BLOCK // thinning
    for record in records:
        block.append(record)
        size += record.size
        if len(block) == most_rows or size >= most_bytes:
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
        place = f"the {row_noun} at byte {number - BY_OFFSET}"
        if number < BY_OFFSET:
            place = f"{row_noun} {number}"
        return Failure(DataError(f"{place}: {describe(error)}"))
