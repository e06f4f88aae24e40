"""The bases of the transforms that hold other transforms."""

import bisect
import itertools
from collections.abc import Sequence
from functools import partial

from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.randomness import Draws, derive, key
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path
from raydl.errors import ArgumentError
from raydl.imaging.labels.unbound import leaves_within
from raydl.transforms.base import BuiltInTransform, Step, Transform, step_of
from raydl.transforms.internal import choosing_by_view
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.sharing import Shared, Sharing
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

    def _share(self, shared: Shared) -> None:
        """Takes the argument `shared`. The branches must be known."""
        self._sharing = Sharing(shared)
        if self._sharing.is_total:
            return
        for inner in self._step().inner:
            step = step_of(inner)
            is_container = isinstance(inner, Container)
            if is_container and not step.moves:  # Its own steps are among these.
                continue
            if is_container or step.group > 1 or not (step.fields or step.moves):
                raise ArgumentError(
                    f"{step.name} works on a whole sample, so it cannot be chosen for some of its "
                    f"images, as shared={shared!r} asks."
                )

    def _step(self) -> Step:
        step = super()._step()
        if self._sharing.is_total:
            return step
        names = [name for each in self._named(step) for name in each.names]
        fields = Fields(list(dict.fromkeys(names))) if names else None
        return step._replace(is_shared=False, fields=fields)

    @staticmethod
    def _named(step: Step) -> list[Fields]:
        """Returns the fields that the inner steps work on."""
        inner = map(step_of, step.inner)
        return [fields for each in inner if (fields := each.fields or each.moves)]

    def _check(self, fields: Schema) -> Schema | None:
        self._sharing.check(self._named(self._step()), fields)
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
        return [self._drawn(Draws(own, context.number)) for own in keys]

    def _drawn(self, draws: Draws) -> int:
        *limits, total = itertools.accumulate(self._shares)
        return bisect.bisect(limits, draws.uniform(0, total))

    def _run_by_view(self, samples: list[Row], context: TransformContext) -> list[Row]:
        step = self._step()
        inner = list(map(step_of, step.inner))
        named = self._named(step)

        def branch_of(key: int, path: Path) -> int:
            return self._drawn(Draws(key, context.number, self._sharing.view(path)))

        def branches_of(sample: Row, key: int) -> set[int]:
            if isinstance(sample, Failure):
                return set()
            paths = (path for fields in named for path in leaves_within(sample, fields))
            return {branch_of(key, path) for path in paths}

        samples = [context.attempt(choosing_by_view.prepared, each, inner) for each in samples]
        chosen = list(map(branches_of, samples, context.keys))
        results: list[dict[int, Row]] = [{} for _ in samples]
        for number in range(len(self._branches)):
            rows = [row for row, own in enumerate(chosen) if number in own]
            done = self._run_branch(number, [samples[row] for row in rows], context.of(rows))
            for row, result in zip(rows, done, strict=True):
                results[row][number] = result
        return [
            context.attempt(choosing_by_view.merged, sample, own, partial(branch_of, key))
            for sample, own, key in zip(samples, results, context.keys, strict=True)
        ]

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        if not self._sharing.is_total:
            return self._run_by_view(samples, context)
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
