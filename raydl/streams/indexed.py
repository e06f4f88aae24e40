"""An indexed source as a stream: each lane has a stretch of one shuffled pass."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raydl.core import epoch_calls
from raydl.core.failure import Failure
from raydl.core.permutation import permute
from raydl.core.randomness import derive, key
from raydl.core.schema import Schema
from raydl.data.base import IndexedData
from raydl.errors import SampleError
from raydl.order.lane_layout import default_lanes
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, Cursor, LaneSpec, check_counts
from raydl.streams.stages.base import Chunk, LaneCursor, Rows

_SAMPLES_A_CHUNK = 256  # So that a small source has few lanes, and so few short rows at their ends.
_PROBED_ROWS = 16


class IndexedStream(ChunkStream):
    """Its cursor is a place in the pass."""

    shuffles = True

    def __init__(self, data: IndexedData) -> None:
        self._data = data
        self.traits = replace(data.traits, is_sequential=False)  # The pass is shuffled.

    def inner_sources(self) -> list[IndexedData]:
        return [self._data]

    def __repr__(self) -> str:
        return repr(self._data)

    def fingerprint(self) -> str:
        return f"{len(self._data)} of {self._data.fingerprint()}"

    def content(self) -> str:
        return str(self._data.content())

    def schema(self) -> Schema | None:
        return self._data.schema()

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        if self.listings() or epoch_calls.receivers(self.user_objects()):  # Its rows may vary.
            return None
        indices = np.arange(min(len(self._data), _PROBED_ROWS))
        return list(self._data.read(indices, derive(0, indices), context).rows())

    def error(self, index: int, failure: Failure) -> SampleError:
        return self._data.error(index, failure)

    def default_lanes(self, batch_size: int) -> int:
        chunks = min(len(self._data.chunks().sizes), len(self._data) // _SAMPLES_A_CHUNK)
        return default_lanes(batch_size, chunks)

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, 1)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        data, context, run = self._data, lane.context, key("indexed", lane.seed, lane.epoch)
        before, width = sum(lane.widths[: lane.number]), lane.widths[lane.number]
        start, stop = (len(data) * bound // sum(lane.widths) for bound in (before, before + width))
        places = range(at.first[0] if at.first else start, stop)
        if data.traits.is_chunked:
            pieces = self._by_chunk(places, run)
        else:
            pieces = self._by_sample(places, run, lane)
        for place, indices in pieces:
            try:
                data.prefetch(indices, context)
                samples = context.marked(
                    indices,
                    lambda rows, own=indices: data.read(own[rows], derive(run, own[rows]), context),  # type: ignore[misc]
                )
            finally:
                context.forget_chunks()
            yield Chunk(self._good(Rows(samples, indices), lane), (place,))

    def _by_sample(
        self, places: range, run: int, lane: LaneSpec
    ) -> Iterator[tuple[int, np.ndarray]]:
        for place in places[:: lane.rows_at_once]:
            own = np.arange(place, min(place + lane.rows_at_once, places.stop))
            yield place, permute(own, len(self._data), run) if lane.shuffles else own

    def _by_chunk(self, places: range, run: int) -> Iterator[tuple[int, np.ndarray]]:
        """The chunks are shuffled, and so are the rows of each."""
        sizes, members = self._data.chunks()
        order = permute(np.arange(len(sizes)), len(sizes), run)
        stored, ends = np.cumsum(sizes) - sizes, np.cumsum(sizes[order])
        place = places.start
        while place < places.stop:
            turn = int(np.searchsorted(ends, place, side="right"))
            chunk, stop = int(order[turn]), min(int(ends[turn]), places.stop)
            within = np.arange(place, stop) - (ends[turn] - sizes[chunk])
            indices = stored[chunk] + permute(within, sizes[chunk], key(run, chunk))
            yield place, indices if members is None else members[indices]
            place = stop
