"""Serves a range from the pages on disk, and fetches and keeps those that are missing."""

import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator

from raydl.errors import FileChangedError, describe
from raydl.redaction import redact
from raydl.storage.disk_cache.folder import Folder
from raydl.storage.disk_cache.segment import PAGE, SEGMENT, Segment
from raydl.storage.stores.base import FIRST_SEEN, Entry, has_settled
from raydl.storage.stores.remote import RemoteStore

_SECONDS_AFTER_FAULT = 10  # Without writing.

logger = logging.getLogger("raydl")
Piece = tuple[Segment, int, int]  # With a range within it.


class DiskCache:
    """Pages, and not ranges, are kept, since each shuffled epoch asks for other ranges."""

    def __init__(self, parent: str | os.PathLike[str] | None, size: int) -> None:
        self._folder = Folder(parent, size)
        self._counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._paused_until = 0.0
        self._has_met_no_version = False

    def get(self, store: RemoteStore, file: Entry, offset: int, length: int | None) -> bytes | None:
        """A range that is wholly here. The store is asked nothing."""
        if not (file.size and length != 0 and file.modified not in (0, FIRST_SEEN)):
            return None
        stop = file.size if length is None else offset + length
        pages = self._pages(store, file, offset, stop)
        found = [page for page in pages if page is not None]
        if stop > file.size or len(found) < len(pages):
            return None
        self._count(hit=stop - offset)
        return _join(found, offset, stop)

    def read(self, store: RemoteStore, file: Entry, offset: int, length: int | None) -> bytes:
        """One attempt, like the store's own `read`."""
        try:
            known = store.with_version(file) if length != 0 else file
            stop = (known.size or 0) if length is None else offset + length
            if offset < stop <= (known.size or 0) and known.modified:
                return self._read_through(store, known, offset, stop)
            if offset < stop and not known.modified:
                self._warn_of_no_version(store.scheme + file.path)
        except FileChangedError:
            if length is not None:  # A file that is read whole may be written again.
                raise
        data = store.read(file, offset, length)
        self._count(miss=len(data))
        return data

    def take_counts(self) -> dict[str, int]:
        with self._counting:
            counts, self._counts = self._counts, Counter()
        return counts

    def _read_through(self, store: RemoteStore, file: Entry, offset: int, stop: int) -> bytes:
        parts: list[memoryview] = []
        at, missed = offset - offset % PAGE, 0
        for _, run in itertools.groupby(self._pages(store, file, offset, stop), bool):
            pages = list(run)
            end = min(at + PAGE * len(pages), file.size or 0)
            if pages[0] is None:
                wanted = max(at, offset), min(end, stop)
                parts += self._fetch(store, file, (at, end), wanted)
                missed += wanted[1] - wanted[0]
            else:
                parts += filter(None, pages)
            at = end
        self._count(hit=stop - offset - missed, miss=missed)
        return _join(parts, offset, stop)

    def _fetch(
        self, store: RemoteStore, file: Entry, pages: tuple[int, int], wanted: tuple[int, int]
    ) -> list[memoryview]:
        """Whole pages if they can be kept. Else only what is wanted, after some padding."""
        kept = (
            self._admitted(list(_pieces(store, file, *pages))) if has_settled(file.modified) else []
        )
        start, stop = pages if kept else wanted
        # By range even for a whole file, since then the store checks its version.
        data = memoryview(store.read(file, start, stop - start))
        try:
            for segment, low, high in kept:
                segment.write(self._path(segment), low, data[low - start : high - start])
        except FileNotFoundError:  # Another job has evicted it.
            pass
        except OSError as error:
            self._pause(error)
        return [memoryview(bytes(start - pages[0])), data]

    def _admitted(self, pieces: list[Piece]) -> list[Piece]:
        try:
            if time.monotonic() >= self._paused_until:
                return [piece for piece in pieces if self._folder.admit(piece[0].name)]
        except OSError as error:
            self._pause(error)
        return []

    def _warn_of_no_version(self, name: str) -> None:
        if not self._has_met_no_version:
            self._has_met_no_version = True
            logger.warning(
                "The store of %s tells no ETag, hash or modification time, so a change would go "
                "unnoticed. The disk cache leaves out such files.",
                redact(name),
            )

    def _pause(self, error: OSError) -> None:
        is_first, self._paused_until = (
            not self._paused_until,
            time.monotonic() + _SECONDS_AFTER_FAULT,
        )
        if is_first:
            where, why = self._folder.path, describe(error)
            logger.warning(
                "Cannot write to the disk cache in %s (%s). Reading goes on.", where, why
            )

    def _pages(
        self, store: RemoteStore, file: Entry, offset: int, stop: int
    ) -> list[memoryview | None]:
        bounds = offset - offset % PAGE, min(stop + -stop % PAGE, file.size or 0)
        pages: list[memoryview | None] = []
        for segment, low, high in _pieces(store, file, *bounds):
            pages += segment.read(self._path(segment), low, high)
        return pages

    def _path(self, segment: Segment) -> str:
        return f"{self._folder.path}/{segment.name}"

    def _count(self, hit: int = 0, miss: int = 0) -> None:
        with self._counting:
            self._counts["disk_cache_hit_bytes"] += hit
            self._counts["disk_cache_miss_bytes"] += miss


def _pieces(store: RemoteStore, file: Entry, start: int, stop: int) -> Iterator[Piece]:
    address = store.address(file.path)
    for first in range(start - start % SEGMENT, stop, SEGMENT):
        segment = Segment.at(first, address, file.size or 0, file.modified)
        yield segment, max(start, first), min(stop, first + SEGMENT)


def _join(parts: list[memoryview], offset: int, stop: int) -> bytes:
    """A range, out of parts that begin with its first page."""
    if extra := sum(map(len, parts)) - offset % PAGE - (stop - offset):
        parts[-1] = parts[-1][:-extra]
    skipped = offset % PAGE
    while skipped:
        first = parts.pop(0)
        if len(first) > skipped:
            parts.insert(0, first[skipped:])
            break
        skipped -= len(first)
    return b"".join(parts)
