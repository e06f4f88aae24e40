"""Reaches a dataset's files by their names alone, since a web server lists no folders."""

import contextlib
import json
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raydl.errors import ArgumentTypeError, DataError, PathError, describe
from raydl.redaction import redact
from raydl.storage.access import Storage
from raydl.storage.listing import File, Listing
from raydl.storage.stores import Entry, Locator
from raydl.storage.threads import in_parallel

_MOST_ASKED_FOR_SINGLY = 32


class Folder:
    """Names are relative to its root."""

    def __init__(self, root: str | os.PathLike[str], filesystem: object) -> None:
        if not isinstance(root, str | os.PathLike):
            raise ArgumentTypeError(f"root must be a folder's path or URI, not {root!r:.60}.")
        self._given = os.fspath(root)
        self._locate = Locator(filesystem)
        self._store, path = self._locate(self._given.partition("?")[0] if self._is_url else root)
        self._root = path.rstrip("/")

    def __str__(self) -> str:
        return redact(self._store.scheme + self._root)

    @property
    def _is_url(self) -> bool:
        return self._locate.is_on_the_web(self._given)

    def find(self, name: str) -> File | None:
        path = self._path_of(name)
        found = self._store.stat(path)
        if found is None or found.size is None:
            return None
        return File(self._store, path, found.size, found.modified)

    def require(self, name: str) -> File:
        file = self.find(name)
        if file is None:
            raise self._missing([name])
        return file

    def listing(self, names: Sequence[str]) -> Listing:
        """Returns these files in this order. One that is missing is an error."""
        paths = list(map(self._path_of, names))
        if self._store.can_list and self._store.is_remote and len(names) > _MOST_ASKED_FOR_SINGLY:
            found = self._in_their_folders(paths)
        else:
            found = in_parallel(self._store.stat, paths, "Finding files")
        entries = []
        missing = []
        for name, path, entry in zip(names, paths, found, strict=True):
            if entry is None or entry.size is None or entry.is_dangling:
                missing.append(name)
            else:
                entries.append(entry._replace(path=path[len(self._root) + 1 :]))
        if missing:
            raise self._missing(missing)
        files = replace(Listing.of(self._store, self._root, entries), folders=[""] * len(names))
        files.require_ranges()
        return files

    def json(self, name: str) -> Any:
        with self._naming(name):
            return json.loads(self._read(name))

    def json_lines(self, name: str) -> list[Any]:
        with self._naming(name):
            return [json.loads(line) for line in self._read(name).splitlines() if line.strip()]

    def parquet(self, name: str, without_prefix: str | None = None) -> pa.Table:
        with self._naming(name):
            stored = pq.ParquetFile(pa.BufferReader(self._read(name)))
            names = stored.schema_arrow.names
            if without_prefix:
                names = [each for each in names if not each.startswith(without_prefix)]
            return stored.read(names)

    def _read(self, name: str) -> bytes:
        with Storage() as storage:
            return storage.read(self.require(name))

    @contextlib.contextmanager
    def _naming(self, name: str) -> Any:
        try:
            yield
        except (json.JSONDecodeError, UnicodeDecodeError, pa.ArrowException) as error:
            raise DataError(f"{self}/{name} is damaged: {describe(error)}") from None

    def _path_of(self, name: str) -> str:
        if posixpath.normpath(name).startswith(("../", "/")):
            raise DataError(f"The metadata of {self} names {name!r}, which lies outside it.")
        if not self._is_url:
            return f"{self._root}/{name}"
        base, mark, query = self._given.partition("?")  # A signature may be for the whole folder.
        _, path = self._locate(f"{base.rstrip('/')}/{name}{mark}{query}")
        return path

    def _in_their_folders(self, paths: list[str]) -> list[Entry | None]:
        def entries_of(folder: str) -> dict[str, Entry]:
            if self._store.stat(folder) is None:
                return {}
            entries = self._store.walk(folder, lambda name: False, deep=False)
            return {entry.path: entry for entry in entries}

        folders = list(dict.fromkeys(map(posixpath.dirname, paths)))
        by_folder = dict(zip(folders, in_parallel(entries_of, folders), strict=True))
        return [by_folder[folder].get(name) for folder, name in map(posixpath.split, paths)]

    def _missing(self, names: Sequence[str]) -> PathError:
        others = f", nor do {len(names) - 1:,} more files" if len(names) > 1 else ""
        advice = "" if names[0].startswith("meta/") else _FOR_A_PART
        return PathError(f"{self}/{names[0]} does not exist{others}.{advice}")


_FOR_A_PART = " To read a part of a dataset, choose it with episodes= or fields=."
