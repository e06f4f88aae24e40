"""Reads an indexed source as a stream: each lane has a stretch of one shuffled pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydl.core import epoch_calls, tree
from raydl.core.columns import Columns
from raydl.core.failure import Failure
from raydl.core.permutation import permute
from raydl.core.randomness import derive, key
from raydl.core.schema import Array, Schema
from raydl.data.base import IndexedData
from raydl.data.chunks import Chunks
from raydl.errors import SampleError
from raydl.order.lane_layout import USUAL_LANES, default_lanes
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing
from raydl.streams.base import HELD_BYTES_OVER_ALL_LANES, ChunkStream, LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.history import Era
from raydl.streams.read_ahead import ReadAhead
from raydl.streams.rows import Chunk, Rows

# A small source gets few lanes, and so few short batches at their ends.
_FEWEST_SAMPLES_A_CHUNK = 256
_PROBED_ROWS = 16
_COUNTED_AT_ONCE = 1 << 20
_FEWEST_CHUNKS_A_LANE = 4  # Neighbours both read the chunk between them.


class _Read(NamedTuple):
    """Samples to read together."""

    cursor: Cursor | None  # None if they go on with the window of the read before.
    numbers: np.ndarray  # Among the `_Samples`.


class _Samples:
    """Those that a pass has, numbered as they were before any files were appended."""

    def __init__(self, data: IndexedData, era: Era | None) -> None:
        self._data = data
        self._is_whole = era is None
        bounds = np.array([[0, len(data)]])
        if era:
            file_starts = data.file_starts()
            assert file_starts is not None
            bounds = file_starts[np.array(era.ranges)]
        self._starts, self._stops = bounds.T
        self._ends = np.cumsum(self._stops - self._starts)
        self.count = int(self._ends[-1])

    def indices(self, numbers: np.ndarray) -> np.ndarray:
        if self._is_whole:
            return numbers
        runs = np.searchsorted(self._ends, numbers, side="right")
        return numbers + (self._stops - self._ends)[runs]

    def chunks(self) -> Chunks:
        chunks = self._data.chunks()
        if self._is_whole:
            return chunks
        firsts = np.cumsum(chunks.sizes) - chunks.sizes
        begun = np.searchsorted(self._starts, firsts, side="right")
        return Chunks(chunks.sizes[begun > np.searchsorted(self._stops, firsts, side="right")])


class IndexedStream(ChunkStream):
    """Its cursor is a place in the pass."""

    shuffles = True

    def __init__(self, data: IndexedData) -> None:
        self._data = data
        self.traits = replace(data.traits, is_sequential=False)  # The pass is shuffled.

    def __repr__(self) -> str:
        return repr(self._data)

    def inner_sources(self) -> list[IndexedData]:
        return [self._data]

    def fingerprint(self) -> str:
        return f"{len(self._data)} of {self._data.fingerprint()}"

    def content(self) -> str:
        return str(self._data.content())

    def schema(self) -> Schema | None:
        return self._data.schema()

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        varies_by_epoch = epoch_calls.receivers(self.user_objects())
        if self.listings() or varies_by_epoch:
            return None
        indices = np.arange(min(len(self._data), _PROBED_ROWS))
        return list(self._data.read(indices, derive(0, indices), context).rows())

    def error(self, index: int, failure: Failure) -> SampleError:
        return self._data.error(index, failure)

    def default_lanes(self, batch_size: int) -> int:
        chunks = min(len(self._data.chunks().sizes), len(self._data) // _FEWEST_SAMPLES_A_CHUNK)
        return default_lanes(batch_size, chunks)

    def gains_from(self, lanes: int, is_processed: bool = False) -> bool:
        if lanes <= USUAL_LANES or len(self._data) < lanes * _FEWEST_SAMPLES_A_CHUNK:
            return False
        chunks = len(self._data.chunks().sizes)
        if self._data.traits.is_chunked and chunks < lanes * _FEWEST_CHUNKS_A_LANE:
            return False
        return is_processed or not self._has_only_numbers()

    def bears(self, lanes: int) -> bool:
        """Each lane holds its rows of one chunk."""
        if not self._data.traits.is_chunked:
            return True
        stored_bytes = sum(int(files.sizes.sum()) for files in self.listings())
        chunks = len(self._data.chunks().sizes)
        return 0 < stored_bytes * min(lanes / chunks, 1) <= HELD_BYTES_OVER_ALL_LANES

    def _has_only_numbers(self) -> bool:
        schema = self.schema()
        kinds = [kind for _, kind in tree.leaves(schema)]
        return all(isinstance(kind, Array) and not kind.shape for kind in kinds)

    def indexed_size(self) -> int:
        return len(self._data)

    def count_values(self, field: str, lane: LaneSpec) -> int | None:
        if self._data.traits.is_chunked:
            return None
        samples = _Samples(self._data, lane.past.era_of(0))
        places = _places_of(lane, samples.count)
        total = 0
        for start in places[::_COUNTED_AT_ONCE]:
            numbers = np.arange(start, min(start + _COUNTED_AT_ONCE, places.stop))
            if lane.shuffles:
                numbers = permute(numbers, samples.count, _seed_of(lane))
            lengths = self._data.lengths_of(field, samples.indices(numbers))
            if lengths is None:
                return None
            total += int(lengths.sum())
        return total

    def dealt_stream(self) -> StreamData:
        return self

    def appendable_files(self) -> Listing | None:
        return None if self._data.file_starts() is None else self.listings()[0]

    def fingerprint_of_files(self, numbers: np.ndarray) -> str:
        count = _Samples(self._data, Era.of(0, numbers)).count
        return f"{count} of {self._data.fingerprint()}"

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, 1)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        seed = _seed_of(lane)
        samples = _Samples(self._data, lane.past.era_of(0))
        places = _places_of(lane, samples.count)
        if at.first:
            places = range(at.first[0], places.stop)
        ahead = ReadAhead(lane)
        if self._data.traits.is_chunked:
            reads = self._by_chunk(samples, places, seed, lane)
        else:
            reads = self._by_sample(samples, places, seed, lane, ahead)
        for cursor, numbers in reads:
            indices = samples.indices(numbers)
            columns = self._read(indices, derive(seed, numbers), lane.context)
            rows = self._good(Rows(columns, indices), lane)
            ahead.note(rows)
            yield Chunk(rows, cursor)

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        def read(rows: slice) -> Columns:
            return self._data.read(indices[rows], keys[rows], context)

        try:
            self._data.prefetch(indices, context)
            return context.marked(indices, read)
        finally:
            context.forget_chunks()

    def _by_sample(
        self, samples: _Samples, places: range, seed: int, lane: LaneSpec, ahead: ReadAhead
    ) -> Iterator[_Read]:
        for place in places[:: lane.rows_a_window]:
            indices = np.arange(place, min(place + lane.rows_a_window, places.stop))
            if lane.shuffles:
                indices = permute(indices, samples.count, seed)
            for chunk in ahead.chunks_of(range(len(indices))):
                cursor = None if chunk.start else (place,)
                lane.past.note_read(0, place + chunk.stop)
                yield _Read(cursor, indices[chunk.start : chunk.stop])

    def _by_chunk(
        self, samples: _Samples, places: range, seed: int, lane: LaneSpec
    ) -> Iterator[_Read]:
        """Shuffles the source's chunks, and the rows within each."""
        sizes, members = samples.chunks()
        stored_starts = np.cumsum(sizes) - sizes
        order = permute(np.arange(len(sizes)), len(sizes), seed)
        ends_in_pass = np.cumsum(sizes[order])
        place = places.start
        while place < places.stop:
            turn = int(np.searchsorted(ends_in_pass, place, side="right"))
            chunk = int(order[turn])
            start_in_pass = ends_in_pass[turn] - sizes[chunk]
            stop = min(int(ends_in_pass[turn]), places.stop)
            within = permute(np.arange(place, stop) - start_in_pass, sizes[chunk], key(seed, chunk))
            indices = stored_starts[chunk] + within
            lane.past.note_read(0, stop)
            yield _Read((place,), indices if members is None else members[indices])
            place = stop


def _seed_of(lane: LaneSpec) -> int:
    return key("indexed", lane.seed, lane.epoch)


def _places_of(lane: LaneSpec, count: int) -> range:
    """Returns the lane's stretch of the pass, which is in proportion to its width."""
    root = lane.root
    batch_size = sum(root.widths)
    first_position = sum(root.widths[: root.number])
    start = count * first_position // batch_size
    stop = count * (first_position + root.width) // batch_size
    for child, children, mark, _ in lane.past.forks:
        unread = start
        if lane.past.passes_before <= mark.pass_number:
            unread = min(mark.place, stop) if lane.past.passes_before == mark.pass_number else stop
        if child:
            start = unread + (stop - unread) * child // children
        stop = unread + (stop - unread) * (child + 1) // children
    return range(start, stop)
