"""Read, transform, collate."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from raydl.buffers import BufferPool
from raydl.collate.collation import Stage
from raydl.columns import Columns, Samples
from raydl.failure import Failure
from raydl.reading.recipe import Recipe
from raydl.reading.rendering import Rendering
from raydl.samplers.slicing import Ticket
from raydl.sources.scratch import Scratch
from raydl.tree import Tree

_IDLE_BUFFERS = 16


class Reader:
    """Produces the batch of any ticket, and the same one again if asked twice."""

    def __init__(self, recipe: Recipe, threads: int, stage: Stage = "whole") -> None:
        self._recipe = recipe
        self._stage = stage
        self._render = Rendering(threads)
        self._buffers = BufferPool(_IDLE_BUFFERS)
        self.scratch = Scratch(recipe.window_steps)

    def read(self, tickets: Sequence[Ticket], upcoming: Sequence[Ticket] = ()) -> Iterator[Tree]:
        """A batch for each ticket. Meanwhile, storage is already asked for the `upcoming` ones."""
        source = self._recipe.source
        keys = [self._recipe.sample_keys(ticket) for ticket in tickets]
        try:
            for group in filter(None, (tickets, upcoming)):
                source._prepare(_indices(group), self.scratch)
            raw = source._read(_indices(tickets), np.concatenate(keys), self.scratch)
        finally:
            self.scratch.end_call(len(tickets))
        bounds = itertools.pairwise(np.cumsum([0, *map(len, keys)]).tolist())
        for ticket, own_keys, (start, stop) in zip(tickets, keys, bounds, strict=True):
            samples = self._transform(raw[start:stop], own_keys, ticket)
            yield self._recipe.collate(samples, ticket, self._buffers, self._stage)

    def close(self) -> None:
        self._render.close()
        self.scratch.close()

    def _transform(self, raw: Samples, keys: np.ndarray, ticket: Ticket) -> Samples:
        samples = self._recipe.chain.run(raw, keys, self._render)
        if not isinstance(samples, Columns):
            for index, sample in zip(ticket.indices.tolist(), samples, strict=True):
                if isinstance(sample, Failure):
                    raise self._recipe.source._error(index, sample)
        return self._recipe.with_meta(samples, ticket)


def _indices(tickets: Sequence[Ticket]) -> np.ndarray:
    return np.concatenate([ticket.indices for ticket in tickets])
