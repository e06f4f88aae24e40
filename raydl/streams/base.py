"""What the engine asks of a stream."""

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
from raydl.streams.stages.base import Chunk, LaneCursor, Narrow, Rows
from raydl.streams.stages.preprocess import OnScan

_BLOCKS_FOR_AN_EXAMPLE = 4

Cursor = tuple[Any, ...]  # See `LaneCursor.first`.


class Share(NamedTuple):
    """Neighbouring lanes that read the same data form a group, and each keeps a part of it."""

    group: int
    groups: int
    part: int
    parts: int


@dataclass(frozen=True)
class LaneSpec:
    number: int
    widths: tuple[int, ...]  # The rows that a step takes from each of the lanes.
    seed: int
    epoch: int
    context: ReadContext
    on_scan: OnScan
    shuffles: bool = True  # False for a look at the first rows, which then fills no buffer.
    is_nested: bool = False  # In a `Mix` or `Pack`.
    is_mixed: bool = False
    narrow: Narrow | None = None

    @property
    def rows_at_once(self) -> int:
        """For streams that can choose. It decides no order. Rows that are narrowed are small."""
        return 256 if self.narrow and self.shuffles else max(4 * self.widths[self.number], 16)

    def share(self, groups: int) -> Share:
        parts = len(self.widths) // groups
        group, part = divmod(self.number, parts)
        return Share(group, groups, part, parts)


class StreamData(Data):
    repeat = False
    shuffles = False  # Whether it is known to shuffle its rows.
    stated_lanes: int | None = None
    file_count = 1  # A row's ID begins with a number below this.
    how_to_add_lanes: str | None = None  # If ranks that share a lane repeat each other's work.

    @abstractmethod
    def default_lanes(self, batch_size: int) -> int: ...

    @abstractmethod
    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        """A lane's rows from a window on, and then its end."""

    @abstractmethod
    def check_cursor(self, cursor: Cursor) -> None:
        """Raise a `ValueError` or `TypeError` unless it has the form of this stream's."""

    def settle(self, lanes: int) -> None:
        """Called by a loader that delivers these rows as they are."""

    def named_sources(self) -> dict[str, StreamData]:
        """The streams that read the data, by their names in `mixed`. Without a mix, that is ""."""
        return {"": self}

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        """What the user's code makes of the start of the data, or `None` if there is no such code.

        Saved states hold a digest of it, so the number of rows never changes.
        """
        return None

    def check_saved(self, saved: Sequence[Any]) -> None:
        start, *cursor = saved
        check_counts([start], 1)
        if cursor:
            self.check_cursor(tuple(cursor))

    def scan(self, context: ReadContext, on_scan: OnScan = lambda *_: None) -> Iterator[Rows]:
        """The good rows, outside any run."""
        lane = LaneSpec(0, (1,), 0, 0, context, on_scan, shuffles=False)
        return (chunk.rows for chunk in self.open(lane, LaneCursor()))

    def example(self) -> Sample | None:
        return typical(self.example_rows())

    def example_rows(self) -> list[Row]:
        first = self.first_rows()
        return [] if first is None else first[:ROWS_FOR_AN_EXAMPLE].rows()

    def first_rows(self) -> Columns | None:
        """Returns the first chunk of good rows, unless none can be found soon."""
        blocks = itertools.count(1)

        def give_up_soon(count: int, bad: list[SampleError]) -> None:
            if next(blocks) > _BLOCKS_FOR_AN_EXAMPLE * max(len(self.mixed), 1):
                raise RaydlError("No row near the start is kept.")

        context = ReadContext(retries=RetryPolicy(0))
        with contextlib.closing(context), contextlib.suppress(RaydlError):
            for rows in self.scan(context, give_up_soon):
                return rows.columns
        return None


class ChunkStream(StreamData):
    """One that can resume at the start of each chunk."""

    @abstractmethod
    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]: ...

    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        start = at.start
        for rows, cursor in () if at.first is None else self._chunks(lane, at):
            if count := len(rows.ids):
                yield Chunk(rows, LaneCursor.one(start, count, cursor))
                start += count
        yield Chunk(Rows.join([]), LaneCursor.end(start))

    def _good(self, rows: Rows, lane: LaneSpec) -> Rows:
        good, bad = rows.sifted(lane.narrow)
        lane.on_scan(len(rows.ids), [self.error(*each) for each in bad])
        return good


def check_counts(values: Sequence[object], length: int) -> None:
    if len(values) != length or not all(type(each) is int and each >= 0 for each in values):
        raise ValueError(values)


def divisors(count: int, most: int) -> list[int]:
    """Those up to `most`, from the largest down to 1."""
    return [each for each in range(max(min(count, most), 1), 0, -1) if not count % each]
