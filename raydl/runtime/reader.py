"""A reader: rows, transform, collate. It is the same in an actor and in the caller's process."""

import copy
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from raydl.batching.deferring import deferring
from raydl.core import changes
from raydl.core.bad_samples import BadSample, ErrorBudget
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure, is_transient
from raydl.core.randomness import key as hashed
from raydl.core.timing import timed
from raydl.data.base import Data, IndexedData
from raydl.errors import PathError, TooManyBadSamples
from raydl.imaging.cache.store import Cache
from raydl.imaging.renderer import Renderer, cpu_backend
from raydl.imaging.stacks import Stacks
from raydl.order.base import Request
from raydl.order.step_rows import StepRows
from raydl.readers import cache_bytes, is_spread
from raydl.runtime import sample_rates
from raydl.runtime.cached_data import CachedData
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.session import ray_session
from raydl.runtime.spec import ReaderConfig
from raydl.storage.context import ReadContext
from raydl.storage.lazy_file import Opener
from raydl.storage.retries import RetryPolicy
from raydl.storage.versions import Versions
from raydl.streams.sync.progress import Progress
from raydl.transforms.internal.context import SamplePlace


@dataclass
class Reply:
    """What a reader has made of the steps of one request."""

    rows: StepRows | None = None
    # The columns of each step, or of all steps together where that gives the same batches.
    parts: list[Columns] = field(default_factory=list)
    is_cut: bool = True
    bad: dict[int, list[BadSample]] = field(default_factory=dict)  # By step.
    error: BaseException | None = None  # Of the first step that has no part.
    progress: Progress | None = None
    seconds: float = 0
    counts: dict[str, float] = field(default_factory=dict)
    backend: str | None = None

    def piece(self, step: int) -> tuple[Columns, StepRows] | None:
        """`None` if an error came first."""
        if self.rows is None or len(self.parts) <= (step if self.is_cut else 0):
            return None
        columns = self.parts[step] if self.is_cut else self.parts[0][self.rows.span(step)]
        return columns, self.rows.cut(step, step + 1)


class Reader:
    def __init__(self, pipeline: Pipeline, config: ReaderConfig, buffers: BufferPool) -> None:
        order, gpu = pipeline.order, config.gpu
        _require_local_paths(order.data)
        sample_rates.learn(pipeline.chain, order.data)  # If the driver could not reach the data.
        self.context = ReadContext(
            order.window_steps, RetryPolicy.within(config.readers.timeout), config.readers
        )
        self._opener = Opener(self.context.fetcher)
        self.context.lazy_fields = pipeline.lazy_fields
        self.context.as_returned = pipeline.collation.as_returned
        image_cache = _open_cache(order.data, cache_bytes(config.readers))
        self.renderer = Renderer(
            partial(gpu.backend, config.threads) if gpu else partial(cpu_backend, config.use_dali),
            1 if gpu else config.threads,  # There, DALI has the threads.
            image_cache,
        )
        is_over_network = is_spread(config.readers) and not gpu
        self._render = deferring(self.renderer) if is_over_network else self.renderer
        self._pipeline, self._data = pipeline, order.data
        self._phase, self._buffers = config.phase, buffers
        self._errors = ErrorBudget(pipeline.max_error_rate)
        self._counts: Counter[str] = Counter()
        self._needs_places = pipeline.chain.needs_places
        self._versions = Versions(self.context.fetcher.works_ahead)
        self._steps_cached = 0  # The transforms that the rows have been through when they are read.
        data, decoding = order.data, pipeline.chain.decoding()
        is_stored = (
            isinstance(data, IndexedData)
            and data.traits.is_fixed_by_files
            and not pipeline.lazy_fields
        )
        if image_cache and decoding.transforms and is_stored:
            assert isinstance(data, IndexedData)
            order, self._steps_cached = copy.copy(order), len(decoding.transforms)
            order.data = CachedData(
                data, decoding, image_cache, self._versions, self.renderer.counts
            )
        self._rows = order.row_reader(self.context, self._errors, self._is_good)

    def read(self, request: Request) -> Reply:
        """The same again if asked twice."""
        reply, started = Reply(), time.perf_counter()
        try:
            if isinstance(request, changes.Edited):
                changes.apply(request.edits, self._pipeline.user_objects())
                request = request.request
            with self._opener.in_use():
                self._fill(reply, request)
        except Exception as error:
            reply.error = error
        reply.seconds, reply.counts = time.perf_counter() - started, self._take_counts()
        reply.backend = self.renderer.backend_name
        return reply

    def close(self) -> None:
        self.renderer.close()
        self._versions.close()
        vars(self).pop("_rows", None)  # It may hold the cache, which ends with its last holder.
        self.context.close()

    def _fill(self, reply: Reply, request: Request) -> None:
        pipeline, seed = self._pipeline, self._pipeline.order.seed
        with timed(self._counts, "read"):
            samples, rows, reply.progress, own = self._rows.read(request)
        if pipeline.has_work_on(samples):
            places = _places(rows) if self._needs_places else ()
            bounds = rows.bounds if own is None else ()
            samples = self._transform(samples, rows.keys(seed), rows.indices, bounds, places)
        if own is not None:
            samples, rows = samples[np.flatnonzero(own)], rows.keeping(own)
        failures = samples.failures()
        if failures:  # Substitutes are written into these.
            rows = replace(rows, indices=rows.indices.copy(), valid=rows.valid.copy())
        reply.rows, reply.is_cut = rows, not pipeline.collation.ignores_cuts(samples)

        count = len(rows.steps)
        for start in range(count if reply.is_cut else 1):
            stop = start + 1 if reply.is_cut else count
            span = slice(rows.bounds[start], rows.bounds[stop])
            part, step = samples[span], rows.cut(start, stop)
            if failures:
                part = self._replace_bad(part, step, step.keys(seed))
            if notes := self._errors.take_notes():
                reply.bad[start] = notes
            if pipeline.order.has_indices:  # A stream's rows were counted when they were read.
                self._errors.judge(len(part))
            if len(part):
                part = pipeline.with_meta(part, step)
                with timed(self._counts, "collate"):
                    part = pipeline.collate(part, step, self._buffers, self._phase)
            reply.parts.append(part)

    def _transform(
        self,
        raw: Columns,
        keys: np.ndarray,
        indices: np.ndarray,
        bounds: Sequence[int] = (),
        places: Sequence[SamplePlace] = (),
    ) -> Columns:
        """With the `bounds` of the batches, images may be rendered straight into those."""

        def transform(rows: slice) -> Columns:
            pipeline, stacks = self._pipeline, None
            if bounds and rows == slice(None):
                stacks = Stacks(bounds, pipeline.collation.layout_of, self._buffers)
            given = (raw[rows], keys[rows], self._render, stacks, self._steps_cached, places[rows])
            work = partial(pipeline.transform, *given)
            return self.context.retries.retrying(work, "what a transform needs", is_transient)

        with timed(self._counts, "transform"):
            return self.context.marked(indices, transform)

    def _is_good(self, row: Columns) -> bool:
        return not self._pipeline.transform(row, np.zeros(1, np.uint64), self.renderer).failures()

    def _replace_bad(self, samples: Columns, rows: StepRows, keys: np.ndarray) -> Columns:
        replaced = list(samples.rows())
        for row, failure in samples.failures().items():
            index = int(rows.indices[row])
            if rows.valid[row] or self._pipeline.max_error_rate is None:  # A filler counts once.
                self._errors.note(self._data.error(index, failure))
            own = slice(row, row + 1)
            rows.valid[row] = False
            places = _places(rows)[own] if self._needs_places else ()
            rows.indices[row], replaced[row] = self._substitute(index, keys[own], places)
        return Columns.of_rows(replaced)

    def _substitute(
        self, index: int, key: np.ndarray, places: Sequence[SamplePlace]
    ) -> tuple[int, Row]:
        """A good, transformed sample to stand in for a bad one."""
        tried = 0
        for other, raw in self._rows.substitutes(index, key):
            (sample,) = self._transform(raw, key, np.array([other]), (), places).rows()
            if not isinstance(sample, Failure):
                return other, sample
            tried, latest = tried + 1, self._data.error(other, sample)
        raise TooManyBadSamples(
            f"No good sample follows sample {index} within {tried}, so nothing can replace it. "
            f"{latest}"
        )

    def _take_counts(self) -> dict[str, float]:
        """What has happened since the last time."""
        counts: dict[str, float] = {
            **self.context.take_counts(),
            **self.renderer.counts,
            **self._counts,
        }
        if "decode_seconds" in counts and "transform_seconds" in counts:  # One is within the other.
            counts["transform_seconds"] -= counts["decode_seconds"]
        self.renderer.counts.clear()
        self._counts.clear()
        return counts


def _places(rows: StepRows) -> list[SamplePlace]:
    epochs, steps = (np.repeat(each, rows.counts).tolist() for each in (rows.epochs, rows.steps))
    return list(map(SamplePlace, epochs, steps, rows.positions.tolist(), rows.valid.tolist()))


def _open_cache(data: Data, size: int) -> Cache | None:
    """Loaders of one source share it, unless another installation's decoders would fill it."""
    if not size:
        return None
    return Cache(f"{hashed(repr(data), data.fingerprint(), sys.prefix, os.geteuid()):016x}", size)


def _require_local_paths(data: Data) -> None:
    """Otherwise every sample would be missing, and would count as a bad one."""
    for path in data.local_paths():
        if not os.path.exists(path) or (os.path.isdir(path) and _is_empty(path)):
            session = ray_session()
            node = f"node {socket.gethostname()}" + (f" (Ray node {session[1]})" if session else "")
            raise PathError(
                f"{path} is missing or empty on {node}, where a reader runs. Mount it on every "
                "node, copy it there, or use a URI such as s3://."
            )


def _is_empty(folder: str) -> bool:
    """As a mount point is, when nothing is mounted on it."""
    try:
        with os.scandir(folder) as entries:
            return next(entries, None) is None
    except OSError:
        return False
