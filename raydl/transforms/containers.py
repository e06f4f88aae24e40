"""Transforms that hold others."""

import bisect
import itertools
from collections.abc import Mapping, Sequence

from raydl.core import arguments
from raydl.core.columns import Row
from raydl.core.randomness import Draws, derive, key
from raydl.core.schema import Schema
from raydl.errors import ArgumentError
from raydl.transforms.base import BuiltInTransform, Step, Transform, step_of
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.steps import Steps

Transforms = Transform | Sequence[Transform]


class Container(BuiltInTransform):
    """It has lists of steps, each of which draws apart from all others."""

    _random = "draws"
    _branches: list[Steps]

    def _step(self) -> Step:
        inner = tuple(each for branch in self._branches for each in branch.everything)
        return super()._step()._replace(inner=inner)

    def _run_branch(self, number: int, samples: list[Row], context: TransformContext) -> list[Row]:
        keys = derive(context.keys, key("branch", context.number, number) >> 1).tolist()
        return self._branches[number].apply(samples, context._replace(keys=keys)) if samples else []


class Compose(Container):
    """Several steps as one. In a loader's own list, it is the same as writing them out.

    The frames of one sequence get the same draws. With `per_frame`, these steps draw anew for each.

    Example:
        T.Compose([T.RandomErasing(), T.GaussianBlur(3)], per_frame=True)
    """

    def __init__(self, transforms: Transforms, *, per_frame: bool = False) -> None:
        self.transforms = Steps(transforms, "transforms")
        self.per_frame = arguments.flag("per_frame", per_frame)
        self._branches = [self.transforms]

    def _step(self) -> Step:
        if self.per_frame:
            return super()._step()._replace(needs_places=True)
        return super()._step()._replace(stands_for=tuple(self.transforms.transforms))

    def _check(self, fields: Schema) -> Schema | None:
        return self.transforms.check_all(fields)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if self.per_frame and context.places:
            steps = [place.step for place in context.places]
            context = context._replace(keys=derive(context.keys, steps).tolist())
        return self._run_branch(0, samples, context)


class _Chooser(Container):
    """Each sample takes one branch. Samples that a branch may mix all take the same."""

    _shares: Sequence[float]

    def _check(self, fields: Schema) -> Schema | None:
        results = [branch.check_all(fields) for branch in self._branches]
        return results[0] if all(each == results[0] for each in results) else None

    def _choose(self, samples: list[Row], context: TransformContext) -> list[int]:
        """Returns the number of each sample's branch."""
        keys, size = list(context.keys), max(branch.group for branch in self._branches)
        for rows in context.groups(size, samples) if size > 1 else ():
            for row in rows:
                keys[row] = context.keys[rows[0]]
        *limits, total = itertools.accumulate(self._shares)
        return [bisect.bisect(limits, Draws(own, context.number).uniform(0, total)) for own in keys]

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        chosen = self._choose(samples, context)
        samples = list(samples)
        for number in range(len(self._branches)):
            rows = [row for row, choice in enumerate(chosen) if choice == number]
            results = self._run_branch(number, [samples[row] for row in rows], context.of(rows))
            for row, result in zip(rows, results, strict=True):
                samples[row] = result
        for inner in self._step().inner:
            if pass_over := step_of(inner).pass_over:
                samples = [context.attempt(pass_over, sample) for sample in samples]
        return samples


class RandomApply(_Chooser):
    """With probability `p`, run all of these steps on a sample.

    Example:
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
    """

    def __init__(self, transforms: Transforms, p: float = 0.5) -> None:
        self.transforms = Steps(transforms, "transforms")
        self.p = arguments.number("p", p, 0, 1)
        self._branches, self._shares = [self.transforms, Steps(None)], (self.p, 1 - self.p)


class RandomChoice(_Chooser):
    """Run one of these steps on each sample. `p` gives their weights, which are equal by default.

    Example:
        T.RandomChoice([T.MixUp(0.8, num_classes=1000), T.CutMix(1.0, num_classes=1000)])
    """

    def __init__(self, transforms: Sequence[Transforms], p: Sequence[float] | None = None) -> None:
        if not isinstance(transforms, list | tuple) or not transforms:
            raise ArgumentError(f"RandomChoice takes a list of transforms, not {transforms!r}.")
        self.transforms = [Steps(each, f"transforms[{n}]") for n, each in enumerate(transforms)]
        given = [1.0] * len(transforms) if p is None else arguments.vector("p", p).tolist()
        self.p = [arguments.number("p", share, 0) for share in given]
        if len(self.p) != len(transforms) or not sum(self.p):
            raise ArgumentError(f"p needs a weight for each transform, and one above 0, not {p}.")
        self._branches, self._shares = self.transforms, self.p


class ByEpoch(_Chooser):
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
