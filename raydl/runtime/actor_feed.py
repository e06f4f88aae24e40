"""The feed that keeps reader actors working ahead, and delivers their batches in order."""

from collections import deque
from typing import Any

from raydl import tree
from raydl.collate.columns import PerSample, Unscaled
from raydl.runtime import cluster
from raydl.runtime.assignment import Assignment
from raydl.runtime.feed import Delivery, Feed
from raydl.runtime.reader_actor import Reply
from raydl.runtime.reader_pool import Call, ReaderPool
from raydl.runtime.transport import Packed, Raised
from raydl.samplers.plan import Position
from raydl.samplers.slicing import Slice, Ticket

# An actor call costs about a millisecond, so cheap steps travel together, up to these limits.
_SECONDS_A_CALL = 0.02
_BYTES_A_CALL = 8 << 20
_STEPS_A_CALL = 128


class ActorFeed(Feed):
    def __init__(self, assignment: Assignment) -> None:
        cluster.connect()
        self._pool = ReaderPool(assignment)
        super().__init__(assignment)
        self._session = cluster.session()
        self._depth = self._pool.count * assignment.readers.prefetch
        self._calls: deque[Call] = deque()
        self._arrived: deque[tuple[Ticket, Any]] = deque()
        self._steps_a_call = 1
        self._calls_sent = 0

    def close(self) -> None:
        super().close()
        self._calls.clear()
        self._arrived.clear()
        self._pool.close()

    def _seek(self, at: Position, part: Slice) -> None:
        super()._seek(at, part)
        self._calls.clear()
        self._arrived.clear()

    def _next(self, prefetch: int) -> Delivery | None:
        if not self._arrived:
            self._work_ahead(prefetch)
            if not self._calls:
                return None
            call = self._calls.popleft()
            reply = self._pool.receive(call)
            self._arrived.extend(zip(call.tickets, reply.results, strict=False))
            self._adapt(reply)
        self._work_ahead(prefetch)
        ticket, result = self._arrived.popleft()
        if isinstance(result, Raised):
            raise result.rebuild()
        return Delivery(ticket, result.rebuild() if isinstance(result, Packed) else result)

    def _work_ahead(self, prefetch: int) -> None:
        while len(self._calls) < max(self._depth, -(-prefetch // self._steps_a_call)):
            needed = not self._calls and not self._arrived
            tickets = self.tickets.take(self._steps_a_call, needed)
            if not tickets:
                return
            self._calls.append(self._pool.send(self._calls_sent % self._pool.count, tickets))
            self._calls_sent += 1

    def _adapt(self, reply: Reply) -> None:
        seconds_a_step = max(reply.seconds / len(reply.results), 1e-6)
        affordable = min(_SECONDS_A_CALL / seconds_a_step, _BYTES_A_CALL / _size(reply.results[0]))
        self._steps_a_call = int(max(min(affordable, 2 * self._steps_a_call, _STEPS_A_CALL), 1))


def _size(result: Any) -> int:
    """Roughly the bytes of one step."""
    if isinstance(result, Packed):
        result = (*result.buffers, result.outline)
    total = 1
    for _, leaf in tree.leaves(result):
        if isinstance(leaf, PerSample):
            total += _size(tuple(leaf.values))
        elif isinstance(leaf, bytes | str):
            total += len(leaf)
        else:
            total += getattr(leaf.images if isinstance(leaf, Unscaled) else leaf, "nbytes", 8)
    return total
