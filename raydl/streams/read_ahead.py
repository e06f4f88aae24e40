"""A `Pack` may use one document in many steps, so its sources read ahead by bytes, not by rows."""

from collections.abc import Iterator

from raydl.streams.base import LaneSpec
from raydl.streams.rows import Rows

_FIRST_ROWS = 4
_MOST_GROWTH = 4  # A few short documents say little about the next.


class ReadAhead:
    """Cuts one lane's windows into chunks, whose size follows that of the latest rows."""

    def __init__(self, lane: LaneSpec) -> None:
        self._bytes = lane.bytes_a_chunk
        self._is_bounded = lane.narrow is not None  # Otherwise a window is only a few steps.
        self._rows = _FIRST_ROWS if self._is_bounded else lane.rows_a_window

    def chunks_of(self, window: range) -> Iterator[range]:
        while window:
            chunk = window[: self._rows]
            yield chunk
            window = window[len(chunk) :]

    def note(self, rows: Rows) -> None:
        """Is told what a chunk has turned out to hold."""
        if not self._is_bounded or not len(rows.ids):
            return
        affordable = self._bytes * len(rows.ids) // max(rows.columns.approximate_bytes(), 1)
        self._rows = max(min(affordable, self._rows * _MOST_GROWTH), 1)
