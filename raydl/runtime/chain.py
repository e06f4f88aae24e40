"""A loader's transforms, checked against the schema and run over the samples of a batch."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from raydl.core import schema, tree
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.followers import Follower
from raydl.imaging.picture import Pixels, Render
from raydl.imaging.renderer import cpu_backend
from raydl.imaging.settling import settle, settle_columns
from raydl.imaging.stacks import Stacks
from raydl.transforms.base import BuiltInTransform, Step, Transform, Turn, step_of
from raydl.transforms.custom import Dali, Map, UserTransform
from raydl.transforms.decode import Decode
from raydl.transforms.structure import Rename, Select

_FIXED = (Decode, Rename, Select)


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

    def decoding(self) -> "Chain":
        """The first steps, up to a `Decode`, as far as they do the same in every epoch."""
        fixed = list(itertools.takewhile(lambda each: isinstance(each, _FIXED), self.transforms))
        count = max((n + 1 for n, each in enumerate(fixed) if isinstance(each, Decode)), default=0)
        return Chain(fixed[:count])

    def run(
        self,
        samples: Columns,
        keys: np.ndarray,
        render: Render,
        stacks: Stacks | None = None,
        start: int = 0,
    ) -> Columns:
        """Rows are made only from the first step on that needs them."""
        for step in self._steps[start:]:
            changed = step.run_on_columns(samples) if samples.is_flat else None
            if changed is None:
                break
            samples, start = changed, start + 1
        else:
            if not self.decodes:  # Otherwise `start` was past a Decode, whose pictures wait.
                return samples
        if not any(step.makes_pictures for step in self._steps):
            return Columns.of_rows(self.record(samples.rows(), keys.tolist(), render, start))
        # Where that fails, going row by row finds the bad sample.
        recorded = attempt(self._record_on_columns, samples, keys.tolist(), render, start)
        if isinstance(recorded, Columns):
            return settle_columns(recorded, render, stacks)
        rows = self.record(samples.rows(), keys.tolist(), render, start)
        return Columns.of_rows(settle(rows, render, stacks=stacks))

    def record(self, rows: list[Row], keys: list[int], render: Render, start: int = 0) -> list[Row]:
        """Run the steps, but leave the last pictures unrendered."""
        for step, turn in self._turns(keys, render, start):
            rows = step.run(rows, turn)
        return rows

    def _record_on_columns(
        self, samples: Columns, keys: list[int], render: Render, start: int
    ) -> Columns | None:
        columns = _one_value_a_field(samples)
        for step, turn in self._turns(keys, render, start):
            columns = columns and step.record_on_columns(columns, turn)
        return columns

    def _turns(self, keys: list[int], render: Render, start: int) -> Iterator[tuple[Step, Turn]]:
        for place, step in enumerate(self._steps[start:], start):
            number = sum(earlier.random == step.random for earlier in self._steps[:place])
            yield step, Turn(keys, number, self._name(place), render)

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


def _one_value_a_field(samples: Columns) -> Columns | None:
    """As columns, unless some field of a sample holds more fields, or is bound to an image."""
    fields = samples.fields
    if isinstance(fields, PerSample):
        rows = fields.values
        if set(map(type, rows)) != {dict} or len(set(map(tuple, rows))) > 1:
            return None
        fields = {name: PerSample([row[name] for row in rows]) for name in rows[0]}
    lists = (leaf.values for _, leaf in tree.leaves(fields) if isinstance(leaf, PerSample))
    kinds = {kind for values in lists for kind in map(type, values)}
    is_nested = any(issubclass(kind, dict | tuple | list | Follower) for kind in kinds)
    return None if is_nested else Columns(fields, len(samples))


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
