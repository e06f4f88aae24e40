"""Evaluates the sampler once for all ranks, and gives each rank its rows."""

from collections import OrderedDict
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raydl.data.origins import are_among
from raydl.errors import ArgumentError
from raydl.order.base import Link, Message
from raydl.order.excluding import Thinned, thinned
from raydl.order.plan import Page, Sampling
from raydl.order.position import Position
from raydl.order.rebatching import recut
from raydl.order.schedule import IDLE, GlobalBatch
from raydl.order.slicing import Rebatched, Slice
from raydl.order.step_rows import StepRows

_FEWEST_PAGES_KEPT = 4
_MOST_PAGES_KEPT = 16
_INDICES_KEPT = 1 << 24
_INDICES_OF_ONE_SLICE = 1 << 13  # Planned at once.
_MOST_STEPS_OF_ONE_SLICE = 2048
_LAST_STEPS = 2  # The last may be short, and if it is dropped, the one before ends the epoch.
_ANSWERS_KEPT = 8


class PlannedRows(NamedTuple):
    """A rank's rows of consecutive steps, without what the rank can work out for itself.

    This is what the coordinator sends. `began` and `groups` are as in `StepRows`.
    """

    start: Position
    after: Position
    sizes: np.ndarray  # The positions of each global batch. It is empty if the epoch is over.
    indices: np.ndarray
    began: np.ndarray | None = None
    groups: np.ndarray | None = None
    real_sizes: np.ndarray | None = None  # `sizes` without idle positions, if there may be any.
    positions: np.ndarray | None = None  # Only for balanced slices, where each step has its own.
    is_excluded: np.ndarray | None = None  # For each row, if the loader excludes any.
    excluded: np.ndarray | None = None  # For each step, how many of its real rows are.

    def rows(self, part: Slice) -> StepRows:
        sizes = self.sizes.tolist()
        positions_by_step = _positions_by_step(sizes, part)
        counts = list(map(len, positions_by_step))
        positions = np.concatenate(positions_by_step) if self.positions is None else self.positions
        valid = positions < np.repeat(self.sizes, counts)
        if self.real_sizes is not None:
            valid &= self.began != IDLE
            sizes = self.real_sizes.tolist()
        excluded = None
        if self.is_excluded is not None and self.excluded is not None:
            valid &= ~self.is_excluded
            excluded = np.repeat(self.excluded, counts)
        return StepRows(
            epochs=[self.start.epoch] * len(sizes),
            steps=list(range(self.start.step, self.start.step + len(sizes))),
            global_sizes=sizes,
            counts=counts,
            indices=self.indices,
            positions=positions,
            valid=valid,
            began=self.began,
            groups=self.groups,
            excluded=excluded,
        )


class _KeptPage(NamedTuple):
    page: Page
    balanced: list[np.ndarray] | None  # `Slice.balanced` of each batch, if the slices ask for it.
    thinned: list[Thinned]  # Each batch, if the loader excludes any samples.


class Planner:
    """Plans steps a page at a time, and keeps the latest pages for the other ranks.

    It holds nothing but that cache, so a new planner answers just as a lost one would have.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._pages: OrderedDict[object, _KeptPage] = OrderedDict()
        self._recut: dict[Rebatched, Sampling] = {}  # Only the latest.

    def __repr__(self) -> str:
        return _about(self._sampling.schedule.name)

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._sampling_of(epoch, part).num_steps(epoch, drop=part.last_batch == "drop")

    def steps_known_to_be_full(self, epoch: int, part: Slice) -> int:
        return self._sampling_of(epoch, part).steps_known_to_be_full(epoch)

    def plan(self, start: Position, part: Slice) -> PlannedRows:
        """Returns a slice's rows from a position to the end of its page."""
        steps_per_page = self._sampling.steps_per_page(part.count)
        if plans_one_slice(self._sampling_of(start.epoch, part), part):
            if planned := self._plan_one_slice(start, part):
                return planned
            steps_per_page = _LAST_STEPS
        skipped = start.step % steps_per_page
        page, balanced, thin = self._page(start.epoch, start.step - skipped, steps_per_page, part)
        batches = page.batches[skipped:]
        if page.ends_epoch:
            after = Position(start.epoch + 1, 0)
        else:
            after = Position(start.epoch, start.step + len(batches))
        sizes = np.array([len(batch.indices) for batch in batches], np.int32)
        if not batches:
            return PlannedRows(start, after, sizes, indices=np.empty(0, np.int64))

        positions = _positions_by_step(sizes.tolist(), part)
        if balanced:
            positions = list(map(np.take, balanced[skipped:], positions))
        indices = _own_values([batch.indices for batch in batches], positions, part)
        planned = PlannedRows(start, after, sizes, indices)
        if thin := thin[skipped:]:
            planned = planned._replace(
                indices=_own_values([each.indices for each in thin], positions, part),
                is_excluded=_own_values([each.is_excluded for each in thin], positions, part),
                excluded=np.array([each.lost_rows for each in thin], np.int32),
            )
        if balanced:
            planned = planned._replace(positions=np.concatenate(positions))
        if part.group > 1:
            groups = [_groups(*step, part) for step in zip(batches, positions, strict=True)]
            partners = np.concatenate(groups)
            partners[are_among(partners, self._sampling.excluded)] = -1
            planned = planned._replace(groups=partners)
        if began := [batch.began for batch in batches if batch.began is not None]:
            real_sizes = np.array([len(batch.real()) for batch in batches], np.int32)
            own_began = _own_values(began, positions, part)
            planned = planned._replace(began=own_began, real_sizes=real_sizes)
        return planned

    def plan_several(self, start: Position, part: Slice, numbers: range) -> list[PlannedRows]:
        return [self.plan(start, replace(part, number=number)) for number in numbers]

    def _plan_one_slice(self, start: Position, part: Slice) -> PlannedRows | None:
        """Computes no other slice's indices. It leaves the last steps of an epoch to a page."""
        schedule = self._sampling.schedule
        epoch = self._sampling.epoch(start.epoch)
        steps = min(max(_INDICES_OF_ONE_SLICE // part.size, 1), _MOST_STEPS_OF_ONE_SLICE)
        stop = start.step + steps
        if (steps_in_epoch := schedule.num_steps(epoch)) is not None:
            stop = min(stop, steps_in_epoch - _LAST_STEPS)
        if stop <= start.step:
            return None
        assert schedule.indices_at
        first_places = np.arange(start.step, stop) * part.batch_size
        places = np.add.outer(first_places, part.positions(part.batch_size)).ravel()
        sizes = np.full(len(first_places), part.batch_size, np.int32)
        after = Position(start.epoch, stop)
        return PlannedRows(start, after, sizes, schedule.indices_at(epoch, places))

    @cached_property
    def _lengths(self) -> np.ndarray:
        return self._sampling.lengths()

    def _sampling_of(self, epoch: int, part: Slice) -> Sampling:
        rebatched = part.rebatched
        if rebatched is None or rebatched.epoch != epoch:
            return self._sampling
        if rebatched not in self._recut:
            self._recut = {rebatched: recut(self._sampling, rebatched)}
        return self._recut[rebatched]

    def _page(self, epoch: int, start: int, steps: int, part: Slice) -> _KeptPage:
        drop = part.last_batch == "drop"
        balances = part.slicing == "balanced" and part.count > 1
        key = (epoch, start, steps, part.last_batch, part.rebatched, balances and part.count)
        if key not in self._pages:
            page = self._sampling_of(epoch, part).page(epoch, start, steps, drop)
            balanced = None
            if balances:
                balanced = [part.balanced(self._lengths[batch.indices]) for batch in page.batches]
            thin = []
            if len(self._sampling.excluded):
                thin = [thinned(batch, self._sampling) for batch in page.batches]
            self._pages[key] = _KeptPage(page, balanced, thin)
            affordable = _INDICES_KEPT // (steps * self._sampling.batch_size)
            room = min(max(affordable, _FEWEST_PAGES_KEPT), _MOST_PAGES_KEPT)
            if len(self._pages) > room:
                self._pages.popitem(last=False)
        self._pages.move_to_end(key)
        return self._pages[key]


class PlannerRelay:
    """Answers some slices as the `Planner` would, and asks that once for all of them."""

    def __init__(self, planner: Link, slices: range, sampler_name: str) -> None:
        self._planner = planner
        self._slices = slices
        self._sampler_name = sampler_name
        self._answers: OrderedDict[Message, Any] = OrderedDict()

    def __repr__(self) -> str:
        return _about(self._sampler_name)

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._ask("num_steps", epoch, replace(part, number=0))

    def plan(self, start: Position, part: Slice) -> PlannedRows:
        return self.plan_several(start, part, range(part.number, part.number + 1))[0]

    def plan_several(self, start: Position, part: Slice, numbers: range) -> list[PlannedRows]:
        planned = self._ask("plan_several", start, replace(part, number=0), self._slices)
        return [planned[number - self._slices.start] for number in numbers]

    def _ask(self, *message: object) -> Any:
        if message not in self._answers:
            self._answers[message] = self._planner.ask(*message).get()
            if len(self._answers) > _ANSWERS_KEPT:
                self._answers.popitem(last=False)
        return self._answers[message]


def plans_one_slice(sampling: Sampling, part: Slice) -> bool:
    """Returns whether a slice's indices can be found without those of the others."""
    needs_all = part.count == 1 or part.group > 1 or part.slicing == "balanced"
    needs_all |= len(sampling.excluded) > 0  # For their fillers, and the global size.
    return sampling.schedule.indices_at is not None and not needs_all


def _about(sampler_name: str) -> str:
    return (
        f"{sampler_name}. That sampler may be stuck or slow; loader.plan() runs it in this process"
    )


def _positions_by_step(sizes: list[int], part: Slice) -> list[np.ndarray]:
    by_size = {size: part.positions(size) for size in set(sizes)}
    return list(map(by_size.__getitem__, sizes))


def _own_values(by_step: list[np.ndarray], positions: list[np.ndarray], part: Slice) -> np.ndarray:
    """Returns a slice's values of some steps, given those of the whole global batches."""
    if part.count == 1 and set(map(len, by_step)) == {part.batch_size}:
        return np.concatenate(by_step)
    steps = zip(by_step, positions, strict=True)
    return np.concatenate([values[part.rows_at(own, len(values))] for values, own in steps])


def _groups(batch: GlobalBatch, positions: np.ndarray, part: Slice) -> np.ndarray:
    """Returns the indices of the group of each of a slice's rows, with -1 past the batch's end."""
    if batch.began is not None:
        raise ArgumentError("MixUp, CutMix and Mosaic cannot mix the frames of sequences.")
    size = len(batch.indices)
    members = part.groups_of(positions)
    return np.where(members < size, batch.indices.take(members, mode="clip"), -1)
