"""A stream yields a lane in chunks of its own choice. These readers cut them as others need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import LaneCursor, check_counts
from raydl.streams.rows import Chunk, Rows, count_rows


class LaneReader:
    """Hands out a lane's rows by their numbers. The chunks must begin at `cursor`."""

    def __init__(self, chunks: Iterator[Chunk[LaneCursor]], cursor: LaneCursor) -> None:
        self._chunks = chunks
        self._rows = Rows.none()
        self.cursor = cursor._replace(length=0)  # It ends with the rows that are held.
        self._unreported: list[LaneCursor] = []

    def take(self, start: int, stop: int) -> list[Rows]:
        """Returns the rows in a range, or as many as there are. Ranges must not go backwards."""
        parts = []
        # It also reaches `stop`, where a state that is saved after these rows will point.
        while self.reach(start) and start < stop:
            end = min(stop, self.cursor.stop)
            parts.append(self._pick(start, end))
            start = end
        return parts

    def _pick(self, start: int, stop: int) -> Rows:
        held = len(self._rows.ids)
        first = self.cursor.stop - held
        is_short_tail = stop == self.cursor.stop and stop - start <= held // 4
        if is_short_tail:  # It is copied, since a view would keep its chunk beside the next one.
            return self._rows.pick(np.arange(start - first, held))
        return self._rows.pick(slice(start - first, stop - first))

    def take_progress(self) -> list[LaneCursor]:
        """Returns the cursors that it has reached since the last call."""
        reached = self._unreported
        self._unreported = []
        return reached

    def reach(self, row: int) -> bool:
        """Moves on to the chunk that holds `row`. Returns false if the lane ends before it."""
        while not self.cursor.is_end and row >= self.cursor.stop:
            self._rows = Rows.none()  # So that they are freed before the next chunk is read.
            self._rows, self.cursor = next(self._chunks)
            self._unreported.append(self.cursor)
        return not self.cursor.is_end


class InnerLane:
    """Reads a lane in order for a stream that is made of another, such as a mix.

    Its position is the number of the next row, followed by the window that holds that row.
    """

    def __init__(self, source: StreamData, lane: LaneSpec, position: Sequence[Any] = ()) -> None:
        self._row = 0
        at = LaneCursor()
        if position:
            self._row, *window = position
            at = LaneCursor.restored(window, self._row)
        self._reader = LaneReader(source.open(lane, at), at)

    @staticmethod
    def check_position(source: StreamData, position: Sequence[Any]) -> None:
        """Raises a `ValueError` or `TypeError` unless a saved position has the right form."""
        row, *window = position
        check_counts([row], 1)
        source.check_saved(window)

    @property
    def next_row(self) -> int:
        return self._row

    def has_row(self) -> bool:
        return self._reader.reach(self._row)

    def position(self) -> list[Any]:
        self._reader.reach(self._row)
        window = self._reader.cursor.holding(self._row)
        assert window
        return [self._row, *window.saved()]

    def take(self, count: int) -> list[Rows]:
        """Returns the next rows, which are fewer if the lane ends first."""
        parts = self._reader.take(self._row, self._row + count)
        self._reader.take_progress()  # Nobody asks for it, and it would pile up.
        self._row += count_rows(parts)
        return parts
