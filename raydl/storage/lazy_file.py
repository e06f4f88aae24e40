"""Files that a sample holds in the place of their bytes, so that only what is needed is read.

A `File` is a plain value that a user makes. Opening it gives a `LazyFile`, which is tied to one
reader's fetcher. Built-in sources put those into their samples directly.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

from raydl.core.schema import Unread
from raydl.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    FileChangedError,
    MissingFileError,
)
from raydl.redaction import redact
from raydl.storage import listing
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.retries import RetryPolicy
from raydl.storage.stores import FIRST_SEEN, Entry, Locator, check_filesystem
from raydl.storage.stores.base import has_settled

_RETRY_SECONDS_OUTSIDE_A_READER = 3
_MOST_LOCATORS = 16


class File(Unread):
    """A file that is yet to be read. Put it into a sample in the place of the file's bytes.

    `Decode`, `DecodeVideo` and `DecodeAudio` read what they need of it, with the loader's retries
    and caches. If no step decodes it, the batch gets its bytes. A missing file is a bad sample.

    Args:
        path: A local path, or a URI such as "s3://bucket/clip.mp4" or "https://host/clip.mp4". One
            on the Hub must name its commit: "hf://datasets/owner/name@<commit>/clip.mp4".
        filesystem: A pyarrow or fsspec file system in which the path lies.

    Example:
        sources.Function(lambda index: {"video": sources.File(f"clips/{index}.mp4")}, 100)
    """

    __slots__ = ("filesystem", "path")

    def __init__(self, path: str | os.PathLike[str], filesystem: object = None) -> None:
        text = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(text, str):
            raise ArgumentTypeError(f"File takes a path or URI, not {path!r:.60}.")
        if not text or "\0" in text:
            raise ArgumentError(f"{text!r} is no path of a file.")
        check_filesystem(filesystem)
        self.path = str(text)
        self.filesystem = filesystem

    def read(self) -> bytes:
        """Returns the whole file."""
        return current_opener().open(self).read()

    def __repr__(self) -> str:
        return f"File({redact(self.path)!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File):
            return NotImplemented
        return self.path == other.path and self.filesystem is other.filesystem

    def __hash__(self) -> int:
        return hash(self.path)


class _Prefetched(NamedTuple):
    start: int
    stop: int
    data: Future[bytes]


class LazyFile(Unread):
    """A file, or a member of an archive. Slicing it reads that part of its bytes."""

    def __init__(self, span: Span, fetcher: Fetcher) -> None:
        self.offset = span.offset
        self.is_remote = span.file.store.is_remote
        self._span = span
        self._fetcher = fetcher
        self._prefetched: _Prefetched | None = None

    @cached_property
    def file(self) -> listing.File:
        """The stored file with its size and version, even if it was never listed."""
        file = self._span.file
        if file.size is not None and file.modified != FIRST_SEEN:
            return file
        try:
            found = self._fetcher.stat(file)
        except MissingFileError as error:
            raise self._lost(error) from None
        if found is None or found.size is None:
            raise self._lost(MissingFileError(f"{file} does not exist."))
        size = found.size if file.size is None else file.size
        return listing.File(file.store, file.path, size, found.modified)

    def identity(self) -> tuple[object, ...] | None:
        """Tells its bytes from all others without reading them. It is `None` without a version."""
        store, path, size, modified = self.file
        if not has_settled(modified):
            return None
        version = store.version(Entry(path, size, modified), in_parts=True)
        if version is None:
            return None
        return store.index_name(path), version, self.offset, len(self)

    def read(self) -> bytes:
        (data,) = self.read_each([self])
        if isinstance(data, DataError):
            raise data
        return data

    @staticmethod
    def read_each(files: Sequence[LazyFile]) -> list[bytes | DataError]:
        """Reads one reader's files whole and at once. One that is a bad sample gives its error."""
        if not files:
            return []
        results = files[0]._fetcher.read_each([file._span for file in files])  # noqa: SLF001
        return list(map(LazyFile._judged, files, results))

    @property
    def is_slow(self) -> bool:
        """Whether `prefetch` does anything."""
        return self._fetcher.works_ahead(self._span.file.store)

    def prefetch(self, start: int, stop: int) -> None:
        if self.is_slow:
            data = self._fetcher.submit(self._part(start, stop))
            self._prefetched = _Prefetched(start, stop, data)

    def __len__(self) -> int:
        if self._span.length is None:
            return self.file.size or 0
        return self._span.length

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(len(self))
        if start >= stop:
            return b""
        held = self._prefetched
        try:
            if held and held.start <= start and stop <= held.stop:
                return held.data.result()[start - held.start : stop - held.start]
            return self._fetcher.read_one(self._part(start, stop))
        except (MissingFileError, FileChangedError) as error:
            raise self._lost(error) from None

    def __bytes__(self) -> bytes:
        return self.read()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bytes):
            return len(self) == len(other) and self.read() == other
        if isinstance(other, LazyFile):
            return self._span == other._span
        return NotImplemented

    def __reduce__(self) -> tuple[object, ...]:
        return bytes, (self.read(),)  # A fetcher cannot be copied.

    def _part(self, start: int, stop: int) -> Span:
        return Span(self.file, self.offset + start, stop - start)

    def _judged(self, result: bytes | Exception) -> bytes | DataError:
        if isinstance(result, bytes):
            return result
        error = self._lost(result)
        if isinstance(error, DataError):
            return error
        raise error

    def _lost(self, error: Exception) -> Exception:
        """A file of its own is one bad sample, but a lost archive is an error."""
        return DataError(str(error)) if self._span.length is None else error


class Opener:
    """Opens `File`s for one fetcher. It keeps the stores that they lie in, with their clients."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        # By the file system's `id`, which stays its own while the pair holds on to it.
        self._locators: dict[int, tuple[Locator, object]] = {}

    def open(self, file: File | LazyFile) -> LazyFile:
        if isinstance(file, LazyFile):
            return file
        store, path = self._locator(file.filesystem)(file.path)
        store.require_fixed(path)
        return LazyFile(Span(listing.File(store, path)), self._fetcher)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes it this thread's `current_opener`, which a user's code reaches in `File.read`."""
        token = _OPENER.set(self)
        try:
            yield
        finally:
            _OPENER.reset(token)

    def _locator(self, filesystem: object) -> Locator:
        if id(filesystem) not in self._locators:
            if len(self._locators) >= _MOST_LOCATORS:  # A source may make one for each sample.
                self._locators.clear()
            self._locators[id(filesystem)] = (Locator(filesystem, for_samples=True), filesystem)
        locator, _ = self._locators[id(filesystem)]
        return locator


_OPENER: ContextVar[Opener | None] = ContextVar("raydl_opener", default=None)


def current_opener() -> Opener:
    """Returns that of the reader at work in this thread, or else a new one without caches."""
    return _OPENER.get() or Opener(Fetcher(RetryPolicy(_RETRY_SECONDS_OUTSIDE_A_READER)))
