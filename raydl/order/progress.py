"""How far a stream's lanes are known to reach. That never changes, so reports simply merge."""

from raydl.errors import RaydlError
from raydl.order.position import Position
from raydl.order.stages.base import RowCursor, Windows

_EPOCHS_KEPT = 4  # No rank can finish an epoch of a stream much before the others.
_WINDOWS_KEPT = 4096  # Of each lane: how far one rank may run ahead of another's checkpoint.

Progress = dict[int, list[Windows]]  # By lane.


class LaneProgress:
    """Of one epoch."""

    def __init__(self, widths: list[int]) -> None:
        self._widths = widths
        self._windows: list[dict[int, Windows]] = [{} for _ in widths]
        self._known = [0] * len(widths)  # Rows that a lane is known to have.
        self._ended = [False] * len(widths)

    def add(self, progress: Progress) -> None:
        for lane, reported in progress.items():
            own = self._windows[lane]
            for new in reported:
                own[new.start] = max(new, own.pop(new.start, new), key=lambda each: each.length)
                self._known[lane] = max(self._known[lane], new.start + new.length)
                self._ended[lane] |= new.are_last
            while len(own) > _WINDOWS_KEPT:
                del own[next(iter(own))]

    def report(self) -> Progress:
        return {lane: list(own.values()) for lane, own in enumerate(self._windows) if own}

    def totals(self) -> tuple[list[int], list[bool]]:
        return self._known, self._ended

    def merge_totals(self, known: list[int], ended: list[bool]) -> None:
        self._known = list(map(max, self._known, known))
        self._ended = list(map(max, self._ended, ended))

    def has_step(self, step: int, whole: bool) -> bool | list[int]:
        """Whether any lane has a row at `step`, or all are full. Else the lanes that could tell."""
        needs = [(step + 1) * w if whole else step * w + 1 for w in self._widths]
        has = [known >= need for known, need in zip(self._known, needs, strict=True)]
        lacks = [ended and not enough for ended, enough in zip(self._ended, has, strict=True)]
        if any(lacks if whole else has):
            return not whole
        return [n for n in range(len(has)) if not has[n] and not lacks[n]] or whole

    def rows_at(self, step: int) -> int:
        pairs = zip(self._known, self._widths, strict=True)
        return sum(min(max(known - step * width, 0), width) for known, width in pairs)

    def window_at(self, lane: int, step: int) -> Windows | None:
        """The window that holds a lane's first row of `step`, if that is known."""
        row, own = step * self._widths[lane], self._windows[lane]
        for windows in reversed(own.values()):
            if window := windows.holding(row):
                return window
        if not row:
            return Windows(0, 0, 0, RowCursor())
        if len(own) == _WINDOWS_KEPT and row < min(own):
            raise RaydlError(f"Step {step} lies too far behind lane {lane} to be saved any more.")
        return None


class StreamProgress:
    """Of recent epochs. A rank has its own, and the coordinator that of all ranks."""

    def __init__(self, widths: list[int]) -> None:
        self._widths = widths
        self._epochs: dict[int, LaneProgress] = {}

    def __repr__(self) -> str:
        return "the other ranks' lanes"

    def of(self, epoch: int) -> LaneProgress:
        if epoch not in self._epochs:
            recent = list(self._epochs.items())[1 - _EPOCHS_KEPT :]
            self._epochs = dict([*recent, (epoch, LaneProgress(self._widths))])
        return self._epochs[epoch]

    def add(self, epoch: int, progress: Progress) -> None:
        self.of(epoch).add(progress)

    def as_messages(self) -> list[tuple[str, int, Progress]]:
        return [("add", epoch, lanes.report()) for epoch, lanes in self._epochs.items()]

    def totals(self, epoch: int) -> tuple[list[int], list[bool]]:
        return self.of(epoch).totals()

    def windows(self, at: Position, lanes: list[int]) -> dict[int, Windows]:
        found = {lane: self.of(at.epoch).window_at(lane, at.step) for lane in lanes}
        return {lane: window for lane, window in found.items() if window}
