"""The bases of the transforms that hold other transforms."""

import bisect
import itertools
from collections.abc import Sequence

from raydl.core.columns import Row
from raydl.core.randomness import Draws, derive, key
from raydl.core.schema import Schema
from raydl.transforms.base import BuiltInTransform, Step, Transform, step_of
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.steps import Steps

Transforms = Transform | Sequence[Transform]


class Container(BuiltInTransform):
    """Holds lists of steps, its branches. Each branch has random numbers of its own."""

    _random = "draws"
    _branches: list[Steps]

    def _step(self) -> Step:
        inner = tuple(each for branch in self._branches for each in branch.everything)
        return super()._step()._replace(inner=inner)

    def _run_branch(self, number: int, samples: list[Row], context: TransformContext) -> list[Row]:
        if not samples:
            return []
        keys = derive(context.keys, key("branch", context.number, number) >> 1).tolist()
        return self._branches[number].apply(samples, context._replace(keys=keys))


class Chooser(Container):
    """Sends each sample down one branch. Samples that a branch may mix all take the same."""

    _shares: Sequence[float]

    def _check(self, fields: Schema) -> Schema | None:
        results = [branch.check_all(fields) for branch in self._branches]
        return results[0] if all(each == results[0] for each in results) else None

    def _choose(self, samples: list[Row], context: TransformContext) -> list[int]:
        """Returns the number of each sample's branch."""
        keys = list(context.keys)
        group_size = max(branch.group for branch in self._branches)
        if group_size > 1:
            for rows in context.groups(group_size, samples):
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
