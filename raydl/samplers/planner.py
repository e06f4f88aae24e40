"""Evaluates the sampler once, and deals each rank its tickets."""

from collections import OrderedDict
from typing import NamedTuple

from raydl.samplers.plan import Block, Order, Position
from raydl.samplers.slicing import Slice, Ticket

_BLOCKS_KEPT = 16


class Deal(NamedTuple):
    """Tickets for consecutive steps of one epoch. There are none if the epoch is over."""

    tickets: list[Ticket]
    after: Position


class Planner:
    """Holds nothing but a cache, so a new planner answers just as a lost one would have."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._blocks: OrderedDict[tuple[int, int, bool], Block] = OrderedDict()

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._order.num_steps(epoch, part.last_batch == "drop")

    def deal(self, start: Position, part: Slice) -> Deal:
        skipped = start.step % self._order.steps_a_block
        block = self._block(start.epoch, start.step - skipped, part.last_batch == "drop")
        batches = block.batches[skipped:]
        stops = [Position(start.epoch, start.step + n) for n in range(len(batches) + 1)]
        if block.ends_epoch:
            stops[-1] = Position(start.epoch + 1, 0)
        tickets = [part.ticket(batch, *stops[n : n + 2]) for n, batch in enumerate(batches)]
        return Deal(tickets, stops[-1])

    def _block(self, epoch: int, start: int, drop: bool) -> Block:
        name = (epoch, start, drop)
        if name not in self._blocks:
            self._blocks[name] = self._order.block(epoch, start, self._order.steps_a_block, drop)
            if len(self._blocks) > _BLOCKS_KEPT:
                self._blocks.popitem(last=False)
        self._blocks.move_to_end(name)
        return self._blocks[name]
