"""A shard's reader actors."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayActorError

from raydl.errors import RaydlError
from raydl.runtime import cluster, waiting
from raydl.runtime.assignment import Assignment
from raydl.runtime.reader_actor import ReaderActor, Reply
from raydl.samplers import lanes
from raydl.samplers.slicing import Ticket


@dataclass
class Call:
    reader: int
    tickets: list[Ticket]
    ref: Any


class ReaderPool:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        cores = max(cluster.cores_here() // assignment.shards_on_node, 1)
        self.count, self.threads = assignment.readers._layout(cores)
        self.cuts: list[int] = []  # Between the readers' rows, where they divide each step.
        part = assignment.part
        if part.lanes:
            cuts = lanes.divide(
                part.positions(part.batch_size), part.batch_size, part.lanes, self.count
            )
            self.count, self.threads = replace(assignment.readers, per_shard=len(cuts) - 1)._layout(
                cores
            )
            self.cuts = cuts if self.count > 1 else []
        # Through the object store, the readers of a node share the source's arrays.
        self._recipe = ray.put(assignment.recipe)
        self._actors = [self._start() for _ in range(self.count)]
        self.close = weakref.finalize(self, _kill, self._actors, cluster.session())
        self.close.atexit = False

    def pieces(self, tickets: list[Ticket], reader: int) -> list[Ticket]:
        """A reader's rows of each ticket. In a short step it may have none."""
        start, stop, full = self.cuts[reader], self.cuts[reader + 1], self.cuts[-1]
        cut = (
            t.rows(start * len(t.positions) // full, stop * len(t.positions) // full)
            for t in tickets
        )
        return [piece for piece in cut if len(piece.positions)]

    def send(self, reader: int, tickets: list[Ticket], upcoming: list[Ticket]) -> Call:
        return Call(reader, tickets, self._actors[reader].read.remote(tickets, upcoming))

    def receive(self, call: Call) -> Reply:
        timeout = self._assignment.readers.timeout
        try:
            return waiting.get(call.ref, timeout, lambda: self._explain(call))
        except RayActorError as error:
            raise RaydlError(f"Lost the reader of {self._describe(call)}.") from error

    def _start(self) -> Any:
        options = cluster.reader_options(self._assignment.readers)
        stage = "piece" if self.cuts else "whole"
        return ReaderActor.options(**options).remote(self._recipe, self.threads, stage)

    def _describe(self, call: Call) -> str:
        epoch, step = call.tickets[0].at
        return f"epoch {epoch}, step {step} of rank {self._assignment.rank}"

    def _explain(self, call: Call) -> str:
        return (
            f"{self._describe(call)} from reader {call.reader}. Readers(per_shard=0) reads in "
            "this process, where a debugger shows what is slow."
        )


def _kill(actors: list[Any], session: tuple[str, str] | None) -> None:
    if cluster.session() == session:
        for actor in actors:
            ray.kill(actor)
    actors.clear()
