"""A feed produces the batch at any position. It is fast when asked for them in order."""

import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple

from raydl.reading.reader import Reader
from raydl.runtime.assignment import Assignment
from raydl.runtime.tickets import Tickets
from raydl.samplers.plan import Position
from raydl.samplers.slicing import Slice, Ticket
from raydl.tree import Tree


class Delivery(NamedTuple):
    ticket: Ticket
    fields: Tree


class Feed(ABC):
    def __init__(self, assignment: Assignment) -> None:
        self._expected: tuple[Position, Slice] | None = None
        self._session: tuple[str, str] | None = None
        self.counts: Counter[str] = Counter()
        self.tickets = Tickets(assignment)
        if assignment.coordinator:
            from raydl.runtime import cluster
            from raydl.runtime.coordinator import CoordinatedTickets

            cluster.connect()
            self.tickets = CoordinatedTickets(assignment, assignment.coordinator)
            self._session = cluster.session()

    def is_alive(self) -> bool:
        """False once the Ray that its actors ran on was shut down."""
        return self._session is None or self._session == ray_session()

    def take(self, at: Position, part: Slice, prefetch: int = 0) -> Delivery | None:
        """The batch at a position, or `None` if its epoch has no such step."""
        # If this call is interrupted or fails, the next one starts afresh.
        expected, self._expected = self._expected, None
        if expected != (at, part):
            self._seek(at, part)
        delivery = self._next(prefetch)
        if delivery:
            self._expected = (delivery.ticket.after, part)
        return delivery

    def close(self) -> None:
        del self.tickets

    def _seek(self, at: Position, part: Slice) -> None:
        self.tickets.seek(at, part)

    @abstractmethod
    def _next(self, prefetch: int) -> Delivery | None: ...


class InProcessFeed(Feed):
    """Reads each batch when it is asked for, in the caller's process."""

    def __init__(self, assignment: Assignment) -> None:
        super().__init__(assignment)
        cores = max(len(os.sched_getaffinity(0)) // assignment.shards_on_node, 1)
        self._reader = Reader(assignment.recipe, assignment.readers.threads or cores)

    def close(self) -> None:
        super().close()
        self._reader.close()

    def _next(self, prefetch: int) -> Delivery | None:
        for ticket in self.tickets.take(1, needed=True):
            (fields,) = self._reader.read([ticket], self.tickets.peek())
            self.counts.update(self._reader.scratch.fetcher.take_counts())
            return Delivery(ticket, fields)
        return None


def open_feed(assignment: Assignment) -> Feed:
    if assignment.readers.per_shard == 0 or not (assignment.may_start_ray or ray_session()):
        return InProcessFeed(assignment)
    from raydl.runtime.actor_feed import ActorFeed

    return ActorFeed(assignment)


def ray_session() -> tuple[str, str] | None:
    if "ray" not in sys.modules:
        return None
    from raydl.runtime import cluster

    return cluster.session()
