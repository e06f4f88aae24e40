"""How far a stream's lanes are known to reach. That never changes, so reports simply merge."""

from collections import defaultdict
from typing import NamedTuple

from raydl.errors import RaydlError
from raydl.order.lane_layout import lane_widths
from raydl.streams.cursors import LaneCursor

_EPOCHS_KEPT = 4  # No rank can finish an epoch of a stream much before the others.
_WINDOWS_KEPT = 4096  # Of each lane: how far one rank may run ahead of another's checkpoint.

Progress = dict[int, list[LaneCursor]]  # By lane.
Totals = dict[int, tuple[int, bool]]  # By lane: the rows that it is known to have, and no more.


class Lanes(NamedTuple):
    """With the stream and the seed, these decide every row of every lane."""

    epoch: int
    batch_size: int
    number: int

    @property
    def widths(self) -> tuple[int, ...]:
        return lane_widths(self.batch_size, self.number)


class LaneProgress:
    """Of one epoch."""

    def __init__(self) -> None:
        self._windows: dict[int, dict[int, LaneCursor]] = defaultdict(dict)
        self.totals: Totals = {}

    def add(self, progress: Progress) -> None:
        for lane, reported in progress.items():
            own = self._windows[lane]
            for new in reported:
                own[new.start] = max(new, own.pop(new.start, new), key=lambda each: each.length)
                self.merge_totals({lane: (new.start + new.length, new.are_last)})
            while len(own) > _WINDOWS_KEPT:
                del own[next(iter(own))]

    def report(self) -> Progress:
        return {lane: list(own.values()) for lane, own in list(self._windows.items()) if own}

    def merge_totals(self, totals: Totals) -> None:
        for lane, (rows, has_ended) in totals.items():
            known, had_ended = self.totals.get(lane, (0, False))
            self.totals[lane] = max(known, rows), had_ended or has_ended

    def has_rows(self, rows: dict[int, int], every: bool) -> bool | list[int]:
        """Whether any lane has its row, or `every` lane. Else the lanes that could tell."""
        unknown = []
        for lane, row in rows.items():
            known, has_ended = self.totals.get(lane, (0, False))
            if known <= row and not has_ended:
                unknown.append(lane)
            elif (known > row) != every:
                return not every
        return unknown or every

    def count(self, starts: list[int], stops: list[int]) -> int:
        """The known rows in a range of each lane."""
        known = (self.totals.get(lane, (0,))[0] for lane in range(len(starts)))
        return sum(max(min(n, b) - a, 0) for n, a, b in zip(known, starts, stops, strict=True))

    def window_at(self, lane: int, row: int) -> LaneCursor | None:
        """The window that holds a row of a lane, if that is known."""
        own = self._windows[lane]
        for windows in reversed(own.values()):
            if window := windows.holding(row):
                return window
        if not row:
            return LaneCursor()
        if len(own) == _WINDOWS_KEPT and row < min(own):
            raise RaydlError(f"Row {row} lies too far behind in lane {lane} to be saved any more.")
        return None

    def window_before(self, lane: int, row: int) -> LaneCursor:
        """The last that is known to begin at or before a row."""
        own = self._windows[lane]
        return own.get(max((start for start in own if start <= row), default=-1), LaneCursor())


class StreamProgress:
    """Of recent epochs. A rank has its own, and the coordinator that of all ranks."""

    def __init__(self) -> None:
        self._epochs: dict[Lanes, LaneProgress] = {}

    def __repr__(self) -> str:
        return "the other ranks' lanes"

    def of(self, lanes: Lanes) -> LaneProgress:
        if lanes not in self._epochs:
            recent = list(self._epochs.items())[1 - _EPOCHS_KEPT :]
            self._epochs = dict([*recent, (lanes, LaneProgress())])
        return self._epochs[lanes]

    def add(self, lanes: Lanes, progress: Progress) -> None:
        self.of(lanes).add(progress)

    def as_messages(self) -> list[tuple[str, Lanes, Progress]]:
        return [("add", lanes, own.report()) for lanes, own in self._epochs.items()]

    def totals(self, lanes: Lanes) -> Totals:
        return self.of(lanes).totals

    def windows(self, lanes: Lanes, rows: dict[int, int]) -> dict[int, LaneCursor]:
        found = {lane: self.of(lanes).window_at(lane, row) for lane, row in rows.items()}
        return {lane: window for lane, window in found.items() if window}
