"""A feed produces the batch at any position, and keeps its readers working on those that follow.

Everything under way can be thrown away and asked for again. That is how it seeks, and how it
recovers from a dead reader, an error or Ctrl-C.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydl.batching.results import DeviceImages, Unscaled, Untouched
from raydl.core import tree
from raydl.core.bad_samples import BadSample
from raydl.core.buffers import BufferPool
from raydl.core.columns import Excerpt, Jagged, PerSample
from raydl.core.failure import Failure
from raydl.core.tree import Tree
from raydl.errors import RaydlError
from raydl.order.plan import Position
from raydl.order.slicing import Slice, Ticket
from raydl.runtime.pools.base import Call, ReaderLost, Reply, ray_session
from raydl.runtime.pools.opening import open_pool
from raydl.runtime.reader import Result
from raydl.runtime.spec import ShardSpec

# An actor call costs about a millisecond, so cheap steps travel together, up to these limits.
_SECONDS_A_CALL = 0.05
_BYTES_A_CALL = 8 << 20
_STEPS_A_CALL = 128
_DEATHS_BEFORE_WATCHING = 2
_MOST_DEATHS_A_STEP = 12


class Delivery(NamedTuple):
    ticket: Ticket
    fields: Tree
    bad: Sequence[BadSample]


class Group(NamedTuple):
    """Consecutive steps, and the calls that produce them, each with the steps it has rows of."""

    steps: list[Any]
    calls: list[tuple[Call, Sequence[int]]]


class Feed(ABC):
    def __init__(self, spec: ShardSpec) -> None:
        self.counts: Counter[str] = Counter()
        self._spec = spec
        self.pool = open_pool(spec)
        self._session = ray_session() if self.pool.works_ahead else None
        # Readers take turns with groups of steps. Where there are lanes, all work on each group.
        self._turns = 1 if self.pool.cuts else self.pool.count
        self._buffers = BufferPool(2)
        self._expected: tuple[Position, Slice] | None = None
        self._sent: deque[Group] = deque()
        self._arrived: deque[tuple[Any, dict[int, Any]]] = deque()
        self._steps_a_call = 1

    def is_alive(self) -> bool:
        """False once the Ray that its actors ran on was shut down."""
        return self._session is None or self._session == ray_session()

    def take(self, at: Position, part: Slice, prefetch: int = 0) -> Delivery | None:
        """The batch at a position, or `None` if its epoch has no such step."""
        expected, self._expected = self._expected, None
        suspects: list[int | None] = []
        while True:
            self.pool.watching = len(suspects) >= _DEATHS_BEFORE_WATCHING
            if suspects or expected != (at, part):
                self._sent.clear()
                self._arrived.clear()
                self.pool.forget_calls()
                self._seek(at, part)
            try:
                delivery = self._next(prefetch)
                break
            except ReaderLost as lost:
                self.counts["restarts"] += 1
                self._steps_a_call = 1
                suspects.append(lost.suspect)
                self._give_up_if_hopeless(suspects, at, str(lost))
        if delivery:
            self._expected = (delivery.ticket.after, part)
        return delivery

    def close(self) -> None:
        self._sent.clear()
        self._arrived.clear()
        self.pool.close()

    @abstractmethod
    def _seek(self, at: Position, part: Slice) -> None: ...

    @abstractmethod
    def _send_next(self, needed: bool) -> Group | None:
        """Ask the readers for the next steps, if there are any to ask for."""

    @abstractmethod
    def _deliver(self, step: Any, results: dict[int, Result]) -> Delivery | None:
        """A step's batch, from what each reader made of it."""

    @abstractmethod
    def _describe(self, step: Any) -> str: ...

    def _next(self, prefetch: int) -> Delivery | None:
        if not self._arrived:
            if not self._sent and (first := self._send_next(needed=True)):
                self._sent.append(first)
            if not self._sent:
                return None
            self._work_ahead(prefetch)
            self._receive(self._sent.popleft())
        self._work_ahead(prefetch)
        step, results = self._arrived.popleft()
        for reader in list(results):
            if isinstance(results[reader], BaseException):
                raise results.pop(reader)  # Not kept in this frame, which its traceback holds.
        return self._deliver(step, results)

    def _work_ahead(self, prefetch: int) -> None:
        if not self.pool.works_ahead or self.pool.watching:
            return
        wanted = max(self._turns * self._spec.readers.prefetch, -(-prefetch // self._steps_a_call))
        while len(self._sent) < min(wanted, self._turns * self.pool.most_ahead):
            if not (group := self._send_next(needed=False)):
                return
            self._sent.append(group)

    def _receive(self, group: Group) -> None:
        results: list[dict[int, Any]] = [{} for _ in group.steps]
        for call, steps in group.calls:
            reply = self.pool.receive(call, lambda: self._describe(group.steps[0]))
            self.counts.update(reply.counts)
            for step, result in zip(steps, reply.results, strict=False):
                results[step][call.reader] = result
        self._arrived.extend(zip(group.steps, results, strict=True))
        if self.pool.works_ahead and isinstance(reply.results[0], Result):
            self._adapt(reply, _size(reply.results[0].fields))

    def _adapt(self, reply: Reply, bytes_a_step: int) -> None:
        seconds_a_step = max(reply.seconds / len(reply.results), 1e-6)
        affordable = min(_SECONDS_A_CALL / seconds_a_step, _BYTES_A_CALL / bytes_a_step)
        # By halves and doubles, since one call may have paid for the chunks of many.
        near = min(max(affordable, self._steps_a_call / 2), 2 * self._steps_a_call)
        self._steps_a_call = int(max(min(near, _STEPS_A_CALL), 1))

    def _joined(
        self, tickets: list[Ticket], results: list[Result], bad: Sequence[BadSample]
    ) -> Delivery:
        ticket, pieces = tickets[0], [result.fields for result in results]
        if len(tickets) > 1:
            rows = [(each.indices, each.positions, each.valid) for each in tickets]
            indices, positions, real = map(np.concatenate, zip(*rows, strict=True))
            ticket = ticket._replace(indices=indices, positions=positions, real=real)
        if self.pool.cuts or isinstance(pieces[0], Excerpt):
            return Delivery(ticket, self._spec.pipeline.join(pieces, ticket, self._buffers), bad)
        return Delivery(ticket, pieces[0], bad)

    def _give_up_if_hopeless(self, suspects: list[int | None], at: Position, reason: str) -> None:
        if suspects[-1] is not None and suspects[-1] == suspects[-2]:
            crash = RaydlError(
                "it ends its reader's process every time, by a crash or for lack of memory"
            )
            raise self._spec.pipeline.source._error(suspects[-1], Failure(crash)) from None
        if len(suspects) == _MOST_DEATHS_A_STEP:
            raise RaydlError(
                f"Readers died {len(suspects)} times at epoch {at.epoch}, step {at.step}, and no "
                f"one sample is to blame. They may lack memory. The last time: {reason}"
            ) from None


def _size(fields: Any) -> int:
    """Roughly the bytes of one step."""
    if isinstance(fields, Excerpt):
        return _size(fields.rows().fields)
    total = 1
    for _, leaf in tree.leaves(fields):
        if isinstance(leaf, Untouched):
            total += leaf.size
        elif isinstance(leaf, PerSample):
            total += len(leaf) * _size(leaf.values[0])
        elif isinstance(leaf, Jagged | Unscaled | DeviceImages):
            total += (leaf.values if isinstance(leaf, Jagged) else leaf.images).nbytes
        else:
            total += len(leaf) if isinstance(leaf, bytes | str) else getattr(leaf, "nbytes", 8)
    return total
