"""Reads byte ranges: merged where they lie close, at once and ahead of need where that pays."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raydl.errors import FileChangedError, MissingFileError
from raydl.storage.disk_cache import DiskCache
from raydl.storage.listing import File, Listing
from raydl.storage.retries import RetryPolicy
from raydl.storage.stores import CONNECTIONS, Entry, Store
from raydl.storage.stores.remote import RemoteStore

T = TypeVar("T")
_LOCAL_GAP = 4 << 10
_REMOTE_GAPS = (2 << 10, 32 << 10)  # The least covers the headers between two members of a tar.
_LARGEST_MERGED = 8 << 20
_SLOW_DISK_SECONDS = 0.001  # A read. Beyond this, threads cost less than waiting does.


class Span(NamedTuple):
    file: File
    offset: int = 0
    length: int | None = None  # None for the whole file.


_Started = dict[Span, tuple[Future[bytes] | bytes, Span]]  # With the request that covers each.


def parts_of(files: Listing, numbers: np.ndarray) -> list[list[Span]]:
    """For each of `numbers`, a span that stands for some part of that file."""
    spans = {number: [Span(files[number], 0, 0)] for number in set(numbers.tolist())}
    return [spans[number] for number in numbers.tolist()]


class Fetcher:
    def __init__(self, retries: RetryPolicy | None = None, cache: DiskCache | None = None) -> None:
        self.retries = retries or RetryPolicy(60)
        self._cache = cache
        self._bytes_read = 0
        self._counting = threading.Lock()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "raydl-fetch")
        self._started: _Started = {}
        self._started_before: _Started = {}
        self._disk_seconds = 0.0

    def works_ahead(self, store: Store) -> bool:
        return store.is_remote or self._disk_seconds > _SLOW_DISK_SECONDS

    def take_counts(self) -> dict[str, int]:
        with self._counting:
            count, self._bytes_read = self._bytes_read, 0
        return {"bytes_read": count, **(self._cache.take_counts() if self._cache else {})}

    def next_round(self) -> None:
        """Forget reads that were started two rounds ago and never asked for."""
        self._started_before, self._started = self._started, {}

    def start(self, spans: Iterable[Span]) -> None:
        """Begin reads that will be asked for in this round or the next."""
        slow = [span for span in spans if self._is_slow(span) and span not in self._started]
        self._started |= {s: self._started_before[s] for s in slow if s in self._started_before}
        self._started |= self._submit([span for span in slow if span not in self._started])

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        return [_raise_or_return(result) for result in self.read_each(spans)]

    def read_each(self, spans: Sequence[Span]) -> list[bytes | Exception]:
        """A file that is missing or has changed gives its error as a value."""
        under_way = self._started_before | self._started
        under_way |= self._submit([s for s in spans if self._is_slow(s) and s not in under_way])
        for whole, members in merge(
            [s for s in spans if s not in under_way] if under_way else spans
        ):
            under_way |= dict.fromkeys(members, (self._from_disk(self.read_one, whole), whole))
        return [_cut(span, *under_way[span]) for span in spans]

    def read_one(self, span: Span) -> bytes:
        store, path, size, modified = span.file
        read: Callable[..., bytes] = store.read
        if self._cache and isinstance(store, RemoteStore):
            read = partial(self._cache.read, store)
        attempt = partial(read, Entry(path, size, modified), span.offset, span.length)
        data = self._retrying(attempt, span.file)
        self.count_bytes(len(data))
        return data

    def stat(self, file: File) -> Entry | None:
        return self._retrying(partial(file.store.stat_once, file.path), file)

    def submit(self, span: Span) -> Future[bytes]:
        return self._pool.submit(self.read_one, span)

    def count_bytes(self, count: int) -> None:
        with self._counting:
            self._bytes_read += count

    def close(self) -> None:
        self.retries.stop()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _retrying(self, attempt: Callable[[], T], file: File) -> T:
        url_list = file.store.url_list
        if url_list and file.size is None:  # It was never listed, so it is one sample's own file.
            attempt = url_list.judging(attempt, file.store, file.path, self.retries.seconds)
        return self.retries.retrying(attempt, str(file))

    def _is_slow(self, span: Span) -> bool:
        return self.works_ahead(span.file.store)

    def _submit(self, spans: list[Span]) -> _Started:
        started: _Started = {}
        for whole, members in merge(spans):
            # A hit on a quick disk takes less time than handing it to a thread.
            is_quick = self._cache and self._disk_seconds <= _SLOW_DISK_SECONDS
            hit = self._from_disk(self._cached, whole) if is_quick else None
            result = hit or self.submit(whole)
            started |= dict.fromkeys(members, (result, whole))
        if self._cache and spans:
            self._disk_seconds *= 0.99  # Or one slow spell would leave hits to threads for good.
        return started

    def _cached(self, span: Span) -> bytes | None:
        store, path, size, modified = span.file
        if not (self._cache and isinstance(store, RemoteStore)):
            return None
        data = self._cache.get(store, Entry(path, size, modified), span.offset, span.length)
        self.count_bytes(len(data or b""))
        return data

    def _from_disk(self, read: Callable[[Span], bytes | None], span: Span) -> Any:
        clock, cpu = time.perf_counter(), time.thread_time()
        try:
            return read(span)
        except (MissingFileError, FileChangedError) as error:
            return error
        finally:
            waited = time.perf_counter() - clock - (time.thread_time() - cpu)
            # One pause by the scheduler must not pass for a network disk.
            self._disk_seconds += (min(waited, 4 * _SLOW_DISK_SECONDS) - self._disk_seconds) / 64


def merge(spans: Sequence[Span]) -> list[tuple[Span, list[Span]]]:
    """Requests that cover the spans, each with the spans that it serves."""
    merged: list[tuple[Span, list[Span]]] = []
    for span in sorted(set(spans), key=lambda span: (span.file.path, span.offset)):
        last = merged[-1][0] if merged else None
        if last and last.file == span.file and last.length is not None and span.length is not None:
            gap = span.offset - last.offset - last.length
            length = max(last.length, span.offset + span.length - last.offset)
            if gap <= _largest_gap(merged[-1][1][-1], span) and length <= _LARGEST_MERGED:
                merged[-1][1].append(span)
                merged[-1] = (Span(last.file, last.offset, length), merged[-1][1])
                continue
        merged.append((span, [span]))
    return merged


def _largest_gap(before: Span, after: Span) -> int:
    """Remote gaps add at most a quarter to the bytes, however a shuffle scatters the spans."""
    if not after.file.store.is_remote:
        return _LOCAL_GAP
    least, most = _REMOTE_GAPS
    return min(max(least, (before.length or 0) // 8, (after.length or 0) // 8), most)


def _cut(span: Span, result: Any, whole: Span) -> bytes | Exception:
    if isinstance(result, Future):
        try:
            result = result.result()
        except (MissingFileError, FileChangedError) as error:
            return error
    if span.length is None or isinstance(result, Exception):
        return result
    return result[span.offset - whole.offset : span.offset - whole.offset + span.length]


def _raise_or_return(result: bytes | Exception) -> bytes:
    if isinstance(result, Exception):
        raise result
    return result
