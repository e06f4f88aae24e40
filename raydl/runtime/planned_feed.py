"""The feed of an indexed source, whose steps the sampler has planned."""

from collections import deque

from raydl.core import arguments
from raydl.order.plan import Position
from raydl.order.slicing import Slice, Ticket, indices_of
from raydl.runtime.pools.base import ray_session
from raydl.runtime.prefetcher import Delivery, Feed, Group
from raydl.runtime.reader import Request, Result
from raydl.runtime.spec import ShardSpec
from raydl.runtime.tickets import Tickets


class PlannedFeed(Feed):
    def __init__(self, spec: ShardSpec) -> None:
        super().__init__(spec)
        self.tickets = Tickets(spec)
        if spec.coordinator:
            from raydl.runtime.coordinator import CoordinatedTickets

            self.tickets = CoordinatedTickets(spec, spec.coordinator)
            self._session = ray_session()
        self._planned: deque[list[Ticket]] = deque()
        self._groups_sent = 0

    def close(self) -> None:
        super().close()
        del self.tickets  # And with it this feed's hold on the coordinator.

    def _seek(self, at: Position, part: Slice) -> None:
        self._planned.clear()
        self.tickets.seek(at, part)

    def _send_next(self, needed: bool) -> Group | None:
        # One round further, so that each reader can be told what its next call will need.
        while len(self._planned) <= self._turns:
            tickets = self.tickets.take(self._steps_a_call, needed and not self._planned)
            if not tickets:
                break
            self._planned.append(tickets)
        if not self._planned:
            return None
        upcoming = self._planned[self._turns] if len(self._planned) > self._turns else []
        if self.pool.cuts:  # A few steps show which chunks the lanes will need.
            upcoming = upcoming[::-16]
        tickets = self._planned.popleft()
        self._groups_sent += 1
        readers = range(self.pool.count) if self.pool.cuts else [self._groups_sent % self._turns]
        calls = []
        for reader in readers:
            if own := self._pieces(tickets, reader):
                later = indices_of([*self._pieces(upcoming, reader).values()])
                request = Request([*own.values()], later)
                calls.append((self.pool.send(reader, request), list(own)))
        return Group(tickets, list(calls))

    def _deliver(self, step: Ticket, results: dict[int, Result]) -> Delivery:
        tickets = [each.ticket or self._pieces([step], n)[0] for n, each in results.items()]
        bad = [sample for result in results.values() for sample in result.bad]
        return self._joined(tickets, list(results.values()), bad)

    def _describe(self, step: Ticket) -> str:
        file = self._spec.pipeline.source._file(int(step.indices[0]))
        samples = arguments.listed(step.indices.tolist(), 4) + (
            f"; the first in {file}" if file else ""
        )
        epoch, number = step.at
        return f"epoch {epoch}, step {number} of rank {self._spec.rank} (samples {samples})"

    def _pieces(self, tickets: list[Ticket], reader: int) -> dict[int, Ticket]:
        """A reader's rows of each ticket, by the ticket's number. A short step may leave none."""
        cuts = self.pool.cuts
        if not cuts:
            return dict(enumerate(tickets))
        pieces = (
            ticket.rows(
                *(cut * len(ticket.positions) // cuts[-1] for cut in cuts[reader : reader + 2])
            )
            for ticket in tickets
        )
        return {number: piece for number, piece in enumerate(pieces) if len(piece.positions)}
