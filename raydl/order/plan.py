"""Binds a sampler to a source and a batch size, which gives the global batches of a whole run."""

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.data.origins import NO_IDS
from raydl.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from raydl.order.position import Position
from raydl.order.schedule import Epoch, GlobalBatch, Schedule

ENDLESS = "The sampler is endless, so there is no len()."
_INDICES_PER_PAGE = 1 << 18
_INDICES_PER_RANK = 1 << 11  # So that calls to the coordinator grow with indices, not with ranks.
_FEWEST_STEPS_PER_PAGE = 8
_MOST_STEPS_PER_PAGE = 256
_MOST_QUICK_STEPS_PER_PAGE = 2048


class Page(NamedTuple):
    """Consecutive global batches that are computed together, and whether they end the epoch."""

    batches: list[GlobalBatch]
    ends_epoch: bool


@dataclass(frozen=True)
class Sampling:
    """The global batches of every epoch, from a source of `size` samples.

    Its methods leave out the short batches that end an epoch if they are told to `drop` them.
    """

    schedule: Schedule
    size: int
    batch_size: int
    seed: int
    excluded: np.ndarray = field(default_factory=lambda: NO_IDS, compare=False)  # By the planner.

    def steps_per_page(self, ranks: int = 1) -> int:
        """Returns how many steps are worth computing, or sending, at once."""
        indices = max(_INDICES_PER_PAGE, _INDICES_PER_RANK * ranks)
        steps = indices // self.batch_size
        most = _MOST_QUICK_STEPS_PER_PAGE if self.schedule.is_quick else _MOST_STEPS_PER_PAGE
        return min(max(steps, _FEWEST_STEPS_PER_PAGE), most)

    def epoch(self, number: int) -> Epoch:
        return Epoch(number, self.size, self.batch_size, self.seed)

    def check_last_batch(self, policy: str) -> None:
        if policy == "pad" and self.schedule.has_budget:
            raise ArgumentError(
                f'last_batch="pad" would fill every batch up to {self.batch_size} rows, beyond '
                "max_tokens. Leave out one of the two."
            )

    def lengths(self) -> np.ndarray:
        """Returns each sample's length, by which slices are balanced."""
        schedule = self.schedule
        lengths = schedule.lengths() if schedule.lengths else None
        needs = 'slicing="balanced" needs the length of every sample'
        if lengths is None:
            raise ArgumentError(
                f"{needs}, and {schedule.name} has none. Use samplers.Bucketed(lengths), or give "
                "your sampler a `lengths` attribute."
            )
        if len(lengths) != self.size:
            raise ArgumentError(
                f"{needs}, but the sampler has {len(lengths)} lengths and the source {self.size} "
                "samples. Give the sampler a `lengths` attribute with one for each."
            )
        if schedule.lanes:
            raise ArgumentError(
                f'slicing="balanced" moves rows between ranks, but {schedule.name} keeps each in '
                "its lane. Use samplers.Bucketed(lengths)."
            )
        return lengths

    def num_steps(self, epoch: int, drop: bool) -> int | None:
        """Returns `None` if the epoch is endless."""
        if drop and self.schedule.full_steps:
            return self._steps_without_short_ones(epoch)
        steps = self.schedule.num_steps(self.epoch(epoch))
        if steps and drop and not self.schedule.has_budget:
            last = self.page(epoch, start=steps - 1, count=1, drop=True)
            return steps - 1 + len(last.batches)
        return steps

    def steps_known_to_be_full(self, epoch: int) -> int:
        """Returns a step before which no batch is short. It plans none."""
        schedule = self.schedule
        if schedule.full_steps:
            return schedule.full_steps(self.epoch(epoch))
        if schedule.is_quick:  # Then only the last may be short.
            return max((schedule.num_steps(self.epoch(epoch)) or 0) - 1, 0)
        return 0

    def page(self, epoch: int, start: int, count: int, drop: bool) -> Page:
        """Returns `count` batches from step `start` on, or as many as the epoch has."""
        # Two steps further show whether the epoch ends here, even once a short step is dropped.
        asked = count + 2
        stop = start + asked
        if drop and self.schedule.full_steps:
            stop = min(stop, self._steps_without_short_ones(epoch))
        batches = self.schedule.batches(self.epoch(epoch), start, stop)
        has_last_batch = 0 < len(batches) < asked
        is_short = has_last_batch and len(batches[-1].indices) < self.batch_size
        if drop and is_short and not self.schedule.has_budget:
            batches = batches[:-1]
        if not self._are_sound([batch.indices for batch in batches[:count]]):
            for step, batch in enumerate(batches[:count], start):
                self._check(batch.indices, Position(epoch, step))
        return Page(batches[:count], ends_epoch=len(batches) <= count)

    def batches_from(self, at: Position, drop: bool) -> Iterator[np.ndarray]:
        """Yields the real indices of each step, from a position to the end of its epoch."""
        count = self.steps_per_page()
        for start in itertools.count(at.step, count):
            page = self.page(at.epoch, start, count, drop)
            for batch in page.batches:
                yield batch.real()
            if page.ends_epoch:
                return

    def _steps_without_short_ones(self, epoch: int) -> int:
        if self.schedule.check_drop:  # Here, since `drop_last=True` may ask for it at any time.
            self.schedule.check_drop(self.batch_size)
        return self.steps_known_to_be_full(epoch)

    def _are_sound(self, batches: list[np.ndarray]) -> bool:
        """Makes the tests of `_check` on many batches at once."""
        if not batches:
            return True
        sizes = list(map(len, batches))
        if min(sizes) == 0 or max(sizes) > self.batch_size:
            return False
        indices = np.concatenate(batches)
        return bool(indices.min() >= 0 and indices.max() < self.size)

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
        return bool(self._page(start=0, count=1).batches)

    def __getitem__(self, step: int) -> np.ndarray:
        step = operator.index(step)
        start = step + len(self) if step < 0 else step
        if start >= 0 and (batches := self._page(start, count=1).batches):
            return batches[0].real()
        raise OutOfRangeError(f"Epoch {self._epoch} has no step {step}.")

    def __iter__(self) -> Iterator[np.ndarray]:
        return self._sampling.batches_from(Position(self._epoch, 0), self._drop)

    def _page(self, start: int, count: int) -> Page:
        return self._sampling.page(self._epoch, start, count, self._drop)
