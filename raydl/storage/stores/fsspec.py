"""An fsspec file system. Its open files read far ahead, and some of its methods hide errors."""

import contextlib
import os
import posixpath
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from raydl.core.failure import is_transient
from raydl.errors import RaydlError, StorageError, describe
from raydl.storage.retries import (
    TransientError,
    error_for_status,
    has_expired,
    is_missing,
    with_short_retry,
)
from raydl.storage.stores.base import Entry, Skip, as_modified, complete
from raydl.storage.stores.remote import RemoteStore
from raydl.storage.stores.url_list import UrlList
from raydl.storage.stores.urls import Urls
from raydl.storage.threads import SharedAnswers, in_parallel

_SERVICES = {"s3", "gs", "gcs", "abfs", "az", "http", "https", "hf"}
# What file systems call a file's version: web servers, the Hugging Face Hub, Git hosts and drives.
_TAGS = (
    *("etag", "blob_id", "xet_hash", "lfs", "sha", "hex", "generation", "content_hash"),
    *("sha256", "sha1", "md5", "md5hash", "md5checksum", "content-md5", "digest", "checksum"),
)
_TIMES = ("mtime", "lastmodified", "last_modified", "last-modified", "updated", "modificationtime")
# Options that do not say where the files are. botocore even changes its own as it connects.
_NOT_A_PLACE = re.compile(r"(?i)key|secret|token|password|credential|authorization|retries|timeout")
_BROKEN_CONNECTION = re.compile(r"Connect|Payload|Protocol")  # In the names of error classes.


class FsspecStore(RemoteStore):
    """Paths begin at `root`, or are names from `urls`."""

    def __init__(
        self,
        filesystem: Any,
        scheme: str,
        seconds_between_stats: float,
        root: str = "",
        urls: Urls | None = None,
        url_list: UrlList | None = None,
    ) -> None:
        super().__init__(scheme, seconds_between_stats)
        self.is_service = any(_SERVICES & protocols(each) for each in _layers(filesystem))
        self.can_list = urls is None
        self._filesystem, self._root, self._urls = filesystem, root, urls
        place = repr([_describe(filesystem), os.environ.get("AWS_ENDPOINT_URL")])
        self._place = xxhash.xxh3_128_hexdigest(place.encode())
        self.url_list = url_list
        self._listings_trusted_until = 0.0
        self._folders_asked: SharedAnswers[None] = SharedAnswers()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_listings_trusted_until": 0.0}

    def forget(self) -> None:
        super().forget()
        self._listings_trusted_until = 0.0

    def address(self, path: str) -> str:
        return f"{self._place}/{self._urls.address(path) if self._urls else self._full(path)}"

    def index_name(self, path: str) -> str:
        return self.address(path)

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        """Folder by folder, since fsspec's `find` leaves out one that it fails to list."""

        def listed(folder: str) -> list[dict[str, Any]]:
            path = posixpath.join(root, folder).rstrip("/") or root
            return with_short_retry(lambda: self._list(path), self.scheme + path)

        folders = [""]
        while folders:
            level, folders = zip(folders, in_parallel(listed, folders), strict=True), []
            for folder, found in level:
                for info in found:
                    if not skip(name := posixpath.basename(info["name"].rstrip("/"))):
                        yield _entry(info, folder + name)
                        if deep and info["type"] == "directory" and not info.get("islink"):
                            folders.append(f"{folder}{name}/")

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        try:
            if length is None:
                return self._read_whole(file)
            self._check_now_and_then(file)
            data = self._fetch(file.path, offset, offset + length) if length else b""
        except Exception:
            self._trusted_until.pop(file, None)
            raise
        if len(data) > length:
            raise StorageError(
                f"The file system of {self.scheme}{file.path} ignores byte ranges. For a stream "
                "of URLs, leave out filesystem=."
            )
        if len(data) < length:
            self._trusted_until.pop(file, None)
            self._listings_trusted_until = 0.0
        return complete(data, length)

    def _read_whole(self, file: Entry) -> bytes:
        data = self._fetch(file.path, None, None)
        if file.size is None or len(data) == file.size:
            return data
        self._listings_trusted_until = 0.0
        self._check_size(file.path, file.size, self._stat_file(file.path).size)
        raise TransientError(f"the read gave {len(data)} of {file.size} bytes")

    def _fetch(self, path: str, start: int | None, end: int | None) -> bytes:
        from fsspec import AbstractFileSystem

        try:
            with self._client() as client:
                # The inherited method opens a file, which would read ahead.
                opens = (
                    getattr(_layers(client)[-1].cat_file, "__func__", None)
                    is AbstractFileSystem.cat_file
                )
                options = {"cache_type": "none"} if opens else {}
                return client.cat_file(self._full(path), start=start, end=end, **options)
        except FileNotFoundError:
            self._listings_trusted_until = 0.0
            self._stat_file(path)
            raise TransientError("the store called it missing, but has it") from None

    def stat_once(self, path: str) -> Entry | None:
        for _ in range(2):  # Some classes answer any error with "not found", and give no cause.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                info = self._info(path)
                if info["type"] == "file" and info.get("size") is None:
                    raise StorageError(
                        f"The file system does not tell the size of {self.scheme}{path}. For "
                        "URLs, leave out filesystem=."
                    )
                return _entry(info, path)
            self._listings_trusted_until = 0.0  # The file may be newer than the listing.
        return None

    def _info(self, path: str) -> dict[str, Any]:
        """Many file systems answer from a listing of the whole folder, which they then keep."""
        infos = []

        def ask() -> None:
            with self._client() as client:
                infos.append(client.info(self._full(path)))

        self._drop_old_listings()
        if self.can_list:  # The first question goes alone, or each thread would list the folder.
            self._folders_asked.get(posixpath.dirname(path), ask)
        if not infos:
            ask()
        return infos[0]

    def _drop_old_listings(self) -> None:
        if time.monotonic() < self._listings_trusted_until:
            return
        self._folders_asked.clear()
        with self._client() as client:
            for layer in _layers(client):
                layer.invalidate_cache()
        self._listings_trusted_until = time.monotonic() + self._seconds_between_stats

    def _list(self, path: str) -> list[dict[str, Any]]:
        self._drop_old_listings()
        with self._client() as client:
            own = client._strip_protocol(self._full(path)).strip("/")  # noqa: SLF001
            found = client.ls(self._full(path), detail=True)
        return [info for info in found if info["name"].strip("/") != own]

    def _full(self, path: str) -> str:
        if self._urls:
            return self._urls[path]
        return self._root + path.lstrip("/") if self._root else path

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        client = self._filesystem
        try:
            yield client
        except (RaydlError, MemoryError):
            raise
        except Exception as error:
            if has_expired(error) and client is self._filesystem:
                self._filesystem = _renewed(client)
            if plain := _plain_error(error, is_http=self._urls is not None):
                raise plain from None  # The original may quote a signed URL.
            raise


def is_fsspec(value: object) -> bool:
    return hasattr(value, "protocol") and hasattr(value, "cat_file")


def protocols(filesystem: Any) -> set[str]:
    if any(kind.__name__ == "HTTPFileSystem" for kind in type(filesystem).__mro__):
        return {"http", "https"}  # Older releases of fsspec give this class no protocol.
    named = filesystem.protocol
    return {named} if isinstance(named, str) else set(named)


def _layers(filesystem: Any) -> list[Any]:
    """A file system, and those that it wraps."""
    inner = vars(filesystem).get("fs")
    return [filesystem, *(_layers(inner) if is_fsspec(inner) else ())]


def _renewed(value: Any) -> Any:
    """A client holds on to its credentials, but a new one looks for them again."""
    if not is_fsspec(value):
        return value
    options = {name: _renewed(each) for name, each in value.storage_options.items()}
    return type(value)(*map(_renewed, value.storage_args), **options, skip_instance_cache=True)


def _describe(value: Any) -> object:
    """The options that may say where the files are."""
    if is_fsspec(value):
        return [type(value).__qualname__, _describe([value.storage_args, value.storage_options])]
    if isinstance(value, Mapping):
        kept = (name for name in sorted(value, key=str) if not _NOT_A_PLACE.search(str(name)))
        return {name: _describe(value[name]) for name in kept}
    return list(map(_describe, value)) if isinstance(value, list | tuple) else value


def _plain_error(error: Exception, is_http: bool) -> Exception | None:
    """What really went wrong, where the error itself would mislead."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
    status, headers = _answer_in(cause)
    if status and not has_expired(error):
        return error_for_status(status, headers)
    # s3fs, for one, raises an error of its own from that of its client.
    status, headers = _answer_in(error.__cause__)
    if status in (429, 503):
        return error_for_status(status, headers)
    if not isinstance(cause, Exception) or isinstance(cause, FileNotFoundError):
        return None
    is_broken = is_transient(cause) or _BROKEN_CONNECTION.search(type(cause).__name__)
    is_hidden = cause is not error and isinstance(cause, OSError) and not is_missing(cause)
    # A ValueError comes of parsing an error page, and would pass for damage to the file.
    if is_broken or is_hidden or is_http or isinstance(error, ValueError):
        return TransientError(describe(cause))
    return None


def _answer_in(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """Returns the HTTP status and the headers that a client's error holds."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(response, "status_code", None)
    headers = getattr(error, "headers", None) or getattr(response, "headers", None)
    if isinstance(response, Mapping):  # That of botocore.
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    if not (isinstance(status, int) and 400 <= status < 600):
        return None, {}
    return status, headers or {}


def _entry(info: dict[str, Any], path: str) -> Entry:
    if info["type"] != "file":
        return Entry(path, None)
    fields = {name.lower(): value for name, value in info.items()}
    written = next((fields[name] for name in _TIMES if fields.get(name)), None)
    tag = next((fields[name] for name in _TAGS if fields.get(name)), None)
    return Entry(path, int(info["size"]), as_modified(tag, written))
