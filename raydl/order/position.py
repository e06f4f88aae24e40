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
        is_within_step: Whether some micro-batches of that one have been delivered.
        passes: It changes whenever a pass under way must end.
        was_ever_set: Whether an epoch has been chosen, a state loaded or a step skipped.
        has_skipped: Whether a pass under way must `go_on` at another position.
    """

    def __init__(self) -> None:
        self.position = Position(0, 0)
        self.is_within_step = False
        self.passes = 0
        self.was_ever_set = False
        self.has_skipped = False
        self._chosen: Position | None = None  # For the next pass.

    @property
    def is_untouched(self) -> bool:
        return self.passes == 0 and self._chosen is None

    @property
    def is_within_epoch(self) -> bool:
        return self.position.step > 0 or self.is_within_step

    @property
    def epoch(self) -> int:
        """The chosen epoch, or else the current one."""
        return self.upcoming.epoch

    def begin_pass(self, is_endless: IsEndless) -> Position:
        if self._chosen is not None:
            self.position = self._chosen
            self._chosen = None
        elif self.is_within_epoch and not is_endless(self.position.epoch):
            self.position = Position(self.position.epoch + 1, 0)
        self.is_within_step = False
        self.has_skipped = False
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

    @property
    def upcoming(self) -> Position:
        """The chosen position, or else the current one."""
        return self._chosen or self.position

    def skip_to(self, position: Position) -> None:
        """Chooses where a pass under way goes on, or else where the next one begins."""
        self.was_ever_set = True
        self._choose(position)
        self.has_skipped = True

    def go_on(self, epoch: int) -> Position:
        """Returns where the pass over this epoch has skipped to, which may be a later one."""
        self.has_skipped = False
        if self.position.epoch == epoch:
            self._chosen = None
        return self.position

    def _choose(self, position: Position) -> None:
        self.position = position
        self.is_within_step = False
        self.has_skipped = False
        self._chosen = position
