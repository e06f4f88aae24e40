"""What the engine asks of a stream: to open any of its lanes at a cursor."""

from __future__ import annotations

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raydl.core.columns import Columns, Row
from raydl.core.tree import Sample
from raydl.data.base import ROWS_FOR_AN_EXAMPLE, Data, typical
from raydl.errors import RaydlError, SampleError
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import Chunk, Narrow, OnScan, Rows, ignore_scan

_BLOCKS_FOR_AN_EXAMPLE = 4
_CHUNK_BYTES_OVER_ALL_LANES = 12 << 20


class Share(NamedTuple):
    """Neighbouring lanes that read the same data form a group, and each keeps a part of it."""

    group: int
    groups: int
    part: int
    parts: int


@dataclass(frozen=True)
class LaneSpec:
    """Says which lane to open, and for whom.

    Attributes:
        widths: How many rows a step takes from each of the stream's lanes.
        shuffles: False for a look at the first rows, which then fills no buffer.
        is_nested: Another stream chose the number of lanes, so there may be more than files.
        is_mixed: The rows are for a mix, which wants their `drawn`.
        narrow: If given, the stream applies it to its rows before it buffers them.
    """

    number: int
    widths: tuple[int, ...]
    seed: int
    epoch: int
    context: ReadContext
    on_scan: OnScan
    shuffles: bool = True
    is_nested: bool = False
    is_mixed: bool = False
    narrow: Narrow | None = None

    @property
    def width(self) -> int:
        return self.widths[self.number]

    @property
    def rows_a_window(self) -> int:
        """The rows between two cursors, for streams that can choose. It must decide no order."""
        if self.narrow and self.shuffles:
            return 256
        return max(4 * self.width, 16)

    @property
    def bytes_a_chunk(self) -> int:
        """How much a stage should prepare at once, where it can choose. It decides no cursor."""
        return _CHUNK_BYTES_OVER_ALL_LANES // len(self.widths)

    def window_size(self, shuffle_buffer: int) -> int:
        """Returns this lane's part of a shuffle buffer, which is a whole number of steps."""
        steps = shuffle_buffer // sum(self.widths)
        return max(steps, 1) * self.width

    def share(self, groups: int) -> Share:
        parts = len(self.widths) // groups
        group, part = divmod(self.number, parts)
        return Share(group, groups, part, parts)


class StreamData(Data):
    """Rows that can only be read in order.

    Attributes:
        repeat: Whether it is endless.
        shuffles: Whether it is known to shuffle its rows.
        stated_lanes: The number of lanes, if the user chose it.
        file_count: The file number in a row's ID lies below this.
        cursor_format: The lowest `format_version` of a state that can hold its cursors.
        how_to_add_lanes: Advice, if ranks that share a lane repeat each other's work.
    """

    repeat = False
    shuffles = False
    stated_lanes: int | None = None
    file_count = 1
    cursor_format = 1
    how_to_add_lanes: str | None = None

    @abstractmethod
    def default_lanes(self, batch_size: int) -> int: ...

    @abstractmethod
    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        """Yields a lane's rows from a cursor on, and then an empty chunk that marks its end.

        A chunk's rows are the last of those that its cursor describes.
        """

    @abstractmethod
    def check_cursor(self, cursor: Cursor) -> None:
        """Raises a `ValueError` or `TypeError` unless it has the form of this stream's cursors."""

    def check_saved(self, saved: Sequence[Any]) -> None:
        """Does the same for what `LaneCursor.saved` returns."""
        start, *cursor = saved
        check_counts([start], 1)
        if cursor:
            self.check_cursor(tuple(cursor))

    def check_lanes(self, lanes: int) -> None:
        """Raises an `ArgumentError` if a loader cannot read this stream in so many lanes."""

    def unify_types(self) -> None:
        """Is called by whoever takes the rows whole, and so needs one type for each field."""

    def lacks_sample_rates(self) -> bool:
        """Returns whether its own functions have yet to see which rate its sounds must have."""
        return False

    def named_streams(self) -> list[tuple[str, StreamData]]:
        """Returns the streams whose files and code a state checks, with a stable name for each."""
        return [("", self)]

    def decisions(self) -> dict[str, bool]:
        """Returns each choice of order that a trial run may have made, by its argument's name."""
        return {}

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        """Returns what the user's code makes of the start of the data, or `None` without any.

        Saved states hold a digest of it, so the number of rows never changes.
        """
        return None

    def scan(self, context: ReadContext, on_scan: OnScan = ignore_scan) -> Iterator[Rows]:
        """Yields the good rows, outside any run."""
        lane = LaneSpec(
            number=0, widths=(1,), seed=0, epoch=0, context=context, on_scan=on_scan, shuffles=False
        )
        return (chunk.rows for chunk in self.open(lane, LaneCursor()))

    def example(self) -> Sample | None:
        return typical(self.example_rows())

    def example_rows(self) -> list[Row]:
        first = self.first_rows()
        return [] if first is None else first[:ROWS_FOR_AN_EXAMPLE].rows()

    def first_rows(self) -> Columns | None:
        """Returns the first chunk of good rows, unless none can be found soon."""
        blocks = itertools.count(1)
        most_blocks = _BLOCKS_FOR_AN_EXAMPLE * max(len(self.mixed), 1)

        def give_up_soon(count: int, bad: list[SampleError]) -> None:
            if next(blocks) > most_blocks:
                raise RaydlError("No row near the start is kept.")

        context = ReadContext(retries=RetryPolicy(0))
        with contextlib.closing(context), contextlib.suppress(RaydlError):
            for rows in self.scan(context, give_up_soon):
                return rows.columns
        return None


class ChunkStream(StreamData):
    """A stream without a shuffle stage, which can resume at each chunk that has a cursor."""

    @abstractmethod
    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        """Yields the chunks from `at.first` on. They may be empty.

        A chunk without a cursor goes on with the window of the one before it.
        """

    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        start = at.start  # Of the window.
        stop = at.start
        first: Cursor = ()
        if not at.is_end:
            for rows, cursor in self._chunks(lane, at):
                if cursor is not None:
                    start = stop
                    first = cursor
                if count := len(rows.ids):
                    stop += count
                    yield Chunk(rows, LaneCursor.one(start, stop - start, first))
        yield Chunk(Rows.none(), LaneCursor.end(stop))

    def _good(self, rows: Rows, lane: LaneSpec) -> Rows:
        """Returns the good rows, narrowed, and reports the others."""
        good, failures = rows.without_failures(lane.narrow)
        lane.on_scan(len(rows.ids), [self.error(row_id, failure) for row_id, failure in failures])
        return good


def divisors(count: int, most: int) -> list[int]:
    """Returns the divisors of `count` up to `most`, from the largest down to 1."""
    largest = max(min(count, most), 1)
    return [each for each in range(largest, 0, -1) if count % each == 0]
