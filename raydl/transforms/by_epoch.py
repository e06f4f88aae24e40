import bisect
from collections.abc import Mapping

from raydl.core import arguments
from raydl.core.columns import Row
from raydl.errors import ArgumentError
from raydl.transforms.base import Step
from raydl.transforms.internal.container import Chooser, Transforms
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.steps import Steps


class ByEpoch(Chooser):
    """Run other steps from certain epochs on. `schedule` maps each first epoch to its steps.

    It begins with epoch 0. Outside a loader, the steps of that epoch run.

    Example:
        T.ByEpoch({0: T.RandomResizedCrop(160), 90: [T.Resize(256), T.CenterCrop(224)]})
    """

    def __init__(self, schedule: Mapping[int, Transforms | None]) -> None:
        if not isinstance(schedule, Mapping) or 0 not in schedule:
            raise ArgumentError(
                f"ByEpoch takes a dict from epoch to steps, starting at 0, not {schedule!r}. "
                "For no steps at first, add 0: []."
            )
        epochs = sorted(arguments.integer("An epoch of ByEpoch", epoch) for epoch in schedule)
        self.schedule = {epoch: Steps(schedule[epoch], f"schedule[{epoch}]") for epoch in epochs}
        self._branches = list(self.schedule.values())

    def _step(self) -> Step:
        return super()._step()._replace(needs_places=True)

    def _choose(self, samples: list[Row], context: TransformContext) -> list[int]:
        if not context.places:
            return [0] * len(samples)
        starts = list(self.schedule)
        return [bisect.bisect(starts, place.epoch) - 1 for place in context.places]
