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

from raydl.core.bad_samples import BadSample, ErrorBudget, TooManyBadSamples
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, Excerpt, Samples, as_rows
from raydl.core.failure import Failure, is_transient
from raydl.core.randomness import key as hashed
from raydl.core.timing import timed
from raydl.core.tree import Tree
from raydl.imaging.cache import Cache
from raydl.imaging.renderer import Renderer
from raydl.order.progress import Facts
from raydl.order.slicing import Ticket, indices_of, pack, unpack
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.setup import ReaderConfig
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy

_ALL = slice(None)
_MOST_SUBSTITUTES_TRIED = 10_000


class Result(NamedTuple):
    fields: Tree  # None if there are no rows.
    ticket: Ticket | None = None  # Where the rows are not those that were asked for.
    bad: Sequence[BadSample] = ()
    facts: Facts | None = None


class BaseReader(ABC):
    def __init__(self, pipeline: Pipeline, setup: ReaderConfig, buffers: BufferPool) -> None:
        self.context = ReadContext(pipeline.window_steps, RetryPolicy.within(setup.timeout))
        # If set, it is told of each sample before work on it, to find one that ends the process.
        self.watch: Callable[[int | None], None] | None = None
        self._pipeline = pipeline
        self._source: Any = pipeline.source
        self._stage = setup.stage
        self._render = Renderer(setup, _open_cache(pipeline, setup))
        self._counts: Counter[str] = Counter()
        self._buffers = buffers
        self._errors = ErrorBudget(pipeline.max_error_rate)

    @abstractmethod
    def read(self, request: Any) -> Iterator[Result]: ...

    def check_gpu(self) -> None:
        self._render.check_gpu()

    def take_counts(self) -> Mapping[str, float]:
        """What has happened since the last time."""
        counts = {**self.context.take_counts(), **self._render.counts, **self._counts}
        if "decode_seconds" in counts and "transform_seconds" in counts:  # One is within the other.
            counts["transform_seconds"] -= counts["decode_seconds"]
        self._render.counts.clear()
        self._counts.clear()
        return counts

    def close(self) -> None:
        self._render.close()
        self.context.close()

    @abstractmethod
    def _substitute(self, index: int, key: np.ndarray) -> tuple[int, Tree]:
        """A good, transformed sample to stand in for a bad one."""

    def _finish(self, raw: Samples, keys: np.ndarray, ticket: Ticket) -> tuple[Tree, Ticket]:
        samples = self._watched(ticket.indices, partial(self._transform_rows, raw, keys))
        if not isinstance(samples, Columns) and Failure in set(map(type, samples)):
            samples, ticket = self._replace_bad(samples, keys, ticket)
        samples = self._pipeline.with_meta(samples, ticket)
        with timed(self._counts, "collate"):
            return self._pipeline.collate(samples, ticket, self._buffers, self._stage), ticket

    def _transform_rows(self, raw: Samples, keys: np.ndarray, rows: slice = _ALL) -> Samples:
        work = partial(
            self._pipeline.chain.run, raw if rows is _ALL else raw[rows], keys[rows], self._render
        )
        with timed(self._counts, "transform"):
            return self.context.retries.retrying(work, "what a transform needs", is_transient)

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
                if (
                    valid[row] or self._pipeline.max_error_rate is None
                ):  # A filler counts only once.
                    self._errors.note(self._source._error(index, sample))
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
        keys = self._pipeline.sample_keys(tickets)
        indices = indices_of(tickets)
        try:
            for group in filter(len, (indices, request.upcoming)):
                self._source._prepare(group, self.context)
            raw = self._read(indices, keys)
        finally:
            self.context.end_call(len(tickets))
        bounds = itertools.pairwise(np.cumsum([0, *(len(t.indices) for t in tickets)]).tolist())
        for ticket, (start, stop) in zip(tickets, bounds, strict=True):
            if isinstance(raw, Columns) and self._pipeline.is_plain:
                yield Result(Excerpt(raw, start, stop))
                continue
            fields, served = self._finish(raw[start:stop], keys[start:stop], ticket)
            bad = self._errors.take_notes()
            self._errors.judge(stop - start)
            yield Result(fields, None if served is ticket else served, bad)

    def _read(self, indices: np.ndarray, keys: np.ndarray) -> Samples:
        with timed(self._counts, "read"):
            return self._watched(
                indices, lambda rows: self._source._read(indices[rows], keys[rows], self.context)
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


def _open_cache(pipeline: Pipeline, setup: ReaderConfig) -> Cache | None:
    """Loaders of one source share it, unless another installation's decoders would fill it."""
    if not setup.cache_bytes:
        return None
    name = hashed(repr(pipeline.source), pipeline.source._fingerprint(), sys.prefix, os.geteuid())
    return Cache(f"{name:016x}", setup.cache_bytes)
