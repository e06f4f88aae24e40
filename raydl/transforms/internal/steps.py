"""A list of transforms: a loader's, or one inside another transform."""

import math
from collections.abc import Iterator

from raydl.core import sound_marks
from raydl.core.columns import Row
from raydl.core.schema import Schema
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels.bound_field import prefixed
from raydl.transforms.base import BuiltInTransform, Step, Transform, step_of
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.map import UserTransform


class Steps:
    """Checks and runs a list of transforms. `label` is what messages call the list."""

    def __init__(self, transform: object, label: str = "transform") -> None:
        built = [_built_in(each, label) for each in _as_list(transform)]
        self.transforms: list[BuiltInTransform] = [
            part for each in built for part in step_of(each).stands_for or [each]
        ]
        self.steps = list(map(step_of, self.transforms))
        self._label = label

    def __repr__(self) -> str:
        return repr(self.transforms)

    @property
    def everything(self) -> list[BuiltInTransform]:
        """All transforms, including those inside containers."""
        pairs = zip(self.transforms, self.steps, strict=True)
        return [each for outer, step in pairs for each in (outer, *step.inner)]

    @property
    def group(self) -> int:
        """This many neighbours in the global batch must be transformed together."""
        return math.lcm(*(step_of(each).group for each in self.everything))

    def check_step(self, index: int, fields: Schema) -> Schema | None:
        try:
            return self.steps[index].check(fields)
        except ArgumentError as error:
            raise prefixed(self._name(index), error) from None

    def check_all(self, fields: Schema) -> Schema | None:
        """Returns the schema after all steps, or `None` if only running them can tell."""
        for index in range(len(self.steps)):
            if (after := self.check_step(index, fields)) is None:
                return None
            fields = after
        return fields

    def apply(self, rows: list[Row], outer: TransformContext, start: int = 0) -> list[Row]:
        for step, context in self.contexts(outer, start):
            before = rows
            rows = step.apply(before, context)
            if sound_marks.may_exist():
                rows = list(map(sound_marks.carried_over, before, rows))
        return rows

    def contexts(
        self, outer: TransformContext, start: int = 0
    ) -> Iterator[tuple[Step, TransformContext]]:
        within = f"{outer.name}: " if outer.name else ""
        for index, step in enumerate(self.steps[start:], start):
            name = within + self._name(index)
            yield step, outer._replace(number=self.number_of(index), name=name)

    def number_of(self, index: int) -> int:
        """Counts the earlier steps that are random in the same way as this one."""
        kind = self.steps[index].random
        return sum(earlier.random == kind for earlier in self.steps[:index])

    def _name(self, index: int) -> str:
        return f"{self._label}[{index}], {self.steps[index].name}"


def _as_list(transform: object) -> list[object]:
    if transform is None:
        return []
    if isinstance(transform, list | tuple):
        return list(transform)
    return [transform]


def _built_in(transform: object, label: str) -> BuiltInTransform:
    if isinstance(transform, type) and issubclass(transform, Transform):
        raise ArgumentTypeError(f"{label} holds a class. Write {transform.__name__}(...).")
    if not isinstance(transform, Transform):
        raise ArgumentTypeError(
            f"{label} holds {transform!r}, which is no raydl transform. Wrap a function as "
            'Map(fn), or one from torchvision as Map(fn, field="image").'
        )
    is_inherited = type(transform).__call__ is BuiltInTransform.__call__
    if isinstance(transform, BuiltInTransform) and is_inherited:
        return transform
    return UserTransform(transform)
