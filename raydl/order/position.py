"""Where a consumer stands in the run, and where its next pass begins."""

from collections.abc import Callable
from typing import NamedTuple

IsEndless = Callable[[int], bool]  # Of an epoch. Asked only where it matters, as it can be slow.


class Position(NamedTuple):
    epoch: int
    step: int


class PassTracker:
    def __init__(self) -> None:
        self.position = Position(0, 0)  # Of the next undelivered batch.
        self.passes = 0
        self.was_ever_set = False  # Whether an epoch has been chosen, or a state loaded.
        self._chosen: Position | None = None

    @property
    def is_untouched(self) -> bool:
        return not self.passes and self._chosen is None

    @property
    def epoch(self) -> int:
        """The chosen epoch, or else the current one."""
        return (self._chosen or self.position).epoch

    def begin_pass(self, is_endless: IsEndless) -> Position:
        if self._chosen is not None:
            self.position, self._chosen = self._chosen, None
        elif self.position.step and not is_endless(self.position.epoch):
            self.position = Position(self.position.epoch + 1, 0)
        self.passes += 1
        return self.position

    def set_epoch(self, epoch: int, is_endless: IsEndless) -> None:
        self.was_ever_set = True
        if epoch != self.epoch or (
            self._chosen is None and not (self.position.step and is_endless(epoch))
        ):
            self.position = self._chosen = Position(epoch, 0)

    def restore(self, position: Position) -> None:
        self.was_ever_set = True
        self.position = self._chosen = position
        self.passes += 1  # Ends any pass under way.
