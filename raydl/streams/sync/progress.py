"""Records how far a stream's lanes are known to reach, and the cursors along them.

What is known of a lane never changes. So reports from any rank can be merged in any order, and
more than once.
"""

from collections import defaultdict
from typing import NamedTuple

from raydl.errors import RaydlError
from raydl.order.lane_layout import lane_widths
from raydl.streams.cursors import LaneCursor

_EPOCHS_KEPT = 4  # No rank can finish an epoch of a stream much before the others.
_CURSORS_KEPT = 4096  # Of each lane: how far one rank may run ahead of another's checkpoint.


class Lanes(NamedTuple):
    """Names the lanes of an epoch. With the stream and the seed, it decides all their rows."""

    epoch: int
    batch_size: int
    number: int

    @property
    def widths(self) -> tuple[int, ...]:
        return lane_widths(self.batch_size, self.number)


class LaneTotal(NamedTuple):
    rows: int = 0  # The lane has at least so many.
    has_ended: bool = False  # It has no more than those.


# The keys of these are the numbers of lanes.
Progress = dict[int, list[LaneCursor]]
Totals = dict[int, LaneTotal]
RowByLane = dict[int, int]

_NOTHING_KNOWN = LaneTotal()


class EpochProgress:
    """Holds what is known of the lanes of one epoch."""

    def __init__(self) -> None:
        self._cursors: dict[int, dict[int, LaneCursor]] = defaultdict(dict)  # By lane and start.
        self.totals: Totals = {}

    def add(self, progress: Progress) -> None:
        for lane, reported in progress.items():
            cursors = self._cursors[lane]
            for new in reported:
                # A cursor from a saved state may cover only the beginning of its window.
                known = cursors.pop(new.start, new)
                cursors[new.start] = known if known.length > new.length else new
                self._merge_total(lane, new.start + new.length, new.are_last)
            while len(cursors) > _CURSORS_KEPT:
                oldest = next(iter(cursors))
                del cursors[oldest]

    def merge_totals(self, totals: Totals) -> None:
        for lane, total in totals.items():
            self._merge_total(lane, total.rows, total.has_ended)

    def report(self) -> Progress:
        """Returns all cursors. The heartbeat's thread may call this while `add` runs."""
        by_lane = list(self._cursors.items())
        return {lane: list(cursors.values()) for lane, cursors in by_lane if cursors}

    def has_rows(self, rows: RowByLane, every: bool) -> bool | None:
        """Returns whether any lane has its row, or `every` lane does. `None` is "not known yet"."""
        are_all_known = True
        for lane, row in rows.items():
            known_rows, has_ended = self.totals.get(lane, _NOTHING_KNOWN)
            if row < known_rows:
                if not every:
                    return True
            elif has_ended:
                if every:
                    return False
            else:
                are_all_known = False
        return every if are_all_known else None

    def unknown_rows(self, rows: RowByLane) -> RowByLane:
        """Returns those of the rows that may or may not exist."""
        unknown = {}
        for lane, row in rows.items():
            total = self.totals.get(lane, _NOTHING_KNOWN)
            if row >= total.rows and not total.has_ended:
                unknown[lane] = row
        return unknown

    def count(self, starts: list[int], stops: list[int]) -> int:
        """Counts the rows that are known to exist in a range of each lane."""
        count = 0
        for lane, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            known_rows = self.totals.get(lane, _NOTHING_KNOWN).rows
            count += max(min(known_rows, stop) - start, 0)
        return count

    def window_at(self, lane: int, row: int) -> LaneCursor | None:
        """Returns the cursor of the window that holds a row of a lane, if that is known."""
        cursors = self._cursors[lane]
        for cursor in reversed(cursors.values()):
            if window := cursor.holding(row):
                return window
        if row == 0:
            return LaneCursor()
        if len(cursors) == _CURSORS_KEPT and row < min(cursors):
            raise RaydlError(f"Row {row} lies too far behind in lane {lane} to be saved any more.")
        return None

    def cursor_before(self, lane: int, row: int) -> LaneCursor:
        """Returns the last known cursor at or before a row, or else the lane's beginning."""
        cursors = self._cursors[lane]
        starts = [start for start in cursors if start <= row]
        return cursors[max(starts)] if starts else LaneCursor()

    def _merge_total(self, lane: int, rows: int, has_ended: bool) -> None:
        known = self.totals.get(lane, _NOTHING_KNOWN)
        self.totals[lane] = LaneTotal(max(known.rows, rows), known.has_ended or has_ended)


class StreamProgress:
    """Holds the progress of recent epochs: a rank's own, or that of all in the coordinator."""

    def __init__(self) -> None:
        self._epochs: dict[Lanes, EpochProgress] = {}

    def __repr__(self) -> str:
        return "the other ranks' lanes"

    def of(self, lanes: Lanes) -> EpochProgress:
        if lanes not in self._epochs:
            # A new dict, since the heartbeat's thread may be going through the old one.
            epochs = [*self._epochs.items(), (lanes, EpochProgress())]
            self._epochs = dict(epochs[-_EPOCHS_KEPT:])
        return self._epochs[lanes]

    def add(self, lanes: Lanes, progress: Progress) -> None:
        self.of(lanes).add(progress)

    def as_messages(self) -> list[tuple[str, Lanes, Progress]]:
        """Returns the messages that tell a new coordinator all of this."""
        return [("add", lanes, epoch.report()) for lanes, epoch in self._epochs.items()]

    def totals(self, lanes: Lanes) -> Totals:
        return self.of(lanes).totals

    def windows(self, lanes: Lanes, rows: RowByLane) -> dict[int, LaneCursor]:
        """Returns the cursor of the window that holds each lane's row, where that is known."""
        epoch = self.of(lanes)
        found = {lane: epoch.window_at(lane, row) for lane, row in rows.items()}
        return {lane: window for lane, window in found.items() if window}
