"""A loader's transforms, checked against the schema and run over the samples of a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from raydl import tree
from raydl.columns import Samples, as_rows
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.failure import Failure
from raydl.transforms.base import Transform, Turn
from raydl.transforms.pixels.picture import Picture, Pixels
from raydl.tree import Tree

Render = Callable[[list[Picture]], list[Pixels | Failure]]


class Chain:
    def __init__(self, transform: Any) -> None:
        given = transform if isinstance(transform, list | tuple) else [transform]
        self.steps: list[Transform] = [] if transform is None else list(given)
        for step in self.steps:
            if isinstance(step, type) and issubclass(step, Transform):
                raise ArgumentTypeError(f"transform holds a class. Write {step.__name__}(...).")
            if not isinstance(step, Transform):
                raise ArgumentTypeError(f"transform holds {step!r}, which is no raydl transform.")
        self._numbers = [sum(s._random for s in self.steps[:n]) for n in range(len(self.steps))]

    def check(self, fields: Tree) -> Tree:
        """The schema of the transformed samples."""
        for number, step in enumerate(self.steps):
            try:
                fields = step._check(fields)
            except ArgumentError as error:
                raise self._misfit(number, error) from None
        return fields

    def run(self, samples: Samples, keys: np.ndarray, render: Render) -> Samples:
        if not self.steps:
            return samples
        return _render_all(list(map(self._record, as_rows(samples), keys.tolist())), render)

    def _record(self, sample: Tree | Failure, key: int) -> Tree | Failure:
        if isinstance(sample, Failure):
            return sample
        for number, step in enumerate(self.steps):
            try:
                sample = step._apply(sample, Turn(key, self._numbers[number]))
            except ArgumentError as error:
                return Failure(self._misfit(number, error))
            except Exception as error:
                return Failure(error)
        return sample

    def _misfit(self, number: int, error: ArgumentError) -> ArgumentError:
        return ArgumentError(f"transform[{number}], {type(self.steps[number]).__name__}: {error}")


def _render_all(samples: list[Any], render: Render) -> list[Tree | Failure]:
    """Render the pictures of all samples together, and put each result in its picture's place."""
    pictures = [[leaf for _, leaf in tree.leaves(s) if isinstance(leaf, Picture)] for s in samples]
    if not any(pictures):
        return samples
    flat = [picture for own in pictures for picture in own]
    results = dict(zip(map(id, flat), render(flat), strict=True))

    def finished(sample: Any, own: list[Picture]) -> Tree | Failure:
        for picture in own:
            if isinstance(results[id(picture)], Failure):
                return results[id(picture)]
        return tree.map_leaves(sample, lambda _, leaf: results.get(id(leaf), leaf))

    return [finished(sample, own) for sample, own in zip(samples, pictures, strict=True)]
