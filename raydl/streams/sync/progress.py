"""Records how far a stream's lanes are known to reach, and the cursors along them.

What is known of a lane never changes. So reports from any rank can be merged in any order, and
more than once.
"""

from collections import defaultdict

import numpy as np

from raydl.errors import RaydlError
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes

_FEWEST_CURSORS_KEPT = 8
_NOTE_BYTES_KEPT = 64 << 20  # Of all lanes.
EPOCHS_KEPT = 4  # No rank can finish an epoch of a stream much before the others.
_CURSORS_KEPT = 4096  # Of each lane: how far one rank may run ahead of another's checkpoint.


# The keys of these are the numbers of lanes.
Progress = dict[int, list[LaneCursor]]
RowByLane = dict[int, int]
Windows = dict[int, LaneCursor]

# For each lane, twice the rows that it has at least, plus 1 if it has no more than those. So the
# larger of two totals says more. Nothing is known of the lanes beyond the array's end.
Totals = np.ndarray


def total_of(cursor: LaneCursor) -> int:
    return 2 * cursor.stop + cursor.are_last


def settle_all(totals: Totals, rows: RowByLane) -> bool:
    """Returns whether the totals say for each of the rows if it exists."""
    lanes, numbers = _as_array(rows)
    known = _resized(totals, lanes.max(initial=0) + 1)[lanes]
    return bool(((known // 2 > numbers) | (known % 2 == 1)).all())


def pack_rows(rows: RowByLane) -> bytes:
    return _as_array(rows).tobytes()


def unpack_rows(packed: bytes) -> RowByLane:
    lanes, rows = np.frombuffer(packed, np.int64).reshape(2, -1).tolist()
    return dict(zip(lanes, rows, strict=True))


class EpochProgress:
    """Holds what is known of the lanes of one epoch."""

    def __init__(self) -> None:
        self._cursors: dict[int, dict[int, LaneCursor]] = defaultdict(dict)  # By lane and start.
        self._forgotten_until: RowByLane = {}
        self._starts: dict[int, LaneCursor] = {}
        self.totals: Totals = np.zeros(0, np.int64)
        self.ends: dict[int, int] = {}  # The rows of each lane that is known to have no more.

    def add(self, progress: Progress) -> None:
        for lane, reported in progress.items():
            cursors = self._cursors[lane]
            for new in reported:
                # An earlier report may cover only the beginning of its window.
                known = cursors.pop(new.start, new)
                cursors[new.start] = known if known.length > new.length else new
                self._merge_total(lane, new.start + new.length, new.are_last)
            most = _cursors_kept(reported[-1], len(self.totals)) if reported else _CURSORS_KEPT
            while len(cursors) > most:
                oldest = cursors.pop(next(iter(cursors)))
                self._forgotten_until[lane] = oldest.stop

    def add_start(self, lane: int, row: int, cursor: LaneCursor) -> None:
        """Notes where a lane goes on. It has the rows before that, but may have no further one."""
        self._starts[lane] = cursor
        self._merge_total(lane, row, has_ended=False)

    def merge_totals(self, totals: Totals) -> None:
        self._make_room(len(totals))
        known = self.totals[: len(totals)]
        for lane in np.flatnonzero(totals % 2 > known % 2).tolist():
            self.ends[lane] = int(totals[lane]) // 2
        known[:] = np.maximum(known, totals) | ((known | totals) % 2)

    def unknown_of(self, progress: Progress) -> Progress:
        """Returns the part of a report that says something new."""
        news = {
            lane: [each for each in cursors if self._cursors[lane].get(each.start) != each]
            for lane, cursors in progress.items()
        }
        return {lane: cursors for lane, cursors in news.items() if cursors}

    def report(self) -> Progress:
        """Returns all cursors. The heartbeat's thread may call this while `add` runs."""
        by_lane = list(self._cursors.items())
        return {lane: list(cursors.values()) for lane, cursors in by_lane if cursors}

    def known_rows(self, lane_count: int) -> np.ndarray:
        """Returns how many rows each lane has at least."""
        return _resized(self.totals, lane_count) // 2

    def window_at(self, lane: int, row: int) -> LaneCursor | None:
        """Returns the cursor of the window that holds a row of a lane, if that is known."""
        cursors = self._cursors.get(lane, {})
        for cursor in reversed(cursors.values()):
            if window := cursor.holding(row):
                return window
        if row < self._forgotten_until.get(lane, 0):
            raise RaydlError(f"Row {row} lies too far behind in lane {lane} to be saved any more.")
        return None

    def cursor_before(self, lane: int, row: int) -> LaneCursor:
        """Returns the last known cursor at or before a row, or else the lane's start."""
        cursors = self._cursors[lane]
        starts = [start for start in cursors if start <= row]
        return cursors[max(starts)] if starts else self._starts.get(lane, LaneCursor())

    def _merge_total(self, lane: int, rows: int, has_ended: bool) -> None:
        self._make_room(lane + 1)
        known = int(self.totals[lane])
        self.totals[lane] = max(known, 2 * rows) | known % 2 | has_ended
        if has_ended:
            self.ends[lane] = rows

    def _make_room(self, lane_count: int) -> None:
        if lane_count > len(self.totals):
            self.totals = _resized(self.totals, lane_count)


class StreamProgress:
    """Holds the progress of recent epochs: a rank's own, or that of all in the coordinator."""

    def __init__(self) -> None:
        self._epochs: dict[Lanes, EpochProgress] = {}

    def of(self, lanes: Lanes) -> EpochProgress:
        if lanes not in self._epochs:
            # A new dict, since the heartbeat's thread may be going through the old one.
            epochs = [*self._epochs.items(), (lanes, EpochProgress())]
            self._epochs = dict(epochs[-EPOCHS_KEPT:])
        return self._epochs[lanes]

    def add(self, lanes: Lanes, progress: Progress) -> None:
        self.of(lanes).add(progress)

    def as_messages(self) -> list[tuple[str, Lanes, Progress]]:
        """Returns the messages that tell a new coordinator all of this."""
        return [("add", lanes, epoch.report()) for lanes, epoch in self._epochs.items()]

    def windows(self, lanes: Lanes, rows: RowByLane) -> Windows:
        """Returns the cursor of the window that holds each lane's row, where that is known."""
        epoch = self.of(lanes)
        found = {lane: epoch.window_at(lane, row) for lane, row in rows.items()}
        return {lane: window for lane, window in found.items() if window}


def _cursors_kept(latest: LaneCursor, lanes: int) -> int:
    """A pack's cursors have long notes, and as long windows."""
    note_bytes = sum(len(part) for part in latest.note or () if isinstance(part, str))
    affordable = _NOTE_BYTES_KEPT // max(note_bytes * lanes, 1)
    return min(max(affordable, _FEWEST_CURSORS_KEPT), _CURSORS_KEPT)


def _as_array(rows: RowByLane) -> np.ndarray:
    return np.array([list(rows), list(rows.values())], np.int64)


def _resized(totals: Totals, lane_count: int) -> Totals:
    resized = np.zeros(lane_count, np.int64)
    resized[: len(totals)] = totals[:lane_count]
    return resized
