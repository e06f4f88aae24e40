"""Evaluates the sampler once, and gives each rank its rows."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from raydl.errors import ArgumentError
from raydl.order.plan import Block, Sampling
from raydl.order.position import Position
from raydl.order.rebatching import recut
from raydl.order.schedule import IDLE, GlobalBatch
from raydl.order.slicing import Rebatched, Slice
from raydl.order.step_rows import StepRows

_BLOCKS_KEPT = 16
_INDICES_KEPT = 1 << 24


class PlannedRows(NamedTuple):
    """A rank's rows of consecutive steps, in a few arrays, so that little else travels."""

    start: Position
    after: Position
    sizes: np.ndarray  # Of each global batch. There are none if the epoch is over.
    indices: np.ndarray
    began: np.ndarray | None
    groups: np.ndarray | None = None
    real_sizes: np.ndarray | None = None  # If some positions are idle.

    def rows(self, part: Slice) -> StepRows:
        (epoch, first), sizes = self.start, self.sizes.tolist()
        each = list(map(part.positions, sizes))
        counts, positions = list(map(len, each)), np.concatenate(each)
        steps = list(range(first, first + len(sizes)))
        valid = positions < np.repeat(self.sizes, counts)
        if self.real_sizes is not None:
            valid, sizes = valid & (self.began != IDLE), self.real_sizes.tolist()
        arrays = (self.indices, positions, valid, self.began, self.groups)
        return StepRows([epoch] * len(sizes), steps, sizes, counts, *arrays)


class Planner:
    """Holds nothing but a cache, so a new planner answers just as a lost one would have."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._blocks: OrderedDict[object, Block] = OrderedDict()
        self._recut: dict[Rebatched, Sampling] = {}

    def __repr__(self) -> str:
        return (
            f"{self._sampling.schedule.name}. That sampler may be stuck or slow; loader.plan() "
            "runs it in this process"
        )

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._sampling_of(epoch, part).num_steps(epoch, part.last_batch == "drop")

    def plan(self, start: Position, part: Slice) -> PlannedRows:
        steps = self._sampling.steps_a_block(part.count)
        skipped = start.step % steps
        block = self._block(start.epoch, start.step - skipped, steps, part)
        batches = block.batches[skipped:]
        after = Position(start.epoch, start.step + len(batches))
        sizes = [len(batch.indices) for batch in batches]
        rows = list(zip(batches, map(part.rows, sizes), strict=True))
        began = [batch.began[own] for batch, own in rows if batch.began is not None]
        groups = [_groups(batch, part) for batch in batches if part.group > 1]
        return PlannedRows(
            start,
            Position(start.epoch + 1, 0) if block.ends_epoch else after,
            np.array(sizes, np.int32),
            np.concatenate([batch.indices[own] for batch, own in rows] or [np.empty(0, np.int64)]),
            np.concatenate(began) if began else None,
            np.concatenate(groups) if groups else None,
            np.array([len(batch.real()) for batch in batches], np.int32) if began else None,
        )

    def _sampling_of(self, epoch: int, part: Slice) -> Sampling:
        rebatched = part.rebatched
        if rebatched is None or rebatched.epoch != epoch:
            return self._sampling
        if rebatched not in self._recut:
            self._recut = {rebatched: recut(self._sampling, rebatched)}
        return self._recut[rebatched]

    def _block(self, epoch: int, start: int, steps: int, part: Slice) -> Block:
        drop = part.last_batch == "drop"
        name = (epoch, start, steps, drop, part.rebatched)
        if name not in self._blocks:
            self._blocks[name] = self._sampling_of(epoch, part).block(epoch, start, steps, drop)
            affordable = _INDICES_KEPT // (steps * self._sampling.batch_size)
            if len(self._blocks) > min(max(affordable, 4), _BLOCKS_KEPT):
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(name)
        return self._blocks[name]


def _groups(batch: GlobalBatch, part: Slice) -> np.ndarray:
    if batch.began is not None:
        raise ArgumentError("MixUp, CutMix and Mosaic cannot mix the frames of sequences.")
    members = part.groups_of(part.positions(len(batch.indices)))
    return np.where(members < len(batch.indices), batch.indices.take(members, mode="clip"), -1)
