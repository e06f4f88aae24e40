"""Lets a rank find out about a lane by reading it, when no other rank tells it."""

from collections.abc import Iterator

from raydl.storage.context import ReadContext
from raydl.streams.base import StreamData
from raydl.streams.cursors import LaneCursor
from raydl.streams.lane_reader import LaneReader
from raydl.streams.lanes import Lanes, open_lane
from raydl.streams.rows import Chunk
from raydl.streams.sync.progress import StreamProgress

_BYTES_A_ROW_COUNTS_FOR = 256  # At least, since a tiny row may still have run a user's code.


class Scout:
    """It reads in the training process. Bad rows are reported by the rank that gets them.

    `work` has the bytes that it has read so far, or that it has made of them if those are more.
    """

    def __init__(self, data: StreamData, seed: int, own: StreamProgress) -> None:
        self._data = data
        self._seed = seed
        self._own = own
        self._lanes: Lanes | None = None
        self._readers: dict[int, LaneReader] = {}
        self.work = 0

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_readers": {}}

    def read_towards(self, lanes: Lanes, lane: int, row: int) -> None:
        """Reads one more chunk on the way to a row, and adds its cursor to the rank's progress."""
        if lanes != self._lanes:
            self.close()
            self._lanes = lanes
        # It is taken out while in use, since a lane cannot go on after an error or Ctrl-C.
        reader = self._readers.pop(lane, None)
        cursor = self._own.of(lanes).cursor_before(lane, row)
        if reader is None or not cursor.start <= reader.cursor.stop <= row:
            reader = LaneReader(self._chunks(lanes, lane, cursor), cursor)
        reader.reach(reader.cursor.stop)
        self._own.add(lanes, {lane: reader.take_progress()})
        if not reader.cursor.is_end:
            self._readers[lane] = reader

    def close(self) -> None:
        self._readers = {}

    def _chunks(self, lanes: Lanes, lane: int, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        context = ReadContext()

        def count(chunk: Chunk[LaneCursor]) -> Chunk[LaneCursor]:
            self.work += max(
                int(context.take_counts().get("bytes_read", 0)),
                chunk.rows.columns.approximate_bytes(),
                chunk.cursor.length * _BYTES_A_ROW_COUNTS_FOR,
            )
            return chunk

        return map(count, open_lane(self._data, lanes.spec(lane, self._seed, context), at))
