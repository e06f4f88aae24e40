"""A shard's tickets in order, fetched ahead of need and across the ends of epochs."""

from collections import deque

from raydl.order.plan import Position
from raydl.order.planner import Deal, Planner
from raydl.order.slicing import Slice, Ticket
from raydl.runtime.spec import ShardSpec


class Tickets:
    """Plans in this process."""

    def __init__(self, spec: ShardSpec) -> None:
        self._planner = Planner(spec.order)
        self._part = spec.part
        self._next = Position(0, 0)
        self._dealt: deque[Ticket] = deque()

    def seek(self, position: Position, part: Slice) -> None:
        self._next, self._part = position, part
        self._dealt.clear()

    def take(self, most: int, needed: bool) -> list[Ticket]:
        """The next tickets. None come at a step that does not exist.

        Unless they are `needed` now, none come either if that would mean a wait or an error.
        """
        if len(self._dealt) < most:
            needed = needed and not self._dealt
            try:
                deal = self._deal(needed)
            except Exception:
                if needed:
                    raise
                deal = None
            if deal and len(deal.sizes):
                self._dealt.extend(deal.tickets(self._part))
                self._advance(deal.after)
        return [self._dealt.popleft() for _ in range(min(most, len(self._dealt)))]

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        return self._planner.num_steps(epoch, part)

    def _deal(self, needed: bool) -> Deal | None:
        return self._planner.deal(self._next, self._part)

    def _advance(self, position: Position) -> None:
        self._next = position
