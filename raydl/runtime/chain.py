"""A loader's transforms, checked against the schema and run over the samples of a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raydl.core import schema, tree
from raydl.core.columns import Columns, Samples, as_rows
from raydl.core.failure import Failure
from raydl.core.tree import Fields, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.picture import Pixels, Render
from raydl.imaging.settling import settle
from raydl.transforms.base import Transform, Turn
from raydl.transforms.custom import Dali, Map
from raydl.transforms.decode import Decode


class Chain:
    def __init__(self, transform: Any) -> None:
        given = transform if isinstance(transform, list | tuple) else [transform]
        self.steps: list[Transform] = [] if transform is None else list(given)
        for step in self.steps:
            if isinstance(step, type) and issubclass(step, Transform):
                raise ArgumentTypeError(f"transform holds a class. Write {step.__name__}(...).")
            if not isinstance(step, Transform):
                raise ArgumentTypeError(
                    f"transform holds {step!r}, which is no raydl transform. Wrap a function as "
                    'Map(fn), or one from torchvision as Map(fn, field="image").'
                )

    @property
    def decodes(self) -> bool:
        return any(isinstance(step, Decode) for step in self.steps)

    @property
    def shrinks(self) -> bool:
        return any(isinstance(step, Decode) and step.max_side for step in self.steps)

    def decoded_for_good(self) -> list[Fields]:
        """The fields that are decoded; none if a Python function may then take their pixels."""
        decoded: list[Fields] = []
        for step in self.steps:
            if isinstance(step, Decode):
                decoded.append(step.field)
            elif isinstance(step, Map) and any(
                not step.field or f.may_overlap(step.field) for f in decoded
            ):
                return []
        return decoded

    def check(self, fields: Tree, example: Callable[[], Tree | None]) -> Tree | None:
        """The schema of the transformed samples, or `None` if it cannot be told."""
        for place, step in enumerate(self.steps):
            try:
                fields = step._check(fields)
            except ArgumentError as error:
                raise ArgumentError(f"{self._name(place)}: {error}") from None
            if fields is None and (fields := self._try_out(place + 1, example)) is None:
                return None
        return fields

    def run(self, samples: Samples, keys: np.ndarray, render: Render) -> Samples:
        done = 0
        while done < len(self.steps) and isinstance(samples, Columns) and samples.is_flat:
            changed = self.steps[done]._apply_to_columns(samples)
            if changed is None:
                break
            samples, done = changed, done + 1
        if done == len(self.steps):
            return samples
        recorded = self.record(as_rows(samples), keys.tolist(), render, done)
        return settle(recorded, render) if any(s._makes_pictures for s in self.steps) else recorded

    def record(
        self, samples: list[Any], keys: list[int], render: Render, start: int = 0
    ) -> list[Any]:
        """Run the steps, but leave the last pictures unrendered."""
        for place, step in enumerate(self.steps[start:], start):
            number = sum(earlier._random == step._random for earlier in self.steps[:place])
            samples = step._run(samples, Turn(keys, number, self._name(place), render))
        return samples

    def _name(self, place: int) -> str:
        return f"transform[{place}], {type(self.steps[place]).__name__}"

    def _try_out(self, count: int, example: Callable[[], Tree | None]) -> Tree | None:
        """What a user's function makes of one sample. DALI is not loaded for it."""
        sample = None if any(isinstance(step, Dali) for step in self.steps[:count]) else example()
        if sample is None:
            return None
        from raydl.imaging.backends.reference import ReferenceBackend

        keys, render = np.zeros(1, np.uint64), ReferenceBackend(use_dali=False).render
        (result,) = as_rows(Chain(self.steps[:count]).run([sample], keys, render))
        if isinstance(result, Failure):  # It may need something that only the readers have.
            return None
        return tree.map_leaves(
            result, lambda _, leaf: leaf.kind if isinstance(leaf, Pixels) else schema.kind_of(leaf)
        )
