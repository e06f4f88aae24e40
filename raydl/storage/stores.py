"""The local disk and `pyarrow.fs` file systems, behind one small interface."""

from __future__ import annotations

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import fs

from raydl.errors import ArgumentError, ArgumentTypeError, FileChangedError, describe
from raydl.storage.retries import with_short_retry

CONNECTIONS = 64
FIRST_SEEN = -1  # In the place of a file's time: whatever it is at the first read.
_OPEN_FILES = 256
_SECONDS_BETWEEN_STATS = 10  # Of one remote file.
_QUICK_STAT = 0.002
_BILLED = ("s3", "gcs", "abfs")  # Stores that charge for each request.
_SECOND = 10**9
_URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=.*)?"
)

Skip = Callable[[str], bool]
Version = tuple[int | None, ...] | None  # None if it cannot be told.


class Entry(NamedTuple):
    path: str
    size: int | None  # None for a folder.
    modified: int = 0
    is_dangling: bool = False  # A link to nothing.


class Store(ABC):
    is_remote: bool
    scheme = ""  # Goes before a path in messages.

    def __init__(self) -> None:
        self._first_seen: dict[str, int] = {}

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        """Files and folders below `root`, by relative path, but none under a skipped name."""

    @abstractmethod
    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        """One attempt at a range, or at a whole file. `file` is as it was listed, if it was."""

    @abstractmethod
    def version(self, file: Entry, in_parts: bool) -> Version:
        """Differs once the file has been written again. Any trouble is left for reading to find."""

    def forget(self) -> None:
        """Trust no file that was checked before."""

    def _check_size(self, path: str, listed: int | None, found: int) -> None:
        if listed not in (None, found):
            raise FileChangedError(
                f"{self.scheme}{path} has changed since it was listed: it had {listed} bytes and "
                f"now has {found}. Build the source again."
            )

    def _check_time(self, file: Entry, found: int) -> None:
        """For reading in parts, since offsets into the old bytes mean nothing in the new."""
        listed = file.modified
        if listed == FIRST_SEEN:
            listed = self._first_seen.setdefault(file.path, found)
        # S3 lists a time to the millisecond, and gives the same one to the second on request.
        precision = 1 if listed % _SECOND and found % _SECOND else _SECOND
        if listed and found and abs(listed - found) >= precision:
            raise FileChangedError(
                f"{self.scheme}{file.path} has changed since it was listed: it was written again. "
                "Build the source again."
            )


class LocalStore(Store):
    is_remote = False

    def stat(self, path: str) -> Entry | None:
        try:
            status = with_short_retry(lambda: os.stat(path), path)
        except FileNotFoundError:
            return None
        return Entry(path, None if os.path.isdir(path) else status.st_size, status.st_mtime_ns)

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        """Links are followed, except back into a folder that is being walked, or above it."""
        spellings = (PurePath(root), PurePath(os.path.realpath(root)))
        above = (path for own in spellings for path in (own, *own.parents))
        pending = [("", frozenset(_identity(os.stat(path)) for path in above))]
        while pending:
            folder, ancestors = pending.pop()
            for entry in _scan(os.path.join(root, folder)):
                if skip(entry.name):
                    continue
                try:
                    status = entry.stat()
                except OSError:
                    yield Entry(folder + entry.name, 0, is_dangling=True)
                    continue
                if entry.is_file():
                    yield Entry(folder + entry.name, status.st_size, status.st_mtime_ns)
                elif entry.is_dir() and _identity(status) not in ancestors:
                    yield Entry(folder + entry.name, None)
                    if deep:
                        pending.append((f"{folder}{entry.name}/", ancestors | {_identity(status)}))

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            self._check_size(file.path, file.size, status.st_size)
            if length is not None:
                self._check_time(file, status.st_mtime_ns)
            wanted = status.st_size if length is None else length
            data = os.pread(descriptor, wanted, offset)
            while len(data) < wanted:  # One call stops at 2 GB.
                more = os.pread(descriptor, wanted - len(data), offset + len(data))
                data += _complete(more, 1)
            return data
        finally:
            os.close(descriptor)

    def version(self, file: Entry, in_parts: bool) -> Version:
        try:
            status = os.stat(file.path)
        except OSError:
            return None
        # Copying may keep a file's time of writing, but nothing keeps its time of change.
        found = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        is_as_listed = file.modified in (FIRST_SEEN, status.st_mtime_ns)
        return (
            found if _has_settled(status.st_ctime_ns) and (is_as_listed or not in_parts) else None
        )


class ArrowStore(Store):
    is_remote = True

    def __init__(self, filesystem: fs.FileSystem, scheme: str = "") -> None:
        super().__init__()
        self.scheme = scheme
        self._trusted_until: dict[Entry, float] = {}
        self._filesystem = filesystem
        self._open: Any = None

    def __getstate__(self) -> dict[str, object]:
        fresh = {"_room": _ManyConnections(), "_trusted_until": {}}
        # Unpickled in this order, so the client is made after room for its connections.
        return {"_room": None, **vars(self), "_open": None} | fresh

    def stat(self, path: str) -> Entry | None:
        info = with_short_retry(lambda: self._filesystem.get_file_info(path), self.scheme + path)
        return None if info.type == fs.FileType.NotFound else _entry(info, path)

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        selector = fs.FileSelector(root, recursive=deep)
        found = with_short_retry(
            lambda: self._filesystem.get_file_info(selector), self.scheme + root
        )
        prefix = root.strip("/")
        for info in found:
            relative = info.path.strip("/").removeprefix(prefix).lstrip("/")
            if relative and not any(map(skip, relative.split("/"))):
                yield _entry(info, relative)

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        if length is None:
            with self._filesystem.open_input_file(file.path) as opened:
                self._check_size(file.path, file.size, opened.size())
                return _complete(opened.read_at(opened.size(), 0), opened.size())
        # Opening costs a request, so files that are read in parts stay open.
        self._open = self._open or lru_cache(_OPEN_FILES)(self._open_version)
        try:
            self._check_now_and_then(file)
            return _complete(self._open(file).read_at(length, offset), length)
        except Exception:
            self._open.cache_clear()
            self._trusted_until.pop(file, None)
            raise

    def version(self, file: Entry, in_parts: bool) -> Version:
        try:
            if in_parts:
                self._check_now_and_then(file)
                return (file.size, file.modified) if file.modified else None
            info = self._filesystem.get_file_info(file.path)
        except Exception:
            return None
        return (info.size, info.mtime_ns) if info.mtime_ns and _has_settled(info.mtime_ns) else None

    def forget(self) -> None:
        self._trusted_until.clear()

    def _open_version(self, file: Entry) -> pa.NativeFile:
        return self._filesystem.open_input_file(file.path)

    def _check_now_and_then(self, file: Entry) -> None:
        """An open file does not show that it has changed. Asking is a request of its own."""
        if (started := time.monotonic()) < self._trusted_until.get(file, 0):
            return
        info = self._filesystem.get_file_info(file.path)
        if not info.is_file:
            raise FileNotFoundError(file.path)
        self._check_size(file.path, file.size, info.size)
        self._check_time(file, info.mtime_ns or 0)
        # Where asking is quick and free, it is done at every read.
        if self._filesystem.type_name in _BILLED or time.monotonic() - started > _QUICK_STAT:
            self._trusted_until[file] = started + _SECONDS_BETWEEN_STATS


class _ManyConnections:
    def __reduce__(self) -> tuple[object, ...]:
        return _allow_many_connections, ()


LOCAL = LocalStore()


class Locator:
    """Finds the store that a path or URI lies in, and the path within it.

    The working folder, the home folder and each store are fixed when first seen, so that a path
    means the same in every reader.
    """

    def __init__(self, filesystem: object = None) -> None:
        self._filesystem = None if filesystem is None else _as_arrow(filesystem)
        self._working_folder, self._home = os.getcwd(), os.path.expanduser("~")
        self._stores: dict[tuple[str, ...], tuple[Store, str]] = {}

    def __call__(self, path: object) -> tuple[Store, str]:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"Expected a path or URI, not {path!r}.")
        path = os.fspath(path)
        uri = _URI.fullmatch(path)
        if self._filesystem is not None:
            scheme, inside = (uri["scheme"], uri["host"] + uri["path"]) if uri else ("", path)
            store, _ = self._stores.setdefault((), (ArrowStore(self._filesystem, scheme), ""))
            return store, inside.rstrip("/")
        if uri is None or uri["scheme"] == "file://":
            return LOCAL, self._absolute(uri["path"] if uri else path)
        address = (uri["scheme"], uri["host"], uri["query"] or "")
        if address not in self._stores:
            self._stores[address] = _from_uri(*address)
        store, root = self._stores[address]
        return store, (root.rstrip("/") + uri["path"]).rstrip("/")

    def _absolute(self, path: str) -> str:
        path = self._home + path[1:] if path.startswith("~/") else os.path.expanduser(path)
        whole = os.path.join(self._working_folder, path)
        # Before "..", a link must be followed first, as the system does.
        before, up, after = f"{whole}/".rpartition("/../")
        return os.path.normpath(os.path.join(os.path.realpath(before + up), after) if up else whole)


def _allow_many_connections() -> None:
    """Arrow's S3 client opens as many connections as there are I/O threads when it is made."""
    pa.set_io_thread_count(max(pa.io_thread_count(), CONNECTIONS))


def _from_uri(scheme: str, host: str, query: str) -> tuple[Store, str]:
    _allow_many_connections()
    shown = scheme + host.rpartition("@")[2]  # Without any password.
    try:
        filesystem, root = with_short_retry(
            lambda: fs.FileSystem.from_uri(f"{scheme}{host}/{query}"), shown
        )
    except ValueError as error:
        raise ArgumentError(
            f"pyarrow cannot open {shown} ({describe(error)}). Pass an fsspec filesystem= for it."
        ) from None
    return ArrowStore(filesystem, scheme), root


def _as_arrow(filesystem: object) -> fs.FileSystem:
    if isinstance(filesystem, fs.FileSystem):
        return filesystem
    if hasattr(filesystem, "protocol") and hasattr(filesystem, "cat_file"):
        return fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    raise ArgumentTypeError(f"filesystem must be from pyarrow or fsspec, not {filesystem!r}.")


def _entry(info: fs.FileInfo, path: str) -> Entry:
    return Entry(path, info.size if info.is_file else None, info.mtime_ns or 0)


def _has_settled(changed: int) -> bool:
    """Until the file's clock has ticked, another change would get the same time."""
    return abs(time.time_ns() - changed) > (_SECOND // 50 if changed % _SECOND else 2 * _SECOND)


def _scan(folder: str) -> list[os.DirEntry[str]]:
    return with_short_retry(lambda: list(os.scandir(folder)), folder)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _complete(data: bytes, least: int) -> bytes:
    if len(data) < least:
        raise OSError(f"the read ended after {len(data)} bytes")
    return data
