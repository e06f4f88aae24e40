"""A sampler bound to a source and a batch size: the global batches of a whole run."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from raydl.order.position import Position
from raydl.order.schedule import Epoch, GlobalBatch, Schedule

ENDLESS = "The sampler is endless, so there is no len()."
_INDICES_A_BLOCK = 1 << 18
_INDICES_A_RANK = 1 << 11  # So that calls to the coordinator grow with the indices, not the ranks.
_MOST_STEPS_A_BLOCK = 256


class Block(NamedTuple):
    """Consecutive global batches, and whether the epoch ends after them."""

    batches: list[GlobalBatch]
    ends_epoch: bool


@dataclass(frozen=True)
class Sampling:
    schedule: Schedule
    size: int
    batch_size: int
    seed: int

    def steps_a_block(self, ranks: int = 1) -> int:
        """How many steps are worth computing, or sending, at once."""
        indices = max(_INDICES_A_BLOCK, _INDICES_A_RANK * ranks)
        return min(max(indices // self.batch_size, 8), _MOST_STEPS_A_BLOCK)

    def epoch(self, number: int) -> Epoch:
        return Epoch(number, self.size, self.batch_size, self.seed)

    def check_last_batch(self, policy: str) -> None:
        if policy == "pad" and self.schedule.has_budget:
            raise ArgumentError(
                f'last_batch="pad" would fill every batch up to {self.batch_size} rows, beyond '
                "max_tokens. Leave out one of the two."
            )

    def num_steps(self, epoch: int, drop: bool) -> int | None:
        count = self.schedule.num_steps(self.epoch(epoch))
        if count and drop and not self.schedule.has_budget:
            return count - 1 + len(self.block(epoch, count - 1, 1, drop).batches)
        return count

    def block(self, epoch: int, start: int, count: int, drop: bool) -> Block:
        # Two steps further show whether the epoch ends here, even once a short step is dropped.
        batches = self.schedule.batches(self.epoch(epoch), start, start + count + 2)
        drop = drop and not self.schedule.has_budget
        if drop and 0 < len(batches) < count + 2 and len(batches[-1].indices) < self.batch_size:
            batches = batches[:-1]
        for step, batch in enumerate(batches[:count], start):
            self._check(batch.indices, Position(epoch, step))
        return Block(batches[:count], len(batches) <= count)

    def _check(self, indices: np.ndarray, at: Position) -> None:
        name = f"The sampler's batch at epoch {at.epoch}, step {at.step}"
        if not len(indices):
            raise ArgumentError(f"{name} is empty. Leave such steps out.")
        if len(indices) > self.batch_size:
            raise ArgumentError(
                f"{name} has {len(indices)} indices, but global_batch_size is {self.batch_size}. "
                "Set global_batch_size to the largest batch that the sampler makes."
            )
        arguments.check_in_range(name, indices, self.size)


class Plan:
    """The global batches of one epoch, as arrays of indices. Fillers are not among them.

    Example:
        plan = loader.plan(epoch=3)
        len(plan), plan[0], [photos.labels[indices] for indices in plan]
    """

    def __init__(self, sampling: Sampling, epoch: int, drop: bool) -> None:
        self._sampling = sampling
        self._epoch = epoch
        self._drop = drop

    def __len__(self) -> int:
        steps = self._sampling.num_steps(self._epoch, self._drop)
        if steps is None:  # A TypeError is what list() and tqdm take for "no length".
            raise ArgumentTypeError(ENDLESS)
        return steps

    def __bool__(self) -> bool:
        return bool(self._sampling.block(self._epoch, 0, 1, self._drop).batches)

    def __getitem__(self, step: int) -> np.ndarray:
        step = operator.index(step)
        start = step + len(self) if step < 0 else step
        if start >= 0:
            for batch in self._sampling.block(self._epoch, start, 1, self._drop).batches:
                return batch.real()
        raise OutOfRangeError(f"Epoch {self._epoch} has no step {step}.")

    def __iter__(self) -> Iterator[np.ndarray]:
        count = self._sampling.steps_a_block()
        for start in itertools.count(0, count):
            block = self._sampling.block(self._epoch, start, count, self._drop)
            yield from (batch.real() for batch in block.batches)
            if block.ends_epoch:
                return
