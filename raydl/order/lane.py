from raydl.order.stages.base import Chunk, Rows, Stage, Windows


class Lane:
    """Hands out the rows of a chain of stages by their number."""

    def __init__(self, stage: Stage[Windows, Chunk[Windows]], cursor: Windows) -> None:
        self._chunks = stage.open(cursor)
        self._rows, self._windows = Rows.join([]), cursor._replace(length=0)
        self._unreported: list[Windows] = []

    def take(self, start: int, stop: int) -> list[Rows]:
        """The rows in a range, or as many as there are. Ranges must not go backwards."""
        parts = []
        # It also reaches `stop`, where a state that is saved after these rows will point.
        while self._reach(start) and start < stop:
            first = self._windows.start
            end = min(stop, first + self._windows.length)
            parts.append(self._rows.pick(slice(start - first, end - first)))
            start = end
        return parts

    def take_progress(self) -> list[Windows]:
        """The windows that were reached since the last time."""
        reached, self._unreported = self._unreported, []
        return reached

    def _reach(self, row: int) -> bool:
        """Move on to the window that holds `row`. False if the lane ends before it."""
        while self._windows.first and row >= self._windows.start + self._windows.length:
            self._rows = Rows.join([])  # Freed before the next window is read.
            self._rows, self._windows = next(self._chunks)
            self._unreported.append(self._windows)
        return self._windows.first is not None
