"""Reads byte ranges: merged where they lie close, at once and ahead of need where that pays."""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import FileChangedError, MissingFileError
from raydl.storage.listing import File, Listing
from raydl.storage.retries import RetryPolicy
from raydl.storage.stores import CONNECTIONS, Entry, Store

_LARGEST_GAP = {True: 32 << 10, False: 4 << 10}  # By whether the store is remote.
_LARGEST_MERGED = 8 << 20
_SLOW_DISK_SECONDS = 0.001  # A read. Beyond this, threads cost less than waiting does.


class Span(NamedTuple):
    file: File
    offset: int = 0
    length: int | None = None  # None for the whole file.


def parts_of(files: Listing, numbers: np.ndarray) -> list[list[Span]]:
    """For each of `numbers`, a span that stands for some part of that file."""
    spans = {number: [Span(files[number], 0, 0)] for number in set(numbers.tolist())}
    return [spans[number] for number in numbers.tolist()]


class Fetcher:
    def __init__(self, retries: RetryPolicy | None = None) -> None:
        self.retries = retries or RetryPolicy(60)
        self._bytes_read = 0
        self._counting = threading.Lock()
        self._pool = ThreadPoolExecutor(CONNECTIONS, "raydl-fetch")
        self._started: dict[Span, tuple[Future[bytes], Span]] = {}
        self._started_before: dict[Span, tuple[Future[bytes], Span]] = {}
        self._disk_seconds = 0.0

    def works_ahead(self, store: Store) -> bool:
        return store.is_remote or self._disk_seconds > _SLOW_DISK_SECONDS

    def take_bytes_read(self) -> int:
        with self._counting:
            count, self._bytes_read = self._bytes_read, 0
        return count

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
            under_way |= dict.fromkeys(members, (self._read_now(whole), whole))
        return [_cut(span, *under_way[span]) for span in spans]

    def read_one(self, span: Span) -> bytes:
        file = span.file
        data = self.retries.retrying(
            lambda: file.store.read(
                Entry(file.path, file.size, file.modified), span.offset, span.length
            ),
            str(file),
        )
        self.count_bytes(len(data))
        return data

    def count_bytes(self, count: int) -> None:
        with self._counting:
            self._bytes_read += count

    def close(self) -> None:
        self.retries.seconds = 0  # Ends any retrying that is under way.
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _is_slow(self, span: Span) -> bool:
        return self.works_ahead(span.file.store)

    def _submit(self, spans: list[Span]) -> dict[Span, tuple[Future[bytes], Span]]:
        started: dict[Span, tuple[Future[bytes], Span]] = {}
        for whole, members in merge(spans):
            started |= dict.fromkeys(members, (self._pool.submit(self.read_one, whole), whole))
        return started

    def _read_now(self, span: Span) -> Any:
        clock, cpu = time.perf_counter(), time.thread_time()
        try:
            return self.read_one(span)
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
            if gap <= _LARGEST_GAP[span.file.store.is_remote] and length <= _LARGEST_MERGED:
                merged[-1][1].append(span)
                merged[-1] = (Span(last.file, last.offset, length), merged[-1][1])
                continue
        merged.append((span, [span]))
    return merged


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
