"""Reads a source once, in parts whose bounds do not depend on the machine, and merges in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from raydl.core import schema, tree
from raydl.core.columns import Columns
from raydl.core.failure import Failure, attempt
from raydl.core.randomness import derive
from raydl.core.tree import Fields
from raydl.data.base import IndexedData
from raydl.data.subset import plain_rows
from raydl.errors import ArgumentError, DataError
from raydl.sources.frames import undecoded
from raydl.sources.statistics import cache
from raydl.sources.statistics.summary import Statistics, Summary
from raydl.sources.statistics.values import FieldValues
from raydl.storage.context import ReadContext

# Cached results depend on these three, in their last bits.
_PARTS = 64
_FEWEST_ROWS_A_PART = 32
_MOST_ROWS_A_PART = 1 << 20
_BYTES_A_READ = 8 << 20
_ROWS_OF_THE_FIRST_READ = 8
_MOST_GROWTH_OF_READS = 8
_MOST_THREADS = 16

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # Works as `map`.


def statistics_of(data: IndexedData, names: object, vectors: bool | None) -> dict[Any, Statistics]:
    """Returns those of each field, from the cache where it has them."""
    Fields(names)  # It checks the argument.
    given: list[Any] = list(names) if isinstance(names, list | tuple) else [names]
    fields = [FieldValues(name, vectors) for name in dict.fromkeys(given)]
    if not len(data):
        raise ArgumentError("statistics needs a sample, but the source has none.")

    data = plain_rows(data)  # Or the rows in the middle of an episode would count more often.
    entries = cache.Entries.of(data, vectors)
    found = {field.name: entries.load(field.name) for field in fields} if entries else {}
    results = {name: own for name, own in found.items() if own}
    if missing := [field for field in fields if field.name not in results]:
        measured = _measure(data, missing)
        if entries:
            entries.save(measured)
        results |= measured
    return {field.name: results[field.name] for field in fields}


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def _measure(data: IndexedData, fields: list[FieldValues]) -> dict[Any, Statistics]:
    reading = _Reading(data, fields)
    totals = [Summary() for _ in fields]
    with tqdm(desc="Statistics", total=len(data), unit="sample", delay=1) as progress:
        for indices, summaries in _summaries_in_order(data, reading):
            for field, total, summary in zip(fields, totals, summaries, strict=True):
                try:
                    total.merge(summary)
                except DataError as error:
                    raise data.error(int(indices[0]), _failure_in(field, error)) from None
            progress.update(len(indices))

    results = {}
    for field, total in zip(fields, totals, strict=True):
        result = total.result()
        if result is None:
            raise ArgumentError(f"Field {field.name!r} has no values in any sample.")
        results[field.name] = result
    return results


def _summaries_in_order(
    data: IndexedData, reading: "_Reading"
) -> Iterator[tuple[np.ndarray, list[Summary]]]:
    threads = thread_count()
    pool = ThreadPoolExecutor(threads, "raydl-statistics")
    try:
        if data.user_objects():  # A user's code may not be safe in threads. Decoding still is.
            for number, indices in enumerate(_parts(data)):
                yield indices, reading.summaries(number, indices, pool.map)
            return
        under_way: deque[tuple[np.ndarray, Future[list[Summary]]]] = deque()
        for number, indices in enumerate(_parts(data)):
            under_way.append((indices, pool.submit(reading.summaries, number, indices, map)))
            if len(under_way) > threads:
                indices, future = under_way.popleft()
                yield indices, future.result()
        for indices, future in under_way:
            yield indices, future.result()
    finally:
        reading.is_stopped = True
        pool.shutdown(cancel_futures=True)


def _parts(data: IndexedData) -> Iterator[np.ndarray]:
    """Yields all indices. A chunk lies in one part, so that it is read once."""
    size = min(max(len(data) // _PARTS, _FEWEST_ROWS_A_PART), _MOST_ROWS_A_PART)
    ends = None
    members = None
    if data.traits.is_chunked:
        sizes, members = data.chunks()
        ends = np.cumsum(sizes)
    start = 0
    while start < len(data):
        stop = min(start + size, len(data))
        if ends is not None:
            stop = int(ends[np.searchsorted(ends, stop)])
        yield np.arange(start, stop) if members is None else members[start:stop]
        start = stop


class _Reading:
    """Sums up parts of a source. Several threads may use it at once."""

    def __init__(self, data: IndexedData, fields: list[FieldValues]) -> None:
        self.is_stopped = False
        self._data = data
        self._fields = fields
        self._rows = data
        self._unwanted: set[str] = set()
        known = data.schema()
        if known is None:
            return
        try:
            paths = [path for field in fields for path in field.paths_in(known)]
        except ArgumentError as error:
            if data.traits.missing_is_null:  # Later rows may have it.
                return
            raise ArgumentError(f"statistics: {error}") from None
        for path in paths:
            if tree.get(known, path) == schema.TEXT:
                raise ArgumentError(f"statistics: field {tree.dotted(path)!r} holds a string.")
        wanted = {path[0] for path in paths}
        names = [name for name, _ in tree.children(known) if isinstance(name, str)]
        self._unwanted = {name for name in names if not name.endswith("_is_pad")} - wanted
        # A view would seek for each frame, where such a source only decodes the next.
        if not data.traits.is_sequential or wanted.isdisjoint(data.traits.video_fields):
            self._rows = data.for_windows(self._unwanted) or data

    def summaries(self, number: int, indices: np.ndarray, spread: Spread) -> list[Summary]:
        summaries = [Summary(number) for _ in self._fields]
        with closing(ReadContext(window_steps=1)) as context:
            context.lazy_fields = self._unwanted
            count = _ROWS_OF_THE_FIRST_READ
            while len(indices) and not self.is_stopped:
                own, indices = np.split(indices, [count])
                samples = self._rows.read(own, derive(0, own), context)
                samples = undecoded.decoded(samples, self._data.traits.video_fields, context)
                self._add(samples, own, summaries, spread)
                context.end_call(steps=1)
                affordable = _BYTES_A_READ * count // max(samples.approximate_bytes(), 1)
                count = min(max(affordable, 1), count * _MOST_GROWTH_OF_READS)
        for summary in summaries:
            summary.flush()
        return summaries

    def _add(
        self, samples: Columns, indices: np.ndarray, summaries: list[Summary], spread: Spread
    ) -> None:
        for row, failure in samples.failures().items():
            raise self._data.error(int(indices[row]), failure)
        for field, summary in zip(self._fields, summaries, strict=True):
            vectors = field.of_columns(samples)
            by_row: Iterable[Any] = [[vectors]]
            if vectors is None:
                rows = samples.rows()
                may_be_slow = tree.holds(rows[:1], bytes)
                by_row = (spread if may_be_slow else map)(partial(self._values, field), rows)
            for index, values in zip(indices.tolist(), by_row, strict=False):
                if isinstance(values, Failure):
                    raise self._data.error(index, values)
                try:
                    for own in values:
                        summary.add(own)
                except DataError as error:
                    raise self._data.error(index, _failure_in(field, error)) from None

    def _values(self, field: FieldValues, sample: tree.Tree) -> object:
        if self._data.traits.missing_is_null and isinstance(
            attempt(field.paths_in, sample), Failure
        ):
            return []
        return attempt(field.of_sample, sample)


def _failure_in(field: FieldValues, error: DataError) -> Failure:
    return Failure(DataError(f"field {field.name!r}: {error}"))
