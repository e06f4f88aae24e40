"""Stores, a file each behind one small interface, and the choice of one for a path."""

import contextlib
import os
import random
import re
from collections.abc import Callable
from urllib.parse import quote

from pyarrow import fs

from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.storage.stores import hub_paths
from raydl.storage.stores.arrow import ArrowStore, from_uri
from raydl.storage.stores.base import CONNECTIONS, FIRST_SEEN, Commit, Entry, Skip, Store, Version
from raydl.storage.stores.fsspec import FsspecStore, is_fsspec, protocols
from raydl.storage.stores.local import LOCAL
from raydl.storage.stores.url_list import SAMPLE_SIZE, UrlList
from raydl.storage.stores.urls import NameWithUrl, Urls, is_url

__all__ = [
    "CONNECTIONS",
    "FIRST_SEEN",
    "LOCAL",
    "Commit",
    "Entry",
    "Locator",
    "Skip",
    "Store",
    "Version",
    "check_filesystem",
]

_SECONDS_BETWEEN_STATS = 10  # Of one remote file.
_URI = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+]*://)(?P<host>[^/?]*)(?P<path>.*?)(?P<query>\?\w+=.*)?"
)
_S3_SECRET = re.compile(r"\A(s3://[^/:@]+:)([^@]+)(?=@)")


class Locator:
    """Finds the store that a path or URI lies in, and the path within it.

    The working folder, the home folder and each store are fixed when first seen, so that a path
    means the same in every reader. One that is `for_samples` keeps nothing for each path, and the
    paths that it returns must reach their store as they are.
    """

    def __init__(self, filesystem: object = None, *, for_samples: bool = False) -> None:
        check_filesystem(filesystem)
        self._is_for_samples = for_samples
        self._filesystem, self._root = _unwrapped(filesystem)
        self._working_folder, self._home = os.getcwd(), os.path.expanduser("~")
        self._stores: dict[tuple[str, ...], tuple[Store, str]] = {}
        self._web: dict[str, tuple[Store, Urls]] = {}  # By scheme.
        self._url_list = UrlList()

    def __call__(self, path: object) -> tuple[Store, str]:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"Expected a path or URI, not {path!r}.")
        path = os.fspath(path)
        if self.is_on_the_web(path):
            scheme = path.partition("://")[0].lower() + "://"
            if scheme not in self._web:
                self._web.setdefault(scheme, self._web_store(scheme))
            store, urls = self._web[scheme]
            name = NameWithUrl.of(path) if self._is_for_samples else urls.add(path)
            self._url_list.add(store, name)
            return store, name
        if hub_paths.is_on_the_hub(path, self._filesystem, self._root):
            return self._on_the_hub(path)
        uri = _URI.fullmatch(_with_escaped_secret(path))
        if self._filesystem is not None:
            scheme, inside = (uri["scheme"], uri["host"] + uri["path"]) if uri else ("", path)
            if () not in self._stores:
                self._stores.setdefault((), (_store_of(self._filesystem, scheme, self._root), ""))
            return self._stores[()][0], inside.rstrip("/")
        if uri is None or uri["scheme"] == "file://":
            return LOCAL, self._absolute(uri["path"] if uri else path)
        address = (uri["scheme"], uri["host"], uri["query"] or "")
        if address not in self._stores:
            filesystem, root = from_uri(*address)
            self._stores[address] = _store_of(filesystem, address[0]), root
        store, root = self._stores[address]
        return store, (root.rstrip("/") + uri["path"]).rstrip("/")

    def is_on_the_web(self, path: object) -> bool:
        given = self._filesystem
        return is_url(path) and (given is None or (is_fsspec(given) and "http" in protocols(given)))

    def prepare(self, rows: int, paths_of_row: Callable[[int], list[str]]) -> None:
        """Looks at some of the paths that a table names, before readers get their copies.

        So they all read one commit of a repository, and know which hosts a list of URLs has.
        """
        # Evenly spaced rows could all be of one host, if the hosts take turns.
        for row in random.Random(0).sample(range(rows), min(rows, SAMPLE_SIZE)):
            with contextlib.suppress(ArgumentError, DataError):  # Reading the row will report it.
                for path in paths_of_row(row):
                    is_on_the_hub = hub_paths.is_on_the_hub(path, self._filesystem, self._root)
                    if is_on_the_hub or self.is_on_the_web(path):
                        store, inside = self(path)
                        store.pin(inside)

    def commits(self) -> list[Commit]:
        """Returns those that its stores have pinned."""
        return [commit for store, _ in self._stores.values() for commit in store.commits()]

    def _on_the_hub(self, path: str) -> tuple[Store, str]:
        from raydl.storage.stores.hub import HubStore  # urllib3 is slow to import.

        address = (hub_paths.SCHEME,)
        if address not in self._stores:
            self._stores.setdefault(address, (HubStore(self._filesystem), ""))
        return self._stores[address][0], hub_paths.normalized(path, self._root)

    def _web_store(self, scheme: str) -> tuple[Store, Urls]:
        from raydl.storage.stores.http import HttpStore  # urllib3 is slow to import.

        urls = Urls(scheme)
        if self._filesystem is None:
            return HttpStore(scheme, _SECONDS_BETWEEN_STATS, urls, self._url_list), urls
        store = FsspecStore(
            self._filesystem, scheme, _SECONDS_BETWEEN_STATS, urls=urls, url_list=self._url_list
        )
        return store, urls

    def _absolute(self, path: str) -> str:
        path = self._home + path[1:] if path.startswith("~/") else os.path.expanduser(path)
        whole = os.path.join(self._working_folder, path)
        # Before "..", a link must be followed first, as the system does.
        before, up, after = f"{whole}/".rpartition("/../")
        return os.path.normpath(os.path.join(os.path.realpath(before + up), after) if up else whole)


def check_filesystem(filesystem: object) -> None:
    if not (filesystem is None or isinstance(filesystem, fs.FileSystem) or is_fsspec(filesystem)):
        raise ArgumentTypeError(f"filesystem must be from pyarrow or fsspec, not {filesystem!r}.")


def _store_of(filesystem: object, scheme: str, root: str = "") -> Store:
    """pyarrow answers some URIs with a wrapper around fsspec, which would read far ahead."""
    inner, folder = _unwrapped(filesystem)
    if is_fsspec(inner):
        return FsspecStore(inner, scheme, _SECONDS_BETWEEN_STATS, root + folder)
    return ArrowStore(filesystem, scheme, _SECONDS_BETWEEN_STATS)


def _with_escaped_secret(uri: str) -> str:
    """Half of all AWS secret keys hold a "/", which would be taken for the end of the bucket."""
    return _S3_SECRET.sub(lambda match: match[1] + quote(match[2], safe="%"), uri)


def _unwrapped(filesystem: object) -> tuple[object, str]:
    """The fsspec file system inside one of pyarrow's, and the folder that paths begin at."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        inner, root = _unwrapped(filesystem.base_fs)
        if is_fsspec(inner):
            return inner, root + filesystem.base_path
    if isinstance(filesystem, fs.PyFileSystem) and type(filesystem.handler) is fs.FSSpecHandler:
        return filesystem.handler.fs, ""
    return filesystem, ""
