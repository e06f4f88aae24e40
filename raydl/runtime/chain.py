"""A loader's transforms, checked against the schema and run over the samples of a batch."""

from collections.abc import Callable

import numpy as np

from raydl.core import schema, tree
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.picture import Pixels, Render
from raydl.imaging.renderer import cpu_backend
from raydl.imaging.settling import settle
from raydl.transforms.base import BuiltInTransform, Transform, Turn, step_of
from raydl.transforms.custom import Dali, Map, UserTransform
from raydl.transforms.decode import Decode


class Chain:
    def __init__(self, transform: object) -> None:
        given = transform if isinstance(transform, list | tuple) else [transform]
        self.transforms = [] if transform is None else list(map(_built_in, given))
        self._steps = list(map(step_of, self.transforms))

    @property
    def decodes(self) -> bool:
        return any(isinstance(step, Decode) for step in self.transforms)

    @property
    def shrinks(self) -> bool:
        return any(isinstance(step, Decode) and step.max_side for step in self.transforms)

    def decoded_for_good(self) -> list[Fields]:
        """The fields that are decoded; none if a Python function may then take their pixels."""
        decoded: list[Fields] = []
        for step in self.transforms:
            if isinstance(step, Decode):
                decoded.append(step.field)
            elif isinstance(step, Map) and any(
                not step.field or f.may_overlap(step.field) for f in decoded
            ):
                return []
        return decoded

    def check(self, fields: Schema, example: Callable[[], Sample | None]) -> Schema | None:
        """The schema of the transformed samples, or `None` if it cannot be told."""
        for place, step in enumerate(self._steps):
            try:
                after = step.check(fields)
            except ArgumentError as error:
                raise ArgumentError(f"{self._name(place)}: {error}") from None
            if after is None and (after := self._try_out(place + 1, example)) is None:
                return None
            fields = after
        return fields

    def run(self, samples: Columns, keys: np.ndarray, render: Render) -> Columns:
        """Rows are made only from the first step on that needs them."""
        for place, step in enumerate(self._steps):
            changed = step.run_on_columns(samples) if samples.is_flat else None
            if changed is None:
                rows = self.record(samples.rows(), keys.tolist(), render, place)
                has_pictures = any(each.makes_pictures for each in self._steps)
                return Columns.of_rows(settle(rows, render) if has_pictures else rows)
            samples = changed
        return samples

    def record(self, rows: list[Row], keys: list[int], render: Render, start: int = 0) -> list[Row]:
        """Run the steps, but leave the last pictures unrendered."""
        for place, step in enumerate(self._steps[start:], start):
            number = sum(earlier.random == step.random for earlier in self._steps[:place])
            rows = step.run(rows, Turn(keys, number, self._name(place), render))
        return rows

    def _name(self, place: int) -> str:
        return f"transform[{place}], {self._steps[place].name}"

    def _try_out(self, count: int, example: Callable[[], Sample | None]) -> Schema | None:
        """What a user's function makes of one sample. DALI is not loaded for it."""
        transforms = self.transforms[:count]
        sample = None if any(isinstance(each, Dali) for each in transforms) else example()
        if sample is None:
            return None
        keys, render = np.zeros(1, np.uint64), cpu_backend(use_dali=False).render
        (result,) = Chain(transforms).run(Columns.of_rows([sample]), keys, render).rows()
        if isinstance(result, Failure):  # It may need something that only the readers have.
            return None
        return tree.map_leaves(
            result, lambda _, leaf: leaf.kind if isinstance(leaf, Pixels) else schema.kind_of(leaf)
        )


def _built_in(transform: object) -> BuiltInTransform:
    if isinstance(transform, type) and issubclass(transform, Transform):
        raise ArgumentTypeError(f"transform holds a class. Write {transform.__name__}(...).")
    if not isinstance(transform, Transform):
        raise ArgumentTypeError(
            f"transform holds {transform!r}, which is no raydl transform. Wrap a function as "
            'Map(fn), or one from torchvision as Map(fn, field="image").'
        )
    is_inherited = type(transform).__call__ is BuiltInTransform.__call__
    if isinstance(transform, BuiltInTransform) and is_inherited:
        return transform
    return UserTransform(transform)
