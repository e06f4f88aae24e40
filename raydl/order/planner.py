"""Evaluates the sampler once, and deals each rank its rows."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from raydl.order.plan import Block, Order, Position
from raydl.order.slicing import Slice, Ticket

_BLOCKS_KEPT = 16
_INDICES_KEPT = 1 << 24


class Deal(NamedTuple):
    """A rank's rows of consecutive steps, in a few arrays, so that little else travels."""

    start: Position
    after: Position
    sizes: np.ndarray  # Of each global batch. There are none if the epoch is over.
    indices: np.ndarray
    began: np.ndarray | None

    def tickets(self, part: Slice) -> list[Ticket]:
        epoch, first = self.start
        stops = [*(Position(epoch, first + n) for n in range(len(self.sizes))), self.after]
        tickets, row = [], 0
        for at, after, size in zip(stops, stops[1:], self.sizes.tolist(), strict=False):
            positions = part.positions(size)
            rows = slice(row, row := row + len(positions))
            began = None if self.began is None else self.began[rows]
            tickets.append(Ticket(at, after, self.indices[rows], positions, began, size))
        return tickets


class Planner:
    """Holds nothing but a cache, so a new planner answers just as a lost one would have."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._blocks: OrderedDict[tuple[int, int, int, bool], Block] = OrderedDict()

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._order.num_steps(epoch, part.last_batch == "drop")

    def deal(self, start: Position, part: Slice) -> Deal:
        steps = self._order.steps_a_block(part.count)
        skipped = start.step % steps
        block = self._block(start.epoch, start.step - skipped, steps, part.last_batch == "drop")
        batches = block.batches[skipped:]
        after = Position(start.epoch, start.step + len(batches))
        sizes = [len(batch.indices) for batch in batches]
        rows = list(zip(batches, map(part.rows, sizes), strict=True))
        began = [batch.began[own] for batch, own in rows if batch.began is not None]
        return Deal(
            start,
            Position(start.epoch + 1, 0) if block.ends_epoch else after,
            np.array(sizes, np.int32),
            np.concatenate([batch.indices[own] for batch, own in rows] or [np.empty(0, np.int64)]),
            np.concatenate(began) if began else None,
        )

    def _block(self, epoch: int, start: int, steps: int, drop: bool) -> Block:
        name = (epoch, start, steps, drop)
        if name not in self._blocks:
            self._blocks[name] = self._order.block(epoch, start, steps, drop)
            affordable = _INDICES_KEPT // (steps * self._order.batch_size)
            if len(self._blocks) > min(max(affordable, 4), _BLOCKS_KEPT):
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(name)
        return self._blocks[name]
