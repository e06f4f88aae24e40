"""A stream yields a lane in chunks of its own choice. These readers cut them as others need."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import LaneCursor, check_counts
from raydl.streams.rows import Chunk, Rows, count_rows


class LaneReader:
    """Hands out a lane's rows by their numbers. The chunks must begin at `cursor`.

    It holds only its latest chunk, unless it is told to `keep_from` an earlier row.
    """

    def __init__(self, chunks: Iterator[Chunk[LaneCursor]], cursor: LaneCursor) -> None:
        self._chunks = chunks
        self._held: deque[Chunk[LaneCursor]] = deque()
        self._first_row = cursor.start  # Of those that it can still hand out.
        self._keep_from: int | None = None
        self.cursor = cursor._replace(length=0)  # It ends with the rows that are held.
        self._is_at_end = False
        self._unreported: list[LaneCursor] = []

    def keep_from(self, row: int | None) -> None:
        self._keep_from = row

    def can_go_to(self, window: LaneCursor, row: int) -> bool:
        """Returns whether it gets to a row as quickly as a new reader of the row's window would."""
        return self._first_row <= row and window.start <= self.cursor.stop

    def take(self, start: int, stop: int) -> list[Rows]:
        """Returns the rows in a range, or as many as there are."""
        parts = []
        # It also reaches `stop`, where a state that is saved after these rows will point.
        while self.reach(start) and start < stop:
            rows, cursor = next(chunk for chunk in self._held if start < chunk.cursor.stop)
            end = min(stop, cursor.stop)
            parts.append(_pick(Chunk(rows, cursor), start, end))
            start = end
            del rows  # Or it would stay in memory beside the next chunk.
        return parts

    def take_progress(self) -> list[LaneCursor]:
        """Returns the cursors that it has reached since the last call."""
        reached = self._unreported
        self._unreported = []
        return reached

    def report_again(self) -> None:
        """Makes the next progress cover all rows that it holds."""
        self._unreported = [chunk.cursor for chunk in self._held]

    def reach(self, row: int) -> bool:
        """Moves on to the chunk that holds `row`. Returns false if the lane ends before it."""
        while not self._is_at_end and row >= self.cursor.stop:
            self._let_go()
            chunk = next(self._chunks)
            self._held.append(chunk)
            self.cursor = chunk.cursor
            self._is_at_end = chunk.cursor.is_end
            self._unreported.append(chunk.cursor)
        return row < self.cursor.stop

    def _let_go(self) -> None:
        """Frees the rows that will not be asked for, before the next chunk is read."""
        stop = self.cursor.stop
        first = stop if self._keep_from is None else min(self._keep_from, stop)
        self._first_row = max(self._first_row, first)
        held = self._held
        while held and held[0].cursor.stop <= first:
            held.popleft()
        if held and held[0].cursor.stop - len(held[0].rows.ids) < first:
            held[0] = Chunk(_pick(held[0], first, held[0].cursor.stop), held[0].cursor)


def _pick(chunk: Chunk[LaneCursor], start: int, stop: int) -> Rows:
    held = len(chunk.rows.ids)
    first = chunk.cursor.stop - held
    is_short_tail = stop == chunk.cursor.stop and stop - start <= held // 4
    if is_short_tail:  # It is copied, since a view would keep its chunk beside the next one.
        return chunk.rows.pick(np.arange(start - first, held))
    return chunk.rows.pick(slice(start - first, stop - first))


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
