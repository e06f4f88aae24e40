"""The heart of a shard and of `iter(loader)`: passes over a feed, and the position between them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from raydl import arguments
from raydl.errors import RaydlError, warn
from raydl.runtime.arrival import Arrival
from raydl.runtime.assignment import Assignment
from raydl.runtime.cursor import Cursor
from raydl.runtime.feed import Feed, open_feed
from raydl.samplers.plan import Position, known_length
from raydl.samplers.slicing import Slice
from raydl.tree import Tree

T = TypeVar("T")
Convert = Callable[[Tree, dict[str, Any]], T]


@dataclass
class Figures:
    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0


class Consumer:
    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        self.cursor = Cursor(assignment.order.is_endless)
        self.arrival = Arrival()
        self.figures = Figures()
        self._feed: Feed | None = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feed": None}

    def num_steps(self, drop_last: bool = False) -> int:
        part = self._part(drop_last)
        epoch = self.cursor.next_pass_epoch()
        return known_length(self.assignment.order.num_steps(epoch, part.last_batch == "drop"))

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(arguments.integer("epoch", epoch))

    def one_pass(
        self, convert: Convert[T], drop_last: bool = False, prefetch: int = 0
    ) -> Iterator[T]:
        part = self._part(drop_last)
        at = self.cursor.begin_pass()
        this_pass, epoch = self.cursor.passes, at.epoch
        while at.epoch == epoch:
            if self.cursor.passes != this_pass:
                raise RaydlError(
                    "This pass is over: a newer one began, or a state was loaded. For two passes "
                    "at once, take a loader.iterator() for each."
                )
            started = time.perf_counter()
            delivery = self._live_feed().take(at, part, prefetch)
            if delivery is None:
                self.cursor.position = Position(epoch + 1, 0)
                return
            ticket = delivery.ticket
            attributes = self.assignment.recipe.attributes(ticket)
            if part.last_batch == "partial" and ticket.positions[0] >= ticket.global_size:
                self._warn_of_filler(ticket.global_size)
            self.figures.samples += int(attributes["valid"].sum())
            # In a list, so that a paused generator holds neither the batch nor its raw form.
            ready = [convert(delivery.fields, attributes)]
            del delivery
            self.figures.batches += 1
            self.figures.wait_seconds += time.perf_counter() - started
            at = self.cursor.position = ticket.after
            yield ready.pop()

    def peek(self, convert: Convert[T]) -> T | None:
        """The run's first batch. The position does not move."""
        delivery = self._live_feed().take(Position(0, 0), self.assignment.part)
        if delivery is None:
            return None
        return convert(delivery.fields, self.assignment.recipe.attributes(delivery.ticket))

    def stats(self) -> str:
        figures = self.figures
        return (
            f"Rank {self.assignment.rank} of {self.assignment.world_size}: {figures.batches:,} "
            f"batches, {figures.samples:,} samples, {figures.wait_seconds:.1f} s spent waiting."
        )

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def close(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()

    def _live_feed(self) -> Feed:
        if self._feed is None or not self._feed.is_alive():
            self.close()
            self._feed = open_feed(self.assignment)
        return self._feed

    def _part(self, drop_last: bool) -> Slice:
        part = self.assignment.part
        return replace(part, last_batch="drop") if drop_last else part

    def _warn_of_filler(self, rows: int) -> None:
        self.warn_once(
            "filler",
            f"A global batch of {rows} leaves no sample for rank {self.assignment.rank}, which "
            'gets a filler. Mask it with batch.valid, or set last_batch="drop".',
        )
