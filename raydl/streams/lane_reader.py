from collections.abc import Iterator

from raydl.streams.stages.base import Chunk, LaneCursor, Rows


class LaneReader:
    """Hands out the rows of a lane's chunks by their number. They begin at `cursor`."""

    def __init__(self, chunks: Iterator[Chunk[LaneCursor]], cursor: LaneCursor) -> None:
        self._chunks = chunks
        self._rows = Rows.join([])
        self.windows = cursor._replace(length=0)  # Those that were reached last.
        self._unreported: list[LaneCursor] = []

    def take(self, start: int, stop: int) -> list[Rows]:
        """The rows in a range, or as many as there are. Ranges must not go backwards."""
        parts = []
        # It also reaches `stop`, where a state that is saved after these rows will point.
        while self.reach(start) and start < stop:
            first = self.windows.start
            end = min(stop, first + self.windows.length)
            parts.append(self._rows.pick(slice(start - first, end - first)))
            start = end
        return parts

    def take_progress(self) -> list[LaneCursor]:
        """The windows that were reached since the last time."""
        reached, self._unreported = self._unreported, []
        return reached

    def reach(self, row: int) -> bool:
        """Move on to the window that holds `row`. False if the lane ends before it."""
        while self.windows.first is not None and row >= self.windows.start + self.windows.length:
            self._rows = Rows.join([])  # Freed before the next window is read.
            self._rows, self.windows = next(self._chunks)
            self._unreported.append(self.windows)
        return self.windows.first is not None
