"""A reader reads, transforms and collates rows. It is the same wherever it runs."""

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
from raydl.core import changes, tree
from raydl.core.bad_samples import BadSample, ErrorBudget
from raydl.core.buffers import SMALLEST_POOLED, BufferPool
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure, is_transient
from raydl.core.randomness import key as hashed
from raydl.core.timing import timed
from raydl.data.base import Data, IndexedData
from raydl.errors import PathError, TooManyBadSamples
from raydl.imaging.cache.decoded_frames import FrameCache
from raydl.imaging.cache.store import Cache
from raydl.imaging.lazy_image import Render
from raydl.imaging.renderer import Renderer, cpu_backend
from raydl.imaging.stacks import Stacks
from raydl.order.base import Order, Request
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
    # If it `is_cut`, there is a part for each step. Otherwise one part holds all steps.
    parts: list[Columns] = field(default_factory=list)
    is_cut: bool = True
    bad: dict[int, list[BadSample]] = field(default_factory=dict)  # By step.
    error: BaseException | None = None  # Of the first step that has no part.
    progress: Progress | None = None
    seconds: float = 0
    counts: dict[str, float] = field(default_factory=dict)
    backend: str | None = None

    def piece(self, step: int) -> tuple[Columns, StepRows] | None:
        """Returns one step's columns and rows, or `None` if an error came before that step."""
        part = step if self.is_cut else 0
        if self.rows is None or part >= len(self.parts):
            return None
        columns = self.parts[part]
        if not self.is_cut:
            columns = columns[self.rows.span(step)]
            if len(self.rows.steps) > 1:
                # The batch then gets a copy, and so does not keep the other steps in memory.
                for _, leaf in tree.leaves(columns.fields):
                    if isinstance(leaf, np.ndarray) and leaf.nbytes >= SMALLEST_POOLED:
                        leaf.flags.writeable = False
        return columns, self.rows.cut(step, step + 1)


class Reader:
    """Answers requests for the rows of some steps. Asked twice, it gives the same reply."""

    def __init__(self, pipeline: Pipeline, config: ReaderConfig, buffers: BufferPool) -> None:
        pipeline = pipeline.for_shard(config.micro_batching)
        order = pipeline.order
        readers = config.readers
        _require_local_paths(order.data)
        # These do something only if the driver could not reach the data.
        sample_rates.learn_in_streams(order.data)
        sample_rates.learn(pipeline.chain, order.data, pipeline.lazy_fields)

        self._pipeline = pipeline
        self._data = order.data
        self._phase = config.phase
        self._buffers = buffers
        self._needs_places = pipeline.chain.needs_places
        self._errors = ErrorBudget(pipeline.max_error_rate)
        self._counts: Counter[str] = Counter()

        self.context = ReadContext(order.window_steps, RetryPolicy.within(readers.timeout), readers)
        self.context.lazy_fields = pipeline.lazy_fields
        self.context.may_narrow = bool(pipeline.wide_dtypes)
        self.context.as_returned = pipeline.collation.as_returned
        if not pipeline.chain.decodes:  # Otherwise the few shared buffers are for the pixels.
            self.context.buffers = buffers
            if order.has_indices:
                self.context.buffers_for_reads = buffers
        self._opener = Opener(self.context.fetcher)
        self._versions = Versions(self.context.fetcher.works_ahead)

        image_cache = _open_cache(order.data, cache_bytes(readers))
        self._frame_cache = FrameCache(image_cache)
        self.renderer = _renderer(config, image_cache)
        self._render: Render = self.renderer
        if is_spread(readers) and not config.gpu:  # Its pixels cross the network.
            self._render = deferring(self.renderer)

        self._steps_cached = 0  # The transforms that the rows have been through when they are read.
        if image_cache:
            order = self._with_cached_samples(order, image_cache)
        self._rows = order.row_reader(self.context, self._errors, self._is_good)

    def _with_cached_samples(self, order: Order, cache: Cache) -> Order:
        """Returns an order whose samples come decoded from the cache, if they can be kept there."""
        data = order.data
        if not isinstance(data, IndexedData) or not data.traits.is_fixed_by_files:
            return order
        decoding = self._pipeline.chain.decoding()
        if not decoding.transforms or self._pipeline.lazy_fields:
            return order
        self._steps_cached = len(decoding.transforms)
        order = copy.copy(order)
        order.data = CachedData(data, decoding, cache, self._versions, self.renderer.counts)
        return order

    def read(self, request: Request) -> Reply:
        """An error is returned in the reply, after the steps that came before it."""
        started = time.perf_counter()
        reply = Reply()
        try:
            if isinstance(request, changes.Edited):
                changes.apply(request.edits, self._pipeline.user_objects())
                request = request.request
            with self._opener.in_use(), self._frame_cache.in_use():
                samples, rows = self._read_and_transform(request, reply)
                self._add_parts(reply, samples, rows)
        except Exception as error:
            reply.error = error
        reply.seconds = time.perf_counter() - started
        reply.counts = self._take_counts()
        reply.backend = self.renderer.backend_name
        return reply

    def close(self) -> None:
        self.renderer.close()
        self._frame_cache.close()
        self._versions.close()
        vars(self).pop("_rows", None)  # It may hold the cache, which ends with its last holder.
        self.context.close()

    def _read_and_transform(self, request: Request, reply: Reply) -> tuple[Columns, StepRows]:
        with timed(self._counts, "read"):
            samples, rows, progress, is_requested = self._rows.read(request)
        reply.progress = progress
        if self._pipeline.has_work_on(samples):
            keys = rows.keys(self._pipeline.order.seed)
            bounds = rows.bounds if is_requested is None else ()
            samples = self._transform(samples, keys, rows.indices, self._places(rows), bounds)
        if is_requested is None:
            return samples, rows
        # The other rows were read only to be mixed with these.
        return samples[np.flatnonzero(is_requested)], rows.keeping(is_requested)

    def _add_parts(self, reply: Reply, samples: Columns, rows: StepRows) -> None:
        """Replaces bad samples and collates, step by step unless that makes no difference."""
        pipeline = self._pipeline
        has_failures = bool(samples.failures())
        if has_failures:  # Substitutes are written into these.
            rows = replace(rows, indices=rows.indices.copy(), valid=rows.valid.copy())
        reply.rows = rows
        steps = len(rows.steps)
        with timed(self._counts, "collate"):
            stacked = pipeline.collation.stacked_if_uniform(samples)
        if stacked is None:
            reply.is_cut = not pipeline.collation.ignores_cuts(samples)
        else:
            samples = stacked
            reply.is_cut = steps == 1  # Or `per_shard=0` would begin to run user code ahead.
        reply.is_cut |= pipeline.micro_batching is not None

        for start in range(steps if reply.is_cut else 1):
            stop = start + 1 if reply.is_cut else steps
            part = samples[rows.bounds[start] : rows.bounds[stop]]
            part_rows = rows.cut(start, stop)
            if has_failures:
                part = self._replace_bad(part, part_rows)
            if notes := self._errors.take_notes():
                reply.bad[start] = notes
            if pipeline.order.has_indices:  # A stream's rows were counted when they were read.
                self._errors.judge(len(part))
            if len(part):
                part = pipeline.with_meta(part, part_rows)
                with timed(self._counts, "collate"):
                    part = pipeline.collate(part, part_rows, self._buffers, self._phase)
            reply.parts.append(part)

    def _transform(
        self,
        samples: Columns,
        keys: np.ndarray,
        indices: np.ndarray,
        places: Sequence[SamplePlace],
        bounds: Sequence[int] = (),
    ) -> Columns:
        """With the `bounds` of the batches, images may be rendered straight into those."""

        def transform(rows: slice) -> Columns:
            stacks = None
            if bounds and rows == slice(None):
                stacks = Stacks(bounds, self._pipeline.collation.place_of, self._buffers)
            work = partial(
                self._pipeline.transform,
                samples[rows],
                keys[rows],
                self._render,
                stacks=stacks,
                start=self._steps_cached,
                places=places[rows],
            )
            return self.context.retries.retrying(work, "what a transform needs", is_transient)

        with timed(self._counts, "transform"):
            return self.context.marked(indices, transform)

    def _places(self, rows: StepRows) -> list[SamplePlace]:
        """Returns each row's place in the run, or nothing if no transform asks for that."""
        if not self._needs_places:
            return []
        epochs = np.repeat(rows.epochs, rows.counts).tolist()
        steps = np.repeat(rows.steps, rows.counts).tolist()
        return list(map(SamplePlace, epochs, steps, rows.positions.tolist(), rows.valid.tolist()))

    def _is_good(self, row: Columns) -> bool:
        transformed = self._pipeline.transform(row, np.zeros(1, np.uint64), self.renderer)
        return not transformed.failures()

    def _replace_bad(self, samples: Columns, rows: StepRows) -> Columns:
        """Puts a good sample in the place of each bad one, and notes that in `rows`."""
        keys = rows.keys(self._pipeline.order.seed)
        replaced = list(samples.rows())
        for row, failure in samples.failures().items():
            index = int(rows.indices[row])
            # A filler repeats a sample that has been counted already.
            if rows.valid[row] or self._pipeline.max_error_rate is None:
                self._errors.note(self._data.error(index, failure))
            rows.valid[row] = False
            only_it = slice(row, row + 1)
            other, sample = self._substitute(index, keys[only_it], self._places(rows)[only_it])
            rows.indices[row] = other
            replaced[row] = sample
        return Columns.of_rows(replaced)

    def _substitute(
        self, index: int, key: np.ndarray, places: Sequence[SamplePlace]
    ) -> tuple[int, Row]:
        """Returns a good, transformed sample to stand in for a bad one, with its index."""
        tried = 0
        latest_error = None
        for other, candidate in self._rows.substitutes(index, key):
            (sample,) = self._transform(candidate, key, np.array([other]), places).rows()
            if not isinstance(sample, Failure):
                return other, sample
            tried += 1
            latest_error = self._data.error(other, sample)
        raise TooManyBadSamples(
            f"No good sample follows sample {index} within {tried}, so nothing can replace it. "
            f"{latest_error or ''}"
        )

    def _take_counts(self) -> dict[str, float]:
        """Returns what has been counted since the last call."""
        self.renderer.counts.update(self._frame_cache.take_counts())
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


def _renderer(config: ReaderConfig, cache: Cache | None) -> Renderer:
    if config.gpu:  # There, DALI has the threads.
        return Renderer(partial(config.gpu.backend, config.threads), threads=1, cache=cache)
    return Renderer(partial(cpu_backend, config.use_dali), config.threads, cache)


def _open_cache(data: Data, size: int) -> Cache | None:
    """Loaders of one source share a cache, unless another installation's decoders would fill it."""
    if not size:
        return None
    name = hashed(repr(data), data.fingerprint(), sys.prefix, os.geteuid())
    return Cache(f"{name:016x}", size)


def _require_local_paths(data: Data) -> None:
    """Refuses a node that lacks the data. There, every sample would count as a bad one."""
    for path in data.local_paths():
        if os.path.exists(path) and not _is_empty_folder(path):
            continue
        node = f"node {socket.gethostname()}"
        if session := ray_session():
            node += f" (Ray node {session[1]})"
        raise PathError(
            f"{path} is missing or empty on {node}, where a reader runs. Mount it on every "
            "node, copy it there, or use a URI such as s3://."
        )


def _is_empty_folder(path: str) -> bool:
    """A mount point is one when nothing is mounted on it."""
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except OSError:
        return False
