"""`http://` and `https://` URLs."""

import contextlib
import re
import ssl
import threading
import urllib.request
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3
from urllib3 import exceptions
from urllib3.response import BaseHTTPResponse

from raydl.errors import ArgumentError, StorageError, describe
from raydl.storage.retries import TransientError, error_for_status
from raydl.storage.stores.base import CONNECTIONS, Entry, Skip, as_modified, complete
from raydl.storage.stores.remote import RemoteStore
from raydl.storage.stores.url_list import UrlList
from raydl.storage.stores.urls import Urls

_TIMEOUT = urllib3.Timeout(connect=10, read=30)
# urllib3 only follows redirects. Retrying is left to the caller.
_REDIRECTS = urllib3.Retry(
    total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False
)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_SKIPPED_AT_ONCE = 1 << 20
_DOWNLOADS_KEPT = 256


class _Download:
    """A response, and how far into the file it has been read."""

    def __init__(self, path: str, response: BaseHTTPResponse) -> None:
        headers = response.headers
        self.path, self._response = path, response
        self.modified = as_modified(headers.get("ETag"), headers.get("Last-Modified"))
        self.encoding = headers.get("Content-Encoding", "").lower().replace("identity", "")
        self.is_partial = response.status == 206
        # Otherwise a broken connection looks like the end of the file.
        self.has_known_end = response.chunked or response.length_remaining is not None
        self.position, self.size = 0, response.length_remaining
        if self.is_partial:
            if not (match := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))):
                raise TransientError("the server sent a range without saying which")
            self.position, self.size = int(match[1]), None if match[2] == "*" else int(match[2])
        if self.encoding:
            self.size = None

    def read(self, length: int | None) -> bytes:
        data = self._response.read(length, decode_content=True)
        self.position += len(data)
        return data

    def skip_to(self, offset: int) -> None:
        while self.position < offset:
            complete(self.read(min(offset - self.position, _SKIPPED_AT_ONCE)), 1)

    def close(self) -> None:
        """A response that was read to its end has already given its connection back."""
        self._response.close()
        self._response.release_conn()


class BaseHttpStore(RemoteStore):
    """Reads files by HTTP requests. A subclass says where to send them."""

    is_service = True

    def __init__(self, scheme: str, seconds_between_stats: float) -> None:
        super().__init__(scheme, seconds_between_stats)
        self._without_ranges: set[str] = set()
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_lock", "_pools", "_paused"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._lock = threading.Lock()
        self._pools: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._paused: list[_Download] = []  # Of whole files, to go on with at the next read.

    @abstractmethod
    def _respond(self, path: str, headers: dict[str, str]) -> BaseHTTPResponse:
        """Sends a GET for a file."""

    def index_name(self, path: str) -> str:
        return self.address(path)

    def has_ranges(self, path: str) -> bool:
        return path not in self._without_ranges

    def read(self, file: Entry, offset: int, length: int | None) -> bytes:
        if length == 0:
            self._check_now_and_then(file)
            return b""
        with self._plain_errors(file.path):
            if length is None:
                return self._read_whole(file)
            download = self._resume(file.path, offset) or self._start(file.path, offset, length)
            with contextlib.ExitStack() as unless_paused:
                unless_paused.callback(download.close)
                if download.size is not None:
                    self._check_size(file.path, file.size, download.size)
                self._check_version(file, download.modified)
                download.skip_to(offset)
                data = complete(download.read(length), length)
                if not download.is_partial and download.position != file.size:
                    unless_paused.pop_all()
                    self._pause(download)
                return data

    def _read_whole(self, file: Entry) -> bytes:
        with contextlib.closing(self._get(file.path)) as download:
            data = download.read(None)
        if not download.has_known_end and len(data) != (file.size or self._count(file.path)):
            raise TransientError(f"the download ended after {len(data)} bytes")
        self._check_size(file.path, file.size, len(data))
        return data

    def _count(self, path: str) -> int:
        """The size of a file whose server does not tell it."""
        sizes = set()
        for _ in range(2):
            with contextlib.closing(self._get(path)) as download:
                while download.read(_SKIPPED_AT_ONCE):
                    pass
            sizes.add(download.position)
            if download.has_known_end:
                break
        if len(sizes) > 1:
            raise TransientError("two downloads differed in length")
        return download.position

    def _start(self, path: str, offset: int, length: int) -> _Download:
        """It begins at `offset` or before."""
        if self.has_ranges(path):
            with contextlib.suppress(EOFError):
                download = self._get(path, {"Range": f"bytes={offset}-{offset + length - 1}"})
                # A range of encoded bytes cannot be decoded.
                if not (download.is_partial and download.encoding) and download.position <= offset:
                    return download
                download.close()
        return self._get(path)

    def _resume(self, path: str, offset: int) -> _Download | None:
        with self._lock:
            behind = [d for d in self._paused if d.path == path and d.position <= offset]
            if nearest := max(behind, key=lambda download: download.position, default=None):
                self._paused.remove(nearest)
            return nearest

    def _pause(self, download: _Download) -> None:
        with self._lock:
            self._paused.append(download)
            if len(self._paused) > _DOWNLOADS_KEPT:
                self._paused.pop(0).close()

    def _get(self, path: str, headers: dict[str, str] | None = None) -> _Download:
        response = self._respond(path, headers or {})
        try:
            if response.status == 416 and headers:  # The file ends before the range.
                raise EOFError
            if response.status not in (200, 206):
                raise error_for_status(response.status, response.headers)
            download = _Download(path, response)
            if download.encoding and download.encoding not in response.CONTENT_DECODERS:
                raise StorageError(
                    f"{self.scheme}{path} comes with Content-Encoding: {download.encoding}, which "
                    "cannot be decoded. Serve it plain, or with gzip."
                )
        except Exception:
            response.close()
            response.release_conn()
            raise
        return download

    def _send(
        self, method: str, url: str, headers: dict[str, str], follow_redirects: bool = True
    ) -> BaseHTTPResponse:
        """urllib3 drops the Authorization header at a redirect to another host."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        own = urllib3.make_headers(accept_encoding="identity", basic_auth=unquote(login) or None)
        return self._pool(parts.scheme, host).request(
            method,
            parts._replace(netloc=host).geturl(),
            headers=own | headers,
            redirect=follow_redirects,
            retries=_REDIRECTS,
            timeout=_TIMEOUT,
            preload_content=False,
        )

    def _pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        with self._lock:
            if (scheme, host) not in self._pools:
                if len(self._pools) >= CONNECTIONS:  # A table of URLs may name any number of hosts.
                    del self._pools[next(iter(self._pools))]
                self._pools[scheme, host] = _new_pool(scheme, host)
            return self._pools[scheme, host]

    @contextlib.contextmanager
    def _plain_errors(self, path: str) -> Iterator[None]:
        """urllib3's own quote the whole URL."""
        try:
            yield
        except (exceptions.HTTPError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            inner = cause.args[0] if cause.args else None
            message = describe(cause)
            # A malformed URL, a loop of redirects, or a certificate that is not trusted.
            if isinstance(cause, ValueError | exceptions.ResponseError) or isinstance(
                inner, ssl.SSLCertVerificationError
            ):
                raise StorageError(f"Cannot read {self.scheme}{path}: {message}") from None
            raise TransientError(message) from None


class HttpStore(BaseHttpStore):
    """It sends only GET, since HEAD is often missing, and a signed URL allows one method."""

    can_list = False

    def __init__(
        self, scheme: str, seconds_between_stats: float, urls: Urls, url_list: UrlList
    ) -> None:
        super().__init__(scheme, seconds_between_stats)
        self._urls = urls
        self.url_list = url_list

    def address(self, path: str) -> str:
        return self._urls.address(path)

    def walk(self, root: str, skip: Skip, deep: bool = True) -> Iterator[Entry]:
        raise ArgumentError(f"{self.scheme}{root} cannot be listed, since HTTP has no folders.")

    def stat_once(self, path: str) -> Entry | None:
        with contextlib.suppress(FileNotFoundError), self._plain_errors(path):
            with contextlib.closing(self._start(path, 0, 1)) as download:
                if download.is_partial:
                    download.read(1)  # Which keeps the connection.
            size = self._count(path) if download.size is None else download.size
            if size > 1 and not download.is_partial:
                self._without_ranges.add(path)
            return Entry(path, size, download.modified)
        return None

    def _respond(self, path: str, headers: dict[str, str]) -> BaseHTTPResponse:
        return self._send("GET", self._urls[path], headers)


def _new_pool(scheme: str, host: str) -> urllib3.PoolManager:
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=CONNECTIONS)
    url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=url.auth and unquote(url.auth))
    return urllib3.ProxyManager(url.url, proxy_headers=login, maxsize=CONNECTIONS)
