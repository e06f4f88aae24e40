"""Reads an indexed source as a stream: each lane has a stretch of one shuffled pass."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydl.core import epoch_calls
from raydl.core.columns import Columns
from raydl.core.failure import Failure
from raydl.core.permutation import permute
from raydl.core.randomness import derive, key
from raydl.core.schema import Schema
from raydl.data.base import IndexedData
from raydl.errors import SampleError
from raydl.order.lane_layout import default_lanes
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.read_ahead import ReadAhead
from raydl.streams.rows import Chunk, Rows

# A small source gets few lanes, and so few short batches at their ends.
_FEWEST_SAMPLES_A_CHUNK = 256
_PROBED_ROWS = 16


class _Read(NamedTuple):
    """Samples to read together."""

    cursor: Cursor | None  # None if they go on with the window of the read before.
    indices: np.ndarray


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

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, 1)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        seed = key("indexed", lane.seed, lane.epoch)
        places = self._places_of(lane)
        if at.first:
            places = range(at.first[0], places.stop)
        ahead = ReadAhead(lane)
        if self._data.traits.is_chunked:
            reads = self._by_chunk(places, seed)
        else:
            reads = self._by_sample(places, seed, lane, ahead)
        for cursor, indices in reads:
            rows = self._good(Rows(self._read(indices, seed, lane.context), indices), lane)
            ahead.note(rows)
            yield Chunk(rows, cursor)

    def _places_of(self, lane: LaneSpec) -> range:
        """Returns the lane's stretch of the pass, which is in proportion to its width."""
        batch_size = sum(lane.widths)
        first_position = sum(lane.widths[: lane.number])
        start = len(self._data) * first_position // batch_size
        stop = len(self._data) * (first_position + lane.width) // batch_size
        return range(start, stop)

    def _read(self, indices: np.ndarray, seed: int, context: ReadContext) -> Columns:
        def read(rows: slice) -> Columns:
            return self._data.read(indices[rows], derive(seed, indices[rows]), context)

        try:
            self._data.prefetch(indices, context)
            return context.marked(indices, read)
        finally:
            context.forget_chunks()

    def _by_sample(
        self, places: range, seed: int, lane: LaneSpec, ahead: ReadAhead
    ) -> Iterator[_Read]:
        for place in places[:: lane.rows_a_window]:
            indices = np.arange(place, min(place + lane.rows_a_window, places.stop))
            if lane.shuffles:
                indices = permute(indices, len(self._data), seed)
            for chunk in ahead.chunks_of(range(len(indices))):
                cursor = None if chunk.start else (place,)
                yield _Read(cursor, indices[chunk.start : chunk.stop])

    def _by_chunk(self, places: range, seed: int) -> Iterator[_Read]:
        """Shuffles the source's chunks, and the rows within each."""
        sizes, members = self._data.chunks()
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
            yield _Read((place,), indices if members is None else members[indices])
            place = stop
