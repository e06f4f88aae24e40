"""Everything that decides what a ticket's batch holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.batching.collation import Collation, Stage
from raydl.batching.stacking import Mismatch, widen_integers
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, Excerpt, Samples, join_plain
from raydl.core.failure import Failure
from raydl.core.randomness import derive, key
from raydl.core.tree import Tree
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.errors import ArgumentError
from raydl.order.slicing import Ticket
from raydl.runtime.chain import Chain
from raydl.sources.stream import Stream


@dataclass(frozen=True)
class Pipeline:
    source: Any  # A `Source` or a `Stream`.
    chain: Chain
    collation: Collation
    seed: int
    meta: tuple[str, ...]
    window_steps: int | None  # Under `Blocks`: a chunk not touched for this long is done with.
    max_error_rate: float | None  # None if a bad sample is an error.

    @property
    def is_stream(self) -> bool:
        return isinstance(self.source, Stream)

    @property
    def is_plain(self) -> bool:
        """Whether a table's rows are its batch, as they are."""
        return not (self.chain.steps or self.meta) and self.collation.is_default

    @property
    def suits_a_gpu(self) -> bool:
        """Whether there are images to decode, which could stay on a GPU from then on."""
        decoded = self.chain.decoded_for_good()
        return bool(decoded) and all(map(self.collation.only_stacks, decoded))

    def check(self) -> None:
        """Refuse steps that do not fit the source's samples, before any batch is read."""
        if not (self.chain.steps or self.meta or self.collation.names_fields):
            return
        fields = self.source._schema()
        if fields is not None:
            fields = self.chain.check(fields, self.source._example)
        if fields is None:
            return
        self.collation.check(fields)
        if isinstance(fields, dict) and (taken := [name for name in self.meta if name in fields]):
            raise ArgumentError(f"meta would overwrite the samples' own field {taken[0]!r}.")

    def sample_keys(self, tickets: Sequence[Ticket]) -> np.ndarray:
        """The root of each row's random values. Nothing about ranks or readers goes into it."""
        rows = [len(ticket.positions) for ticket in tickets]
        epochs = [ticket.at.epoch for ticket in tickets]
        roots = {epoch: key("sample", self.seed, epoch) for epoch in set(epochs)}
        if tickets[0].began is None:
            steps = np.repeat([ticket.at.step for ticket in tickets], rows)
        else:
            steps = np.concatenate([ticket.began for ticket in tickets if ticket.began is not None])
        by_step = derive(np.repeat(np.array([roots[e] for e in epochs], np.uint64), rows), steps)
        return derive(by_step, np.concatenate([ticket.positions for ticket in tickets]))

    def attributes(self, ticket: Ticket) -> dict[str, Any]:
        """The attributes of a `Batch`, in NumPy."""
        return {
            "indices": None if self.is_stream else ticket.indices.copy(),
            "valid": ticket.valid.copy(),
            "first": ticket.first,
            "global_size": ticket.global_size,
            "epoch": ticket.at.epoch,
            "step": ticket.at.step,
            "seed": key("batch", self.seed, *ticket.at) >> 32,
        }

    def with_meta(self, samples: Samples, ticket: Ticket) -> Samples:
        """Add the attributes that are delivered as fields too, with a value for each row."""
        if not self.meta:
            return samples
        attributes = self.attributes(ticket)
        columns = {name: np.full(len(samples), attributes[name]) for name in self.meta}
        if isinstance(samples, Columns):
            return Columns(_with_fields(samples.fields, columns), len(samples))
        return [
            _with_fields(sample, {name: column[row] for name, column in columns.items()})
            for row, sample in enumerate(samples)
        ]

    def collate(self, samples: Samples, ticket: Ticket, pool: BufferPool, stage: Stage) -> Tree:
        if self.collation.function and stage != "piece":
            with borrowed_globals():
                seed_globals(key("collate", self.seed, *ticket.at, ticket.positions[0]))
                return self.collation(samples, pool, stage)
        try:
            return self.collation(samples, pool, stage)
        except Mismatch as error:
            sample = self.source._error(int(ticket.indices[error.item]), Failure(error))
            where = f" ({sample.file})" if sample.file else ""
            raise ArgumentError(
                f"Cannot make a batch: sample {sample.index}{where} {error.problem}"
            ) from None

    def join(self, pieces: list[Tree], ticket: Ticket, pool: BufferPool) -> Tree:
        """The batch whose rows one or several readers have left for the consumer to collate."""
        if (plain := join_plain(pieces)) is not None:
            return {name: widen_integers(array) for name, array in plain.items()}
        pieces = [p.rows().fields if isinstance(p, Excerpt) else p for p in pieces]
        samples = self.collation.join(pieces, len(ticket.positions), pool)
        return self.collate(samples, ticket, pool, "joined")


def _with_fields(sample: Tree, fields: dict[str, Any]) -> Tree:
    return {**sample, **fields} if isinstance(sample, dict) else (*sample, *fields.values())
