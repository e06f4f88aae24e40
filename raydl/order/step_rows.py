"""Says where each row stands in the run. This record travels with the rows, from plan to batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raydl.core.randomness import derive, key
from raydl.order.position import Position

_ALL_STEPS = slice(None)


@dataclass
class StepRows:
    """Some rows of consecutive steps. It is a few arrays, however many steps there are.

    The lists have a value for each step, and the arrays have one for each row. A method's `number`
    counts these steps from 0.

    Attributes:
        global_sizes: The step's real rows on all ranks.
        counts: The step's rows here, which may be none.
        indices: The row's index in the source. For a stream, it encodes the file and the row.
        positions: The row's position in the global batch.
        valid: False for a filler.
        began: The step at which the row's sequence began, if the sampler plays sequences.
        groups: The indices of the row's whole group, if transforms mix neighbours. They are -1
            past the end of the batch.
        drawn: For a mix, which source the row was drawn from; see `Rows.drawn`.
        excluded: With `exclude=`, how many of its step's `global_sizes` have become fillers.
    """

    epochs: list[int]
    steps: list[int]
    global_sizes: list[int]
    counts: list[int]
    indices: np.ndarray
    positions: np.ndarray
    valid: np.ndarray
    began: np.ndarray | None = None
    groups: np.ndarray | None = None
    drawn: np.ndarray | None = None
    excluded: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Sequence[StepRows]) -> StepRows:
        """Concatenates the steps of the parts."""
        return cls(
            epochs=[epoch for part in parts for epoch in part.epochs],
            steps=[step for part in parts for step in part.steps],
            global_sizes=[size for part in parts for size in part.global_sizes],
            counts=[count for part in parts for count in part.counts],
            indices=np.concatenate([part.indices for part in parts]),
            positions=np.concatenate([part.positions for part in parts]),
            valid=np.concatenate([part.valid for part in parts]),
            began=_concatenate_if_any([part.began for part in parts]),
            groups=_concatenate_if_any([part.groups for part in parts]),
            drawn=_concatenate_if_any([part.drawn for part in parts]),
            excluded=_concatenate_if_any([part.excluded for part in parts]),
        )

    @classmethod
    def merge(cls, parts: Sequence[StepRows]) -> StepRows:
        """Concatenates the rows that several readers have of one and the same step."""
        first = parts[0]
        if len(parts) == 1:
            return first
        merged = cls.join(parts)
        merged.epochs = first.epochs
        merged.steps = first.steps
        merged.global_sizes = first.global_sizes
        merged.counts = [len(merged.indices)]
        return merged

    @cached_property
    def bounds(self) -> list[int]:
        """The first row of each step, and then the number of rows."""
        return list(itertools.accumulate(self.counts, initial=0))

    def at(self, number: int) -> Position:
        return Position(self.epochs[number], self.steps[number])

    def span(self, number: int) -> slice:
        """Returns the rows of one step."""
        return slice(self.bounds[number], self.bounds[number + 1])

    def cut(self, start: int, stop: int) -> StepRows:
        """Keeps a range of the steps."""
        steps = slice(start, stop)
        rows = slice(self.bounds[start], self.bounds[stop])
        return self._picked(steps, self.counts[steps], lambda array: array[rows])

    def share(self, low: int, high: int, total: int) -> StepRows:
        """Keeps the rows from the fraction `low / total` of each step to `high / total`."""
        spans = [
            slice(start + low * count // total, start + high * count // total)
            for start, count in zip(self.bounds, self.counts, strict=False)
        ]

        def pick(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array[span] for span in spans])

        return self._picked(_ALL_STEPS, [span.stop - span.start for span in spans], pick)

    def keeping(self, kept: np.ndarray) -> StepRows:
        """Keeps the rows that a mask marks."""
        counts = [int(kept[self.span(number)].sum()) for number in range(len(self.steps))]
        return self._picked(_ALL_STEPS, counts, lambda array: array[kept])

    def with_arrays(self, change: Callable[[np.ndarray], np.ndarray]) -> StepRows:
        """Returns the same rows, with `change` applied to each array."""
        return self._picked(_ALL_STEPS, self.counts, change)

    def with_partners(self) -> tuple[StepRows, np.ndarray | None]:
        """Adds the other rows of these rows' groups, and returns a mask of the original ones.

        The mask is `None` if no row had to be added.
        """
        if self.groups is None or not len(self.indices):
            return self, None
        group_size = self.groups.shape[1]
        is_partner = (self.groups >= 0) & self.valid[:, None]

        # A place is a step and a position in one integer, so that one sort orders both.
        places_per_step = int(self.positions.max()) + group_size
        step_numbers = np.repeat(np.arange(len(self.steps)), self.counts)
        own_places = step_numbers * places_per_step + self.positions
        group_starts = own_places - self.positions % group_size
        partner_places = (group_starts[:, None] + np.arange(group_size))[is_partner]
        places, sources = np.unique(np.append(own_places, partner_places), return_index=True)
        if len(places) == len(own_places):
            return self, None

        whole = StepRows(
            epochs=self.epochs,
            steps=self.steps,
            global_sizes=self.global_sizes,
            counts=np.bincount(places // places_per_step, minlength=len(self.steps)).tolist(),
            indices=np.append(self.indices, self.groups[is_partner])[sources],
            positions=(places % places_per_step).astype(self.positions.dtype),
            valid=np.append(self.valid, np.ones(partner_places.size, bool))[sources],
        )
        if self.excluded is not None:
            partners = np.repeat(self.excluded, is_partner.sum(axis=1))
            whole.excluded = np.append(self.excluded, partners)[sources]
        return whole, sources < len(own_places)

    def keys(self, seed: int) -> np.ndarray:
        """Returns the root of each row's random values, which no rank or reader affects.

        All frames of a sequence have the key of its first step, and so are transformed alike.
        """
        by_epoch = {epoch: key("sample", seed, epoch) for epoch in set(self.epochs)}
        epoch_keys = np.array([by_epoch[epoch] for epoch in self.epochs], np.uint64)
        if self.began is None:
            step_keys = np.repeat(derive(epoch_keys, self.steps), self.counts)
        else:
            step_keys = derive(np.repeat(epoch_keys, self.counts), self.began)
        return derive(step_keys, self.positions)

    def valid_on_all_ranks(self) -> int:
        """Returns how many valid rows the plan has for the first step."""
        if self.excluded is None:
            return self.global_sizes[0]
        return self.global_sizes[0] - int(self.excluded[0])

    def first(self) -> np.ndarray:
        """Returns a mask of the rows that are the first frame of their sequence."""
        if self.began is None:
            return np.zeros(len(self.indices), bool)
        return self.began == np.repeat(self.steps, self.counts)

    def _picked(
        self, steps: slice, counts: list[int], pick: Callable[[np.ndarray], np.ndarray]
    ) -> StepRows:
        # It runs several times for each batch, and keyword arguments are slower.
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
            None if self.excluded is None else pick(self.excluded),
        )


def _concatenate_if_any(arrays: list[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None
