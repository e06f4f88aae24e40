"""What the engine asks of a stream: to open any of its lanes at a cursor."""

from __future__ import annotations

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from raydl.core.columns import Columns, Row
from raydl.core.tree import Sample
from raydl.data import origins
from raydl.data.base import ROWS_FOR_AN_EXAMPLE, Data, typical
from raydl.data.origins import Origin
from raydl.errors import ArgumentError, RaydlError, SampleError
from raydl.order.lane_layout import USUAL_LANES
from raydl.order.state import STREAM_ORDER_VERSION
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.history import History, Past, Reach, Seat
from raydl.streams.lineage import UNUSED, Lineage
from raydl.streams.mixing import Delivered, Mixer, Ranges, Start
from raydl.streams.rows import ROW_BITS, Chunk, Narrow, OnScan, Rows, ignore_scan

_BLOCKS_FOR_AN_EXAMPLE = 4
_CHUNK_BYTES_OVER_ALL_LANES = 12 << 20
_FEWEST_BYTES_A_CHUNK = 128 << 10  # Each chunk has a high fixed cost.
MOST_DOCUMENTS_A_WINDOW = 256
# What lanes beyond the usual ones may hold together, where it cannot be thinned. It decides orders.
HELD_BYTES_OVER_ALL_LANES = 512 << 20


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
        order_version: That of the state from which the run goes on.
        shuffles: False for a look at the first rows, which then fills no buffer.
        is_nested: Another stream chose the number of lanes, so there may be more than files.
        is_mixed: The rows are for a mix, which wants their `drawn`.
        narrow: If given, the stream applies it to its rows before it buffers them.
        cut: It removes tokens from one narrowed row.
        documents_a_window: How many rows to narrow between two cursors.
        endings: The outermost mix adds its `Ending` to this.
        histories: Those of the stream's sources, until `of_source` turns one into a `past`.
        reaches: If there are any, the lane is only opened to fill in those of the named sources.
    """

    number: int
    widths: tuple[int, ...]
    seed: int
    epoch: int
    context: ReadContext
    on_scan: OnScan
    order_version: int = STREAM_ORDER_VERSION
    shuffles: bool = True
    is_nested: bool = False
    is_mixed: bool = False
    narrow: Narrow | None = None
    cut: Callable[[Columns, Ranges], Columns] | None = None
    documents_a_window: int = MOST_DOCUMENTS_A_WINDOW
    endings: list[Any] = field(default_factory=list)
    lineage: Lineage = UNUSED
    histories: Mapping[str, History] = field(default_factory=dict)
    reaches: Mapping[str, Reach] = field(default_factory=dict)
    past: Past = field(default_factory=Past)

    @property
    def width(self) -> int:
        return self.widths[self.number]

    @property
    def thinning(self) -> int:
        """Its blocks and windows are so many times smaller, for having that many more lanes."""
        return 1 if self.order_version == 1 else thinning_of(len(self.widths))

    @property
    def root(self) -> LaneSpec:
        """The lane to which this one's data is dealt. That is itself, unless lanes have forked."""
        root = self.past.root
        return replace(self, number=root.number, widths=root.widths) if root else self

    @property
    def most_sharers(self) -> int:
        """How many lanes divide a source's rows."""
        return self.past.forks[-1].lanes if self.past.forks else len(self.widths)

    @property
    def rows_a_window(self) -> int:
        """The rows between two cursors, for streams that can choose. It must decide no order."""
        if self.narrow and self.shuffles:
            return self.documents_a_window
        return max(4 * self.width, 16)

    @property
    def bytes_a_chunk(self) -> int:
        """How much a stage should prepare at once, where it can choose. It decides no cursor."""
        return max(_CHUNK_BYTES_OVER_ALL_LANES // len(self.widths), _FEWEST_BYTES_A_CHUNK)

    def window_size(self, shuffle_buffer: int) -> int:
        """Returns this lane's part of a shuffle buffer, which is a whole number of steps."""
        steps = shuffle_buffer // sum(self.widths)
        return max(steps, 1) * self.width

    def of_source(self, name: str) -> LaneSpec:
        """Returns the lane in which a source goes on after its history."""
        history = self.histories.get(name, History())
        (number, widths), past = history.descent_of(Seat(self.number, self.widths))
        past = replace(past, reach=self.reaches.get(name))
        return replace(self, number=number, widths=widths, past=past, histories={}, reaches={})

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
    def default_lanes(self, batch_size: int) -> int:
        """Returns the lanes of order 1. Later orders have more, if it `gains_from` them."""

    def gains_from(self, lanes: int, is_processed: bool = False) -> bool:
        """Returns whether each of so many lanes would have enough data of its own.

        `is_processed` says that a later stage works on the rows, so even the smallest cost time.
        """
        is_processed = is_processed or not self.mixed_sources()
        return any(inner.gains_from(lanes, is_processed) for inner in self.inner_streams())

    def bears(self, lanes: int) -> bool:
        """Returns whether more than the usual lanes would cost it little memory and time."""
        streams = self.inner_streams()
        return bool(streams) and all(inner.bears(lanes) for inner in streams)

    def inner_streams(self) -> list[StreamData]:
        return [inner for inner in self.inner_sources() if isinstance(inner, StreamData)]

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

    def mixed_sources(self) -> Sequence[StreamData]:
        """Returns the sources whose rows this stream interleaves, if it is a mix."""
        return ()

    def indexed_size(self) -> int | None:
        """Returns the length of the indexed source that this stream is one pass over, if any."""
        return None

    def count_rows(self, lane: LaneSpec) -> int | None:
        """Returns how many rows a lane has, if that can be found cheaply."""
        return None

    def count_values(self, field: str, lane: LaneSpec) -> int | None:
        """Returns the total length of a field's lists in a lane, if no row is read to tell."""
        return None

    def dealt_stream(self) -> StreamData | None:
        """Returns the one stream of files or samples within this, which can follow a `Past`."""
        streams = self.inner_streams()
        return None if self.mixed_sources() or not streams else streams[0].dealt_stream()

    def appendable_files(self) -> Listing | None:
        """Returns the files of such a stream, if it can leave some of them out of a pass."""
        return None

    def fingerprint_of_files(self, numbers: np.ndarray) -> str:
        """Returns its fingerprint if it had only those files, but for that of their listing."""
        return self.fingerprint()

    def remixable_sources(self) -> Sequence[StreamData]:
        """Returns the sources of its mix, if `delivered_of_mix` can tell where they stand."""
        return self.mixed_sources()

    def mix_within(self) -> Mixer | None:
        """Returns the mix that this stream is, or takes all its rows from."""
        return None

    def cursor_around(self, start: Start) -> Cursor:
        """Returns the cursor at which this stream begins anew, while that mix goes on."""
        raise NotImplementedError

    def saved_note(self, window: LaneCursor, row: int) -> Any:
        """Returns the JSON values that `delivered_of_mix` needs as the `note` of a saved window."""
        return None

    def delivered_of_mix(self, window: LaneCursor, row: int) -> Delivered | None:
        """Says which of that mix's rows lie before a row, unless the window lacks its note."""
        raise NotImplementedError

    def decisions(self) -> dict[str, bool]:
        """Returns each choice of order that a trial run may have made, by its argument's name."""
        return {}

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        """Returns what the user's code makes of the start of the data, or `None` without any.

        Saved states hold a digest of it, so the number of rows never changes.
        """
        return None

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        for source in self.inner_sources():
            return source.origins_of(ids)
        return [Origin(origins.UNNAMED, None, row) for row in ids.tolist()]

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        for source in self.inner_sources():
            return source.ids_of(wanted)
        if file := next((origin.file for origin in wanted if origin.file), None):
            raise ArgumentError(f"An origin names the file {file!r}, but {self!r} has no files.")
        return origins.rows_of(wanted, 1 << ROW_BITS)

    def unpacked(self, ids: np.ndarray) -> np.ndarray:
        """Returns those of these ascending IDs whose rows go through no `Pack` in this stream."""
        for source in self.inner_sources():
            if isinstance(source, StreamData):
                return source.unpacked(ids)
        return ids

    def lineage_of_rows(self, lineage: Lineage) -> Lineage:
        """Returns what applies to this stream's own rows. A `Pack` has dealt with its documents."""
        if not len(lineage.excluded):
            return lineage
        return replace(lineage, excluded=self.unpacked(lineage.excluded))

    def scan(
        self, context: ReadContext, on_scan: OnScan = ignore_scan, *, lineage: Lineage = UNUSED
    ) -> Iterator[Rows]:
        """Yields the good rows, outside any run."""
        lane = LaneSpec(
            number=0, widths=(1,), seed=0, epoch=0, context=context, on_scan=on_scan, shuffles=False
        )
        return (chunk.rows for chunk in self.open(replace(lane, lineage=lineage), LaneCursor()))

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


class Window(NamedTuple):
    """Stands in for the cursor of a window that has a note."""

    first: Cursor
    note: Any = None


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
        window = Window(())
        if not at.is_end:
            for rows, cursor in self._chunks(lane, at):
                if cursor is not None:
                    start = stop
                    window = cursor if isinstance(cursor, Window) else Window(cursor)
                if count := len(rows.ids):
                    stop += count
                    yield Chunk(rows, LaneCursor.one(start, stop - start, *window))
        yield Chunk(Rows.none(), LaneCursor.end(stop))

    def _good(self, rows: Rows, lane: LaneSpec) -> Rows:
        """Returns the good rows, narrowed, and reports the others."""
        good, failures = rows.without_failures(lane.narrow)
        if failures:
            failures = self.lineage_of_rows(lane.lineage).reported(failures)
        lane.on_scan(len(rows.ids), [self.error(row_id, failure) for row_id, failure in failures])
        return good


def thinning_of(lanes: int) -> int:
    return max(lanes // USUAL_LANES, 1)


def divisors(count: int, most: int) -> list[int]:
    """Returns the divisors of `count` up to `most`, from the largest down to 1."""
    largest = max(min(count, most), 1)
    return [each for each in range(largest, 0, -1) if count % each == 0]
