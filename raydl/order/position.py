"""Keeps track of where a consumer stands in the run, and of where its next pass begins."""

from collections.abc import Callable
from typing import NamedTuple

IsEndless = Callable[[int], bool]  # Of an epoch. It can be slow, so it is asked only if it matters.


class Position(NamedTuple):
    epoch: int
    step: int


class PassTracker:
    """Decides where each pass begins. A pass is one `for batch in ...` loop.

    It begins where `set_epoch` or a loaded state has chosen. Otherwise it begins the next epoch,
    even if the last pass was cut short, as with a DataLoader. Only an endless epoch goes on.

    Attributes:
        position: That of the next batch to deliver.
        passes: It changes whenever a pass under way must end.
        was_ever_set: Whether an epoch has been chosen, or a state loaded.
    """

    def __init__(self) -> None:
        self.position = Position(0, 0)
        self.passes = 0
        self.was_ever_set = False
        self._chosen: Position | None = None  # For the next pass.

    @property
    def is_untouched(self) -> bool:
        return self.passes == 0 and self._chosen is None

    @property
    def epoch(self) -> int:
        """The chosen epoch, or else the current one."""
        return (self._chosen or self.position).epoch

    def begin_pass(self, is_endless: IsEndless) -> Position:
        if self._chosen is not None:
            self.position = self._chosen
            self._chosen = None
        elif self.position.step > 0 and not is_endless(self.position.epoch):
            self.position = Position(self.position.epoch + 1, 0)
        self.passes += 1
        return self.position

    def set_epoch(self, epoch: int, is_endless: IsEndless) -> None:
        """Chooses the start of an epoch, unless that would undo a resume or an endless epoch."""
        self.was_ever_set = True
        if epoch == self.epoch:
            if self._chosen is not None:
                return
            if self.position.step > 0 and is_endless(epoch):
                return
        self._choose(Position(epoch, 0))

    def restore(self, position: Position) -> None:
        self.was_ever_set = True
        self._choose(position)
        self.passes += 1

    def _choose(self, position: Position) -> None:
        self.position = position
        self._chosen = position
