"""Read, transform, collate."""

import itertools
import os
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raydl.buffers import BufferPool
from raydl.columns import Columns, Excerpt, Samples, as_rows
from raydl.failure import Failure, may_pass
from raydl.randomness import key as hashed
from raydl.reading.bad_samples import BadSample, Tolerance, TooManyBadSamples
from raydl.reading.cache import Cache
from raydl.reading.recipe import Recipe
from raydl.reading.rendering import Rendering
from raydl.reading.setup import Setup
from raydl.samplers.ledger import Facts
from raydl.samplers.slicing import Ticket, indices_of, pack, unpack
from raydl.sources.scratch import Scratch
from raydl.sources.storage.retries import Patience
from raydl.timing import timed
from raydl.tree import Tree

_ALL = slice(None)
_MOST_SUBSTITUTES_TRIED = 10_000


class Result(NamedTuple):
    fields: Tree  # None if there are no rows.
    ticket: Ticket | None = None  # Where the rows are not those that were asked for.
    bad: Sequence[BadSample] = ()
    facts: Facts | None = None


class BaseReader(ABC):
    def __init__(self, recipe: Recipe, setup: Setup, buffers: BufferPool) -> None:
        self.scratch = Scratch(recipe.window_steps, Patience.within(setup.timeout))
        # If set, it is told of each sample before work on it, to find one that ends the process.
        self.watch: Callable[[int | None], None] | None = None
        self._recipe = recipe
        self._source: Any = recipe.source
        self._stage = setup.stage
        self._render = Rendering(setup, _open_cache(recipe, setup))
        self._counts: Counter[str] = Counter()
        self._buffers = buffers
        self._tolerance = Tolerance(recipe.max_error_rate)

    @abstractmethod
    def read(self, request: Any) -> Iterator[Result]: ...

    def check_gpu(self) -> None:
        self._render.check_gpu()

    def take_counts(self) -> Mapping[str, float]:
        """What has happened since the last time."""
        counts = {**self.scratch.take_counts(), **self._render.counts, **self._counts}
        if "decode_seconds" in counts and "transform_seconds" in counts:  # One is within the other.
            counts["transform_seconds"] -= counts["decode_seconds"]
        self._render.counts.clear()
        self._counts.clear()
        return counts

    def close(self) -> None:
        self._render.close()
        self.scratch.close()

    @abstractmethod
    def _substitute(self, index: int, key: np.ndarray) -> tuple[int, Tree]:
        """A good, transformed sample to stand in for a bad one."""

    def _finish(self, raw: Samples, keys: np.ndarray, ticket: Ticket) -> tuple[Tree, Ticket]:
        samples = self._watched(ticket.indices, partial(self._transform_rows, raw, keys))
        if not isinstance(samples, Columns) and Failure in set(map(type, samples)):
            samples, ticket = self._replace_bad(samples, keys, ticket)
        samples = self._recipe.with_meta(samples, ticket)
        with timed(self._counts, "collate"):
            return self._recipe.collate(samples, ticket, self._buffers, self._stage), ticket

    def _transform_rows(self, raw: Samples, keys: np.ndarray, rows: slice = _ALL) -> Samples:
        work = partial(
            self._recipe.chain.run, raw if rows is _ALL else raw[rows], keys[rows], self._render
        )
        with timed(self._counts, "transform"):
            return self.scratch.patience.retrying(work, "what a transform needs", may_pass)

    def _watched(self, indices: np.ndarray, work: Callable[[slice], Samples]) -> Samples:
        if self.watch:
            for row, index in enumerate(indices.tolist()):
                self.watch(index)
                work(slice(row, row + 1))
            self.watch(None)
        return work(_ALL)

    def _replace_bad(
        self, samples: list[Any], keys: np.ndarray, ticket: Ticket
    ) -> tuple[list[Any], Ticket]:
        samples, indices, valid = list(samples), ticket.indices.copy(), ticket.valid.copy()
        for row, sample in enumerate(samples):
            if isinstance(sample, Failure):
                index = int(indices[row])
                if valid[row] or self._recipe.max_error_rate is None:  # A filler counts only once.
                    self._tolerance.note(self._source._error(index, sample))
                indices[row], samples[row] = self._substitute(index, keys[row : row + 1])
                valid[row] = False
        return samples, ticket._replace(indices=indices, real=valid)


class Request(NamedTuple):
    tickets: Sequence[Ticket]
    upcoming: np.ndarray  # Indices that storage is already asked for.

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, (pack(self.tickets), self.upcoming)


def _unpacked(packed: tuple[Any, ...], upcoming: np.ndarray) -> Request:
    return Request(unpack(packed), upcoming)


class Reader(BaseReader):
    """Produces the batch of any ticket, and the same one again if asked twice."""

    def read(self, request: Request) -> Iterator[Result]:
        tickets = request.tickets
        keys = self._recipe.sample_keys(tickets)
        indices = indices_of(tickets)
        try:
            for group in filter(len, (indices, request.upcoming)):
                self._source._prepare(group, self.scratch)
            raw = self._read(indices, keys)
        finally:
            self.scratch.end_call(len(tickets))
        bounds = itertools.pairwise(np.cumsum([0, *(len(t.indices) for t in tickets)]).tolist())
        for ticket, (start, stop) in zip(tickets, bounds, strict=True):
            if isinstance(raw, Columns) and self._recipe.is_plain:
                yield Result(Excerpt(raw, start, stop))
                continue
            fields, served = self._finish(raw[start:stop], keys[start:stop], ticket)
            bad = self._tolerance.take_notes()
            self._tolerance.judge(stop - start)
            yield Result(fields, None if served is ticket else served, bad)

    def _read(self, indices: np.ndarray, keys: np.ndarray) -> Samples:
        with timed(self._counts, "read"):
            return self._watched(
                indices, lambda rows: self._source._read(indices[rows], keys[rows], self.scratch)
            )

    def _substitute(self, index: int, key: np.ndarray) -> tuple[int, Tree]:
        for distance in range(1, min(len(self._source), _MOST_SUBSTITUTES_TRIED) + 1):
            other = (index + distance) % len(self._source)
            raw = self._read(np.array([other]), key)
            (sample,) = as_rows(
                self._watched(np.array([other]), partial(self._transform_rows, raw, key))
            )
            if not isinstance(sample, Failure):
                return other, sample
        raise TooManyBadSamples(
            f"No good sample follows sample {index} within {distance}, so nothing can replace "
            f"it. {self._source._error(other, sample)}"
        )


def _open_cache(recipe: Recipe, setup: Setup) -> Cache | None:
    """Loaders of one source share it, unless another installation's decoders would fill it."""
    if not setup.cache_bytes:
        return None
    name = hashed(repr(recipe.source), recipe.source._fingerprint(), sys.prefix, os.geteuid())
    return Cache(f"{name:016x}", setup.cache_bytes)
