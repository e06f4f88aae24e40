"""The feed that keeps reader actors working ahead, and delivers their batches in order."""

from collections import deque
from typing import Any

from raydl import tree
from raydl.buffers import BufferPool
from raydl.collate.results import Unscaled
from raydl.columns import Jagged, PerSample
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
    """Readers take turns with groups of steps. Where there are lanes, all work on each group."""

    def __init__(self, assignment: Assignment) -> None:
        cluster.connect()
        self._pool = ReaderPool(assignment)
        super().__init__(assignment)
        self._session = cluster.session()
        self._recipe = assignment.recipe
        self._buffers = BufferPool(2)
        self._turns = 1 if self._pool.cuts else self._pool.count
        self._depth = self._turns * assignment.readers.prefetch
        self._planned: deque[list[Ticket]] = deque()
        self._sent: deque[tuple[list[Ticket], list[Call]]] = deque()
        self._arrived: deque[tuple[Ticket, list[Any]]] = deque()
        self._steps_a_call = 1
        self._groups_sent = 0

    def close(self) -> None:
        super().close()
        self._forget()
        self._pool.close()

    def _seek(self, at: Position, part: Slice) -> None:
        super()._seek(at, part)
        self._forget()

    def _forget(self) -> None:
        for queue in (self._planned, self._sent, self._arrived):
            queue.clear()

    def _next(self, prefetch: int) -> Delivery | None:
        if not self._arrived:
            self._work_ahead(prefetch)
            if not self._sent:
                return None
            self._receive(*self._sent.popleft())
        self._work_ahead(prefetch)
        ticket, pieces = self._arrived.popleft()
        for piece in pieces:
            if isinstance(piece, Raised):
                raise piece.rebuild()
        pieces = [piece.rebuild() if isinstance(piece, Packed) else piece for piece in pieces]
        if self._pool.cuts:
            return Delivery(ticket, self._recipe.join(pieces, ticket, self._buffers))
        return Delivery(ticket, pieces[0])

    def _work_ahead(self, prefetch: int) -> None:
        while len(self._sent) < max(self._depth, -(-prefetch // self._steps_a_call)):
            # One round further, so that each reader can be told what its next call will need.
            while len(self._planned) <= self._turns:
                needed = not (self._planned or self._sent or self._arrived)
                if not (tickets := self.tickets.take(self._steps_a_call, needed)):
                    break
                self._planned.append(tickets)
            if not self._planned:
                return
            upcoming = self._planned[self._turns] if len(self._planned) > self._turns else []
            self._send(self._planned.popleft(), upcoming)

    def _send(self, tickets: list[Ticket], upcoming: list[Ticket]) -> None:
        pool = self._pool
        if pool.cuts:
            shares = [
                (n, pool.pieces(tickets, n), pool.pieces(upcoming, n)) for n in range(pool.count)
            ]
        else:
            shares = [(self._groups_sent % pool.count, tickets, upcoming)]
        self._sent.append((tickets, [pool.send(*share) for share in shares if share[1]]))
        self._groups_sent += 1

    def _receive(self, tickets: list[Ticket], calls: list[Call]) -> None:
        pieces: dict[Position, list[Any]] = {ticket.at: [] for ticket in tickets}
        replies = [self._pool.receive(call) for call in calls]
        for call, reply in zip(calls, replies, strict=True):
            self.counts.update(reply.counts)
            for ticket, result in zip(call.tickets, reply.results, strict=False):
                pieces[ticket.at].append(result)
        self._arrived.extend((ticket, pieces[ticket.at]) for ticket in tickets)
        self._adapt(replies[0])

    def _adapt(self, reply: Reply) -> None:
        seconds_a_step = max(reply.seconds / len(reply.results), 1e-6)
        affordable = min(_SECONDS_A_CALL / seconds_a_step, _BYTES_A_CALL / _size(reply.results[0]))
        # By halves and doubles, since one call may have paid for the chunks of many.
        near = min(max(affordable, self._steps_a_call / 2), 2 * self._steps_a_call)
        self._steps_a_call = int(max(min(near, _STEPS_A_CALL), 1))


def _size(result: Any) -> int:
    """Roughly the bytes of one step."""
    total = 1
    for _, leaf in tree.leaves(result):
        if isinstance(leaf, Packed):
            total += _size((*leaf.buffers, leaf.outline))
        elif isinstance(leaf, PerSample):
            total += len(leaf) * _size(leaf.values[0])
        elif isinstance(leaf, Jagged | Unscaled):
            total += (leaf.values if isinstance(leaf, Jagged) else leaf.images).nbytes
        else:
            total += len(leaf) if isinstance(leaf, bytes | str) else getattr(leaf, "nbytes", 8)
    return total
