"""A `pyarrow.fs` file system."""

import contextlib
import copy
import os
import pickle
import uuid
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa
import xxhash
from pyarrow import fs

from raydl.errors import ArgumentError, describe
from raydl.storage.retries import has_expired, with_short_retry
from raydl.storage.stores.base import CONNECTIONS, Entry, Skip, complete
from raydl.storage.stores.remote import RemoteStore

_OPEN_FILES = 256
_SERVICES = ("s3", "gcs", "abfs")
_PLACES = ("endpoint_override", "account_name", "blob_storage_authority", "host", "port")


class ArrowStore(RemoteStore):
    def __init__(
        self, filesystem: fs.FileSystem, scheme: str, seconds_between_stats: float
    ) -> None:
        super().__init__(scheme, seconds_between_stats)
        self.is_service = filesystem.type_name in _SERVICES
        self._filesystem = filesystem
        self._place = _place_of(filesystem)
        self._open: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # Unpickled in this order, so the client is made after room for its connections.
        return {"_room": None, **super().__getstate__(), "_open": None} | {"_room": _Room()}

    def address(self, path: str) -> str:
        return f"{self._place}/{path}"

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        selector = fs.FileSelector(root, recursive=deep)
        found = with_short_retry(lambda: self._info(selector), self.scheme + root)
        prefix = root.strip("/")
        for info in found:
            relative = info.path.strip("/").removeprefix(prefix).lstrip("/")
            if relative and not any(map(skip, relative.split("/"))):
                yield _entry(info, relative)

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        if length is None:
            with self._client() as client, client.open_input_file(file.path) as opened:
                self._check_size(file.path, file.size, opened.size())
                return complete(opened.read_at(opened.size(), 0), opened.size())
        # Opening costs a request, so files that are read in parts stay open.
        self._open = self._open or lru_cache(_OPEN_FILES)(self._open_version)
        try:
            self._check_now_and_then(file)
            with self._client():
                return complete(self._open(file).read_at(length, offset), length)
        except Exception:
            self._open.cache_clear()
            self._trusted_until.pop(file, None)
            raise

    def stat_once(self, path: str) -> Entry | None:
        info = self._info(path)
        return None if info.type == fs.FileType.NotFound else _entry(info, path)

    def _info(self, target: str | fs.FileSelector) -> Any:
        with self._client() as client:
            return client.get_file_info(target)

    def _open_version(self, file: Entry) -> pa.NativeFile:
        return self._filesystem.open_input_file(file.path)

    @contextlib.contextmanager
    def _client(self) -> Iterator[fs.FileSystem]:
        """A client holds on to its credentials, but a new one looks for them again."""
        client = self._filesystem
        try:
            yield client
        except OSError as error:
            if has_expired(error) and client is self._filesystem:
                self._filesystem = copy.deepcopy(client)
            raise


class _Room:
    def __reduce__(self) -> tuple[object, ...]:
        return _allow_many_connections, ()


def from_uri(scheme: str, host: str, query: str) -> tuple[fs.FileSystem, str]:
    _allow_many_connections()
    place = scheme + host
    try:
        return with_short_retry(lambda: fs.FileSystem.from_uri(f"{place}/{query}"), place)
    except ValueError as error:
        raise ArgumentError(
            f"pyarrow cannot open {place} ({describe(error)}). Pass an fsspec filesystem= for it."
        ) from None


def _allow_many_connections() -> None:
    """Arrow's S3 client opens as many connections as there are I/O threads when it is made."""
    pa.set_io_thread_count(max(pa.io_thread_count(), CONNECTIONS))


def _place_of(filesystem: fs.FileSystem) -> str:
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return f"{_place_of(filesystem.base_fs)}/{filesystem.base_path}"
    try:
        if filesystem.type_name not in (*_SERVICES, "hdfs"):
            return xxhash.xxh3_128_hexdigest(pickle.dumps(filesystem))
        options = filesystem.__reduce__()[1][0]  # pyarrow shows them in no other way.
        places = [options.get(name) for name in _PLACES]
    except Exception:
        return uuid.uuid4().hex
    return repr([filesystem.type_name, *places, os.environ.get("AWS_ENDPOINT_URL")])


def _entry(info: fs.FileInfo, path: str) -> Entry:
    return Entry(path, info.size if info.is_file else None, info.mtime_ns or 0)
