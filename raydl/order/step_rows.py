from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raydl.core.randomness import derive, key
from raydl.order.position import Position


@dataclass
class StepRows:
    """Some rows of consecutive steps. It is a few arrays, however many steps there are."""

    # One value for each step:
    epochs: list[int]
    steps: list[int]
    global_sizes: list[int]
    counts: list[int]  # Of its rows here, which may be none.
    # One value for each row:
    indices: np.ndarray  # In the source. For a stream, the row's file and number.
    positions: np.ndarray  # In the global batch.
    valid: np.ndarray
    began: np.ndarray | None = None  # The step where the row's sequence began.
    # If transforms mix neighbours: the indices of the row's group, and -1 past the batch's end.
    groups: np.ndarray | None = None
    drawn: np.ndarray | None = None  # See `Rows.drawn`.

    @classmethod
    def join(cls, parts: Sequence[StepRows]) -> StepRows:
        """The steps of all parts, one part after another."""
        began = [part.began for part in parts if part.began is not None]
        groups = [part.groups for part in parts if part.groups is not None]
        drawn = [part.drawn for part in parts if part.drawn is not None]
        return cls(
            [epoch for part in parts for epoch in part.epochs],
            [step for part in parts for step in part.steps],
            [size for part in parts for size in part.global_sizes],
            [count for part in parts for count in part.counts],
            np.concatenate([part.indices for part in parts]),
            np.concatenate([part.positions for part in parts]),
            np.concatenate([part.valid for part in parts]),
            np.concatenate(began) if began else None,
            np.concatenate(groups) if groups else None,
            np.concatenate(drawn) if drawn else None,
        )

    @classmethod
    def merge(cls, parts: Sequence[StepRows]) -> StepRows:
        """The rows that several readers have of one step."""
        if len(parts) == 1:
            return parts[0]
        rows, first = cls.join(parts), parts[0]
        rows.epochs, rows.steps, rows.global_sizes = first.epochs, first.steps, first.global_sizes
        rows.counts = [len(rows.indices)]
        return rows

    @cached_property
    def bounds(self) -> list[int]:
        return list(itertools.accumulate(self.counts, initial=0))

    def at(self, number: int) -> Position:
        return Position(self.epochs[number], self.steps[number])

    def span(self, number: int) -> slice:
        return slice(self.bounds[number], self.bounds[number + 1])

    def cut(self, start: int, stop: int) -> StepRows:
        """A range of the steps."""
        steps, rows = slice(start, stop), slice(self.bounds[start], self.bounds[stop])
        return self._with(steps, self.counts[steps], lambda array: array[rows])

    def share(self, low: int, high: int, total: int) -> StepRows:
        """Of each step, the rows between two fractions."""
        spans = [
            slice(start + low * count // total, start + high * count // total)
            for start, count in zip(self.bounds, self.counts, strict=False)
        ]
        counts = [span.stop - span.start for span in spans]
        return self._with(slice(None), counts, lambda a: np.concatenate([a[s] for s in spans]))

    def keeping(self, kept: np.ndarray) -> StepRows:
        counts = [int(kept[self.span(number)].sum()) for number in range(len(self.steps))]
        return self._with(slice(None), counts, lambda array: array[kept])

    def with_partners(self) -> tuple[StepRows, np.ndarray | None]:
        """These rows and the rest of their groups, and which of those are these."""
        if self.groups is None or not len(self.indices):
            return self, None
        size, exists = self.groups.shape[1], (self.groups >= 0) & self.valid[:, None]
        stride = int(self.positions.max()) + size
        own = np.repeat(np.arange(len(self.steps)), self.counts) * stride + self.positions
        partners = ((own - self.positions % size)[:, None] + np.arange(size))[exists]
        places, first = np.unique(np.append(own, partners), return_index=True)
        if len(places) == len(own):
            return self, None
        whole = StepRows(
            self.epochs,
            self.steps,
            self.global_sizes,
            np.bincount(places // stride, minlength=len(self.steps)).tolist(),
            np.append(self.indices, self.groups[exists])[first],
            (places % stride).astype(self.positions.dtype),
            np.append(self.valid, np.ones(partners.size, bool))[first],
        )
        return whole, first < len(own)

    def with_arrays(self, change: Callable[[np.ndarray], np.ndarray]) -> StepRows:
        return self._with(slice(None), self.counts, change)

    def keys(self, seed: int) -> np.ndarray:
        """The root of each row's random values. Nothing about ranks or readers goes into it."""
        by_epoch = {epoch: key("sample", seed, epoch) for epoch in set(self.epochs)}
        roots = np.array([by_epoch[epoch] for epoch in self.epochs], np.uint64)
        if self.began is None:
            return derive(np.repeat(derive(roots, self.steps), self.counts), self.positions)
        return derive(derive(np.repeat(roots, self.counts), self.began), self.positions)

    def first(self) -> np.ndarray:
        """Where a row is the first frame of its sequence."""
        if self.began is None:
            return np.zeros(len(self.indices), bool)
        return self.began == np.repeat(self.steps, self.counts)

    def _with(
        self, steps: slice, counts: list[int], pick: Callable[[np.ndarray], np.ndarray]
    ) -> StepRows:
        return StepRows(
            self.epochs[steps],
            self.steps[steps],
            self.global_sizes[steps],
            counts,
            pick(self.indices),
            pick(self.positions),
            pick(self.valid),
            None if self.began is None else pick(self.began),
            None if self.groups is None else pick(self.groups),
            None if self.drawn is None else pick(self.drawn),
        )
