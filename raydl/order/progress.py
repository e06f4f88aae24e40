"""What is known of a stream's lanes in one epoch. Facts never change, so ledgers simply merge."""

from typing import NamedTuple

import numpy as np

from raydl.errors import RaydlError
from raydl.order.lanes import lane_bounds
from raydl.order.plan import Position

_EPOCHS_KEPT = 4  # No rank can finish an epoch of a stream much before the others.
_WINDOWS_KEPT = 4096  # Of each lane: how far one rank may run ahead of another's checkpoint.


class Place(NamedTuple):
    """Where a surviving row is found again."""

    lap: int = 0  # Which pass over the files.
    file: int = 0  # Among the lane's files of that pass.
    block: int = 0
    survivors_before: int = 0  # In that block.


class Window(NamedTuple):
    """A lane's rows from `start` on, shuffled together. With no place, it ends there."""

    start: int
    length: int
    place: Place | None


Facts = dict[int, list[Window]]  # By lane.


class Ledger:
    def __init__(self, batch_size: int, lanes: int) -> None:
        self.widths: list[int] = np.diff(lane_bounds(batch_size, lanes)).tolist()
        self._windows: list[dict[int, Window]] = [{} for _ in self.widths]
        self._known = [0] * lanes  # Rows that a lane is known to have.
        self._ended = [False] * lanes

    def add(self, facts: Facts) -> None:
        for lane, windows in facts.items():
            own = self._windows[lane]
            for window in windows:
                own[window.start] = max(
                    window, own.pop(window.start, window), key=lambda w: w.length
                )
                self._known[lane] = max(self._known[lane], window.start + window.length)
                self._ended[lane] |= window.place is None
            while len(own) > _WINDOWS_KEPT:
                del own[next(iter(own))]

    def facts(self) -> Facts:
        return {lane: list(own.values()) for lane, own in enumerate(self._windows) if own}

    def totals(self) -> tuple[list[int], list[bool]]:
        return self._known, self._ended

    def merge_totals(self, known: list[int], ended: list[bool]) -> None:
        self._known = list(map(max, self._known, known))
        self._ended = list(map(max, self._ended, ended))

    def has_step(self, step: int, whole: bool) -> bool | list[int]:
        """Whether any lane has a row at `step`, or all are full. Else the lanes that could tell."""
        needs = [(step + 1) * w if whole else step * w + 1 for w in self.widths]
        has = [known >= need for known, need in zip(self._known, needs, strict=True)]
        lacks = [ended and not enough for ended, enough in zip(self._ended, has, strict=True)]
        if any(lacks if whole else has):
            return not whole
        return [n for n in range(len(has)) if not has[n] and not lacks[n]] or whole

    def rows_at(self, step: int) -> int:
        pairs = zip(self._known, self.widths, strict=True)
        return sum(min(max(known - step * width, 0), width) for known, width in pairs)

    def window_at(self, lane: int, step: int) -> Window | None:
        """The window that holds a lane's first row of `step`, if that is known."""
        row, own = step * self.widths[lane], self._windows[lane]
        for window in reversed(own.values()):
            if window.start <= row and (window.place is None or row < window.start + window.length):
                return window
        if not row:
            return Window(0, 0, Place())
        if len(own) == _WINDOWS_KEPT and row < min(own):
            raise RaydlError(f"Step {step} lies too far behind lane {lane} to be saved any more.")
        return None


class Books:
    """The ledgers of recent epochs. A rank has its own, and the coordinator those of all."""

    def __init__(self, batch_size: int, lanes: int) -> None:
        self._shape = (batch_size, lanes)
        self._ledgers: dict[int, Ledger] = {}

    def ledger(self, epoch: int) -> Ledger:
        if epoch not in self._ledgers:
            recent = list(self._ledgers.items())[1 - _EPOCHS_KEPT :]
            self._ledgers = dict([*recent, (epoch, Ledger(*self._shape))])
        return self._ledgers[epoch]

    def add(self, epoch: int, facts: Facts) -> None:
        self.ledger(epoch).add(facts)

    def facts(self) -> dict[int, Facts]:
        return {epoch: ledger.facts() for epoch, ledger in self._ledgers.items()}

    def totals(self, epoch: int) -> tuple[list[int], list[bool]]:
        return self.ledger(epoch).totals()

    def windows(self, at: Position, lanes: list[int]) -> dict[int, Window]:
        found = {lane: self.ledger(at.epoch).window_at(lane, at.step) for lane in lanes}
        return {lane: window for lane, window in found.items() if window}
