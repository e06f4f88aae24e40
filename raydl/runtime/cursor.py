"""Where a consumer stands in the run, and where its next pass begins."""

from raydl.samplers.plan import Position


class Cursor:
    def __init__(self, endless: bool) -> None:
        self.position = Position(0, 0)  # Of the next undelivered batch.
        self.passes = 0
        self._endless = endless
        self._chosen: Position | None = None

    def begin_pass(self) -> Position:
        if self._chosen is not None:
            self.position, self._chosen = self._chosen, None
        elif self.position.step and not self._endless:
            self.position = Position(self.position.epoch + 1, 0)
        self.passes += 1
        return self.position

    def next_pass_epoch(self) -> int:
        return (self._chosen or self.position).epoch

    def set_epoch(self, epoch: int) -> None:
        current = self._chosen or (self.position if self._endless else None)
        keep = current is not None and current.epoch == epoch
        self.position = self._chosen = current if current and keep else Position(epoch, 0)

    def restore(self, position: Position) -> None:
        self.position = self._chosen = position
        self.passes += 1  # Ends any pass under way.
