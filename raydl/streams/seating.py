"""Says which lane fills which positions of each step, as a pure function of where the lanes end.

Each lane has a seat, which is a stretch of the global batch. When a lane ends, its seat goes to the
nearest lane that has rows left, so that every batch but the last is full. With lanes a, b, c and d
of 3, 8, 6 and 4 rows:

    step 0   a a | b b | c c | d d
    step 1   a b | b b | c c | d d
    step 2   b b | b c | c c | . .

Nearness is the XOR of the two numbers. That keeps a seat with a neighbour, whose rows the same
reader probably has, and spreads the seats of a whole group of lanes evenly over the next group.

An epoch may have further rounds of lanes, which begin when all earlier ones have ended. Lane `n` of
round `r` has the number `r * seats + n`, and numbers its rows on from the round before.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raydl.order.lane_layout import lane_bounds

_UNKNOWN = 1 << 61  # The total of a lane that is not known to end.
_PERIODS_CACHED = 8


class Run(NamedTuple):
    """Consecutive positions that hold consecutive rows of one lane."""

    position: int
    length: int
    lane: int
    offset: int  # Among the rows that the step takes from that lane.


class Period(NamedTuple):
    """Consecutive steps that are all filled alike."""

    start: int
    stop: int
    runs: list[Run]  # By position.
    first_rows: np.ndarray  # For each lane, the number of its next row at the `start`.
    strides: np.ndarray  # For each lane, how many of its rows a step takes.

    @property
    def size(self) -> int:
        """The rows in each step."""
        return int(self.strides.sum())

    def rows_at(self, step: int) -> np.ndarray:
        return self.first_rows + (step - self.start) * self.strides


class Seating:
    """Takes every lane for endless until it is told otherwise.

    `rows` has each lane's next row at `step`, the first that it can be asked about. `revision`
    changes whenever an earlier answer may have been wrong.
    """

    def __init__(self, batch_size: int, seats: int, step: int, rows: Sequence[int]) -> None:
        bounds = lane_bounds(batch_size, seats).tolist()
        self._seats = [
            Run(start, bounds[seat + 1] - start, lane=seat, offset=0)
            for seat, start in enumerate(bounds[:-1])
        ]
        self._starts = [step]  # Of the periods that have been worked out.
        self._first_rows = [np.array(rows, np.int64)]
        self._totals = np.full(len(rows), _UNKNOWN)
        self._totals[: len(rows) - seats] = rows[: len(rows) - seats]  # Of the earlier rounds.
        self._periods: dict[int, Period] = {}
        self.revision = 0

    @property
    def lane_count(self) -> int:
        """The lanes of all rounds so far."""
        return len(self._totals)

    def note_ends(self, totals: Mapping[int, int]) -> None:
        """Takes in how many rows some lanes have."""
        lanes = [lane for lane in totals if lane < self.lane_count]
        lanes = [lane for lane in lanes if self._totals[lane] == _UNKNOWN]
        if not lanes:
            return
        self._totals[lanes] = [totals[lane] for lane in lanes]
        # A state of order 1 counts the empty positions of a lane that has ended as its rows.
        self._first_rows[0] = np.minimum(self._first_rows[0], self._totals)
        while (self._first_rows[-1] > self._totals).any():
            self._forget_the_last_period()
        self._note_change()

    def add_round(self) -> None:
        """Adds new lanes, which follow the last ones. All of those must have ended."""
        ends = self._totals[-len(self._seats) :]
        while len(self._starts) > 1 and (self._first_rows[-1] == self._totals).all():
            self._forget_the_last_period()
        self._first_rows = [np.append(rows, ends) for rows in self._first_rows]
        self._totals = np.append(self._totals, np.full(len(ends), _UNKNOWN))
        self._note_change()

    def period_at(self, step: int) -> Period:
        number = bisect.bisect_right(self._starts, step) - 1
        assert number >= 0, "A lane cannot go back before the state that was loaded."
        while (period := self._period(number)).stop <= step:
            number += 1
            if number == len(self._starts):
                self._starts.append(period.stop)
                self._first_rows.append(period.rows_at(period.stop))
        return period

    def rows_at(self, step: int) -> np.ndarray:
        """Returns the number of each lane's next row."""
        return self.period_at(step).rows_at(step)

    def _forget_the_last_period(self) -> None:
        self._starts.pop()
        self._first_rows.pop()

    def _note_change(self) -> None:
        self._periods.clear()
        self.revision += 1

    def _period(self, number: int) -> Period:
        if number not in self._periods:
            if len(self._periods) == _PERIODS_CACHED:
                del self._periods[next(iter(self._periods))]
            self._periods[number] = self._deal(self._starts[number], self._first_rows[number])
        return self._periods[number]

    def _deal(self, step: int, rows: np.ndarray) -> Period:
        available = self._totals - rows
        taken = np.zeros_like(rows)
        runs = []
        vacant = self._seats
        deals = 0
        while vacant and (taken < available).any():
            deals += 1
            lanes = self._nearest([seat.lane for seat in vacant], has_rows=taken < available)
            still_vacant = []
            for (position, length, seat, _), lane in zip(vacant, lanes, strict=True):
                given = int(min(length, available[lane] - taken[lane]))
                if given:
                    runs.append(Run(position, given, lane, offset=int(taken[lane])))
                    taken[lane] += given
                if given < length:
                    still_vacant.append(Run(position + given, length - given, seat, offset=0))
            vacant = still_vacant

        if not runs:
            steps = _UNKNOWN
        elif vacant or deals > 1:
            steps = 1
        else:
            steps = int((available[taken > 0] // taken[taken > 0]).min())
        return Period(step, step + steps, sorted(runs), rows, strides=taken)

    def _nearest(self, seats: list[int], has_rows: np.ndarray) -> list[int]:
        """Returns a lane for each seat, from the earliest round that has rows."""
        count = len(self._seats)
        first_lane = int(has_rows.argmax()) // count * count
        has_rows = has_rows[first_lane : first_lane + count]
        nearest = np.array(seats)
        orphans = np.flatnonzero(~has_rows[nearest])
        candidates = np.flatnonzero(has_rows)
        nearest[orphans] = candidates[(nearest[orphans, None] ^ candidates).argmin(axis=1)]
        return (nearest + first_lane).tolist()
