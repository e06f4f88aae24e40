"""Evaluates the sampler once for all ranks, and gives each rank its rows."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from raydl.errors import ArgumentError
from raydl.order.plan import Page, Sampling
from raydl.order.position import Position
from raydl.order.rebatching import recut
from raydl.order.schedule import IDLE, GlobalBatch
from raydl.order.slicing import Rebatched, Slice
from raydl.order.step_rows import StepRows

_FEWEST_PAGES_KEPT = 4
_MOST_PAGES_KEPT = 16
_INDICES_KEPT = 1 << 24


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

    def rows(self, part: Slice) -> StepRows:
        sizes = self.sizes.tolist()
        positions_by_size = {size: part.positions(size) for size in set(sizes)}
        positions_by_step = list(map(positions_by_size.__getitem__, sizes))
        counts = list(map(len, positions_by_step))
        positions = np.concatenate(positions_by_step)
        valid = positions < np.repeat(self.sizes, counts)
        if self.real_sizes is not None:
            valid &= self.began != IDLE
            sizes = self.real_sizes.tolist()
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
        )


class Planner:
    """Plans steps a page at a time, and keeps the latest pages for the other ranks.

    It holds nothing but that cache, so a new planner answers just as a lost one would have.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._pages: OrderedDict[object, Page] = OrderedDict()
        self._recut: dict[Rebatched, Sampling] = {}  # Only the latest.

    def __repr__(self) -> str:
        return (
            f"{self._sampling.schedule.name}. That sampler may be stuck or slow; loader.plan() "
            "runs it in this process"
        )

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._sampling_of(epoch, part).num_steps(epoch, drop=part.last_batch == "drop")

    def plan(self, start: Position, part: Slice) -> PlannedRows:
        """Returns a slice's rows from a position to the end of its page."""
        steps_per_page = self._sampling.steps_per_page(part.count)
        skipped = start.step % steps_per_page
        page = self._page(start.epoch, start.step - skipped, steps_per_page, part)
        batches = page.batches[skipped:]
        if page.ends_epoch:
            after = Position(start.epoch + 1, 0)
        else:
            after = Position(start.epoch, start.step + len(batches))
        sizes = np.array([len(batch.indices) for batch in batches], np.int32)
        if not batches:
            return PlannedRows(start, after, sizes, indices=np.empty(0, np.int64))

        indices = _own_values([batch.indices for batch in batches], sizes, part)
        planned = PlannedRows(start, after, sizes, indices)
        if part.group > 1:
            groups = [_groups(batch, part) for batch in batches]
            planned = planned._replace(groups=np.concatenate(groups))
        if began := [batch.began for batch in batches if batch.began is not None]:
            real_sizes = np.array([len(batch.real()) for batch in batches], np.int32)
            planned = planned._replace(began=_own_values(began, sizes, part), real_sizes=real_sizes)
        return planned

    def _sampling_of(self, epoch: int, part: Slice) -> Sampling:
        rebatched = part.rebatched
        if rebatched is None or rebatched.epoch != epoch:
            return self._sampling
        if rebatched not in self._recut:
            self._recut = {rebatched: recut(self._sampling, rebatched)}
        return self._recut[rebatched]

    def _page(self, epoch: int, start: int, steps: int, part: Slice) -> Page:
        drop = part.last_batch == "drop"
        key = (epoch, start, steps, drop, part.rebatched)
        if key not in self._pages:
            self._pages[key] = self._sampling_of(epoch, part).page(epoch, start, steps, drop)
            affordable = _INDICES_KEPT // (steps * self._sampling.batch_size)
            room = min(max(affordable, _FEWEST_PAGES_KEPT), _MOST_PAGES_KEPT)
            if len(self._pages) > room:
                self._pages.popitem(last=False)
        self._pages.move_to_end(key)
        return self._pages[key]


def _own_values(by_step: list[np.ndarray], sizes: np.ndarray, part: Slice) -> np.ndarray:
    """Returns a slice's values of some steps, given those of the whole global batches."""
    if part.count == 1 and (sizes == part.batch_size).all():
        return np.concatenate(by_step)
    rows_by_size = {size: part.rows(size) for size in np.unique(sizes).tolist()}
    return np.concatenate([values[rows_by_size[len(values)]] for values in by_step])


def _groups(batch: GlobalBatch, part: Slice) -> np.ndarray:
    """Returns the indices of the group of each of a slice's rows, with -1 past the batch's end."""
    if batch.began is not None:
        raise ArgumentError("MixUp, CutMix and Mosaic cannot mix the frames of sequences.")
    size = len(batch.indices)
    members = part.groups_of(part.positions(size))
    return np.where(members < size, batch.indices.take(members, mode="clip"), -1)
