"""What one rank knows of an epoch of a stream: its seating, and how far that is certain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.streams.base import StreamData
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes
from raydl.streams.mixing import Ending
from raydl.streams.seating import Seating
from raydl.streams.sync.progress import RowByLane
from raydl.streams.sync.progress_sync import ProgressSync


class Checkpoint(NamedTuple):
    """Where the lanes of an epoch stand before a step. The lists are of the current round."""

    lanes: Lanes
    step: int
    rows: list[int]  # The number of each lane's next row.
    cursors: list[LaneCursor]  # Of the windows that hold those rows, with their saved notes.
    round: int = 0

    @classmethod
    def start_of(cls, lanes: Lanes) -> Checkpoint:
        return cls(lanes, step=0, rows=[0] * lanes.number, cursors=[LaneCursor()] * lanes.number)


class StreamEpoch:
    """Its `seating` may be wrong for any step that `settle` has not been through."""

    def __init__(
        self, data: StreamData, batch_size: int, start: Checkpoint, sync: ProgressSync
    ) -> None:
        self.start = start
        self.lanes = start.lanes
        self._data = data
        self._batch_size = batch_size
        self._sync = sync
        earlier_lanes = start.round * self.lanes.number
        rows = [0] * earlier_lanes + start.rows
        self.seating = Seating(batch_size, self.lanes.number, start.step, rows)
        self._settled_until = start.step
        self._is_in_last_round = False
        self._starts: dict[int, tuple[int, LaneCursor]] = {}  # Each lane's first row and window.
        self._add_starts(earlier_lanes, start.rows, start.cursors)

    def note_ends(self) -> None:
        """Lets the seating take in what this rank has learned."""
        self.seating.note_ends(self._sync.own.of(self.lanes).ends)

    def settle(self, step: int, check: Callable[[], object]) -> None:
        """Waits until the seating of a step is certain.

        `check` is called whenever the seating has changed, before this rank waits for others. They
        may be waiting for rows that it has yet to read.
        """
        if step < self._settled_until or self._data.repeat:
            return

        def missing() -> RowByLane:
            self.note_ends()
            check()
            return self._unknown_before(self.seating.rows_at(step + 1))

        self._sync.learn_rows(self.lanes, missing, step)
        while self.seating.period_at(step).size < self._batch_size and self._add_round(step):
            self._sync.learn_rows(self.lanes, missing, step)
        self._settled_until = self._first_uncertain_step(step)

    def has_rows(self, step: int, count: int) -> bool:
        """Returns whether so many rows follow the steps before `step`, which must be settled."""
        if self._data.repeat or self._rows_known_from(step) >= count:
            return True
        self.checkpoint(step)  # The readers have got this far, but need not go any further.

        def missing() -> RowByLane:
            self.note_ends()
            if self._rows_known_from(step) >= count:
                return {}
            return self._unknown_before(self.seating.rows_at(step + 1))

        while True:
            self._sync.learn_rows(self.lanes, missing, step, is_being_read=False)
            if self._rows_known_from(step) >= count:
                return True
            if not self._add_round(step, is_being_read=False):
                return False

    def cursors_at(
        self, step: int, lanes: Sequence[int], *, may_wait: bool
    ) -> dict[int, LaneCursor]:
        """Returns the window that holds each lane's next row, unless that needs a wait."""
        rows = self._next_rows(step, lanes)
        found = self._unmoved(rows)
        others = {lane: row for lane, row in rows.items() if lane not in found}
        if may_wait:
            return found | self._windows(others, step)
        return found | self._sync.own.windows(self.lanes, others)

    def checkpoint(self, step: int) -> Checkpoint:
        """The steps before `step` must be settled."""
        if step == self.start.step:
            return self.start
        round_number = self._round_before(step)
        first_lane = round_number * self.lanes.number
        rows = self._next_rows(step, range(first_lane, first_lane + self.lanes.number))
        # A lane that is still at its very beginning is empty, and has the cursor of its end.
        cursors = {lane: cursor for lane, cursor in self._unmoved(rows).items() if cursor.first}
        others = {lane: row for lane, row in rows.items() if lane not in cursors}
        for lane, window in self._windows(others, step).items():
            note = window.note if window.is_end else self._data.saved_note(window, rows[lane])
            cursors[lane] = window._replace(note=note)
        in_order = [cursors[lane] for lane in rows]
        return Checkpoint(self.lanes, step, list(rows.values()), in_order, round_number)

    def _next_rows(self, step: int, lanes: Sequence[int]) -> RowByLane:
        rows = self.seating.rows_at(step).tolist()
        return {lane: rows[lane] for lane in lanes}

    def _unmoved(self, rows: RowByLane) -> dict[int, LaneCursor]:
        """Returns the windows of the lanes that are still where they started."""
        starts = self._starts
        return {lane: starts[lane][1] for lane, row in rows.items() if starts[lane][0] == row}

    def _windows(self, rows: RowByLane, step: int) -> dict[int, LaneCursor]:
        return self._sync.windows(self.lanes, rows, step, may_scout=not self._data.repeat)

    def _round_before(self, step: int) -> int:
        """Returns the round of the latest row. All ranks know that, but perhaps no later round."""
        lanes = np.flatnonzero(self.seating.period_at(step - 1).strides)
        return int(lanes[-1]) // self.lanes.number

    def _add_round(self, step: int, is_being_read: bool = True) -> bool:
        """Asks the stream's mix whether it goes on, once all lanes are known to end."""
        mix = self._data.mix_within()
        if mix is None or self._is_in_last_round:
            return False
        count = self.seating.lane_count
        totals = self._sync.own.of(self.lanes).ends
        rows = {lane: totals[lane] for lane in range(count - self.lanes.number, count)}
        ends = self._sync.windows(
            self.lanes, rows, step, may_scout=True, is_being_read=is_being_read
        )
        notes = [ends[lane].note for lane in rows]
        starts = None
        if all(notes):  # A state of order 1 has none for the lanes that had ended.
            starts = mix.next_round(self.lanes.widths, [Ending(*note) for note in notes])
        if starts is None:
            self._is_in_last_round = True
            return False
        cursors = [
            LaneCursor(row, first=self._data.cursor_around(start))
            for row, start in zip(rows.values(), starts, strict=True)
        ]
        self.seating.add_round()
        self._add_starts(count, list(rows.values()), cursors)
        return True

    def _add_starts(self, first_lane: int, rows: list[int], cursors: list[LaneCursor]) -> None:
        progress = self._sync.own.of(self.lanes)
        for lane, (row, cursor) in enumerate(zip(rows, cursors, strict=True), first_lane):
            self._starts[lane] = (row, cursor)
            progress.add_start(lane, row, cursor)
            if cursor.is_end:
                progress.add({lane: [cursor]})
        self.note_ends()

    def _known_rows(self) -> np.ndarray:
        return self._sync.own.of(self.lanes).known_rows(self.seating.lane_count)

    def _unknown_before(self, stops: np.ndarray) -> RowByLane:
        """Returns the row before each lane's stop, where that may or may not exist."""
        lanes = np.flatnonzero(stops > self._known_rows())
        return dict(zip(lanes.tolist(), (stops[lanes] - 1).tolist(), strict=True))

    def _rows_known_from(self, step: int) -> int:
        return int(np.maximum(self._known_rows() - self.seating.rows_at(step), 0).sum())

    def _first_uncertain_step(self, step: int) -> int:
        period = self.seating.period_at(step)
        if period.size < self._batch_size:
            return step + 1
        is_read = period.strides > 0
        known_steps = (self._known_rows() - period.first_rows)[is_read] // period.strides[is_read]
        return min(period.start + int(known_steps.min()), period.stop)
