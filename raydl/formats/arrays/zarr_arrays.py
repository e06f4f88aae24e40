"""Reads Zarr arrays through the zarr library, version 2 or 3, with raydl's storage below it.

Zarr takes a chunk without a file for one of fill values. So a store's files are listed once, and
one that goes missing later is an error.
"""

import bisect
import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raydl.core import extras
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError, DataError, MissingExtraError, describe
from raydl.formats.arrays.base import UNNAMED, StoredArray, Wanted, chosen, unreadable
from raydl.storage import splits
from raydl.storage.access import Storage
from raydl.storage.data_files import is_hidden
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.kinds import KINDS
from raydl.storage.listing import File, Listing, Paths
from raydl.storage.splits import SplitArgument, SplitChoice
from raydl.storage.stores import Entry, Locator, Store

_ARRAY_MARKERS = ("zarr.json", ".zarray")
_MARKERS = (*_ARRAY_MARKERS, ".zgroup")
_PICKLE = re.compile(r'"(id|name)": "(numcodecs\.)?pickle"')


def list_stores(paths: Paths, filesystem: object, split: SplitArgument) -> Listing | None:
    """Lists the Zarr folders that the paths name, as empty files. `None` if the first has none."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    locate = Locator(filesystem)
    choice = SplitChoice.of(split)
    roots: list[str] = []
    for path in given:
        store, inside = locate(path)
        found = _stores_at(store, inside)
        if not (found or roots):
            return None
        if not found or store is not locate(given[0])[0]:
            raise ArgumentError(f"{path} is no Zarr store in the same storage as {given[0]}.")
        names = splits.with_training_named(list(map(posixpath.basename, found)))
        if choice.is_unset and (merged := splits.splits_among(names)):
            raise splits.merged_splits_error(str(path), merged)
        roots += found
    folder = posixpath.commonpath(list(map(posixpath.dirname, roots)))
    start = folder.rfind("/") + 1
    names = splits.telling_parts([root[start:] for root in roots])
    choice.require_each(store.scheme + folder, names)
    taken = [root for root, name in zip(roots, names, strict=True) if choice.takes(name)]
    return Listing.of(store, folder, [Entry(root[len(folder) :].lstrip("/"), 0) for root in taken])


def _stores_at(store: Store, path: str) -> list[str]:
    """The path is a store, a folder of `*.zarr` stores, or a glob such as `part-*.zarr`."""
    if not store.can_list:
        if path.rstrip("/").endswith(".zarr"):
            raise ArgumentError("HTTP cannot list a Zarr store's files. Pass the open array.")
        return []
    entry = store.stat(path)
    folder = path
    pattern = "*.zarr"
    if entry is None and path.endswith(".zarr"):
        folder, pattern = posixpath.split(path)
        entry = store.stat(folder)
    elif entry and entry.size is None and any(store.stat(f"{path}/{name}") for name in _MARKERS):
        return [path]
    if entry is None or entry.size is not None:
        return []
    entries = list(store.walk(folder, is_hidden, deep=False))
    stores = sorted(fnmatch.filter((each.path for each in entries if each.size is None), pattern))
    others = [each.path for each in entries if each.path.endswith(KINDS["arrays"].extensions)]
    if stores and others and folder == path:
        raise ArgumentError(
            f"{store.scheme}{path} holds Zarr stores and other arrays, such as {min(others)}. "
            "Choose one kind with a glob, such as *.zarr."
        )
    return [f"{folder}/{name}" for name in stores]


def files_of_store(root: File) -> Listing:
    def is_skipped(name: str) -> bool:
        return is_hidden(name) and name not in _MARKERS

    found = [each for each in root.store.walk(root.path, is_skipped) if each.size is not None]
    return Listing.of(root.store, root.path, sorted(found))


def in_zarr(files: Listing, wanted: Wanted, storage: Storage) -> dict[str, StoredArray]:
    zarr = _library()
    root = files.store.scheme + files.paths.prefix.rstrip("/")
    descriptions = {}
    for number, path in enumerate(files.paths):
        if posixpath.basename(path) in _ARRAY_MARKERS:
            file = files[number]
            description = attempt(json.loads, storage.fetcher.read_one(Span(file, 0, file.size)))
            if not isinstance(description, dict):
                raise DataError(f"{file} is cut off or damaged: it is no JSON object.")
            if description.get("node_type") != "group":
                descriptions[posixpath.dirname(path) + "/"] = description
    folders = {each[len(files.paths.prefix) : -1] or UNNAMED: each for each in descriptions}

    arrays: dict[str, StoredArray] = {}
    for name in chosen(folders, wanted, root):
        place = f"{name!r} in {root}"
        description = descriptions[folders[name]]
        if _PICKLE.search(json.dumps({**description, "attributes": None})):
            raise unreadable(place, "holds pickles, which could run any code when they are read")
        if description.get("zarr_format") == 3 and zarr.__version__.startswith("2."):
            raise MissingExtraError(
                f"{place} is in Zarr's format 3, which needs Python 3.11 and zarr 3. "
                "Run: pip install 'zarr>=3.0.8'"
            )
        location = _Location(files, folders[name], _is_blosc(description))
        opened = attempt(_open, location, storage.fetcher)
        if isinstance(opened, Failure):
            raise DataError(f"{place} cannot be opened: {describe(opened.error)}")
        arrays[name] = _Array(
            place=place,
            shape=opened.shape,
            dtype=opened.dtype,
            chunk_rows=opened.chunks[0] if opened.shape else 1,
            is_remote=files.store.is_remote,
            location=location,
        )
    return arrays


def _is_blosc(description: dict[str, Any]) -> bool:
    """Tells whether each chunk's file is what Blosc wrote, in format 2 or 3."""
    *_, last = description.get("codecs") or [description.get("compressor")]
    return isinstance(last, dict) and "blosc" in (last.get("id"), last.get("name"))


class _Location(NamedTuple):
    files: Listing  # Of the whole store.
    folder: str
    is_blosc: bool


@dataclass(eq=False, kw_only=True)
class _Array(StoredArray):
    location: _Location

    def read(self, start: int, stop: int, storage: Storage) -> np.ndarray:
        open_array = partial(_open, self.location, storage.fetcher)
        opened = storage.remembered(self.location, open_array)
        return opened[start:stop]


class Keys(MutableMapping[str, bytes]):
    """The listed files in one array's folder. It is all that zarr 2 needs of a store."""

    def __init__(self, location: _Location, fetcher: Fetcher) -> None:
        self._files, self._folder, self._is_blosc = location
        self.is_remote = self._files.store.is_remote
        self._fetcher = fetcher

    def read(self, key: str, part: slice) -> bytes | None:
        file = self._find(key)
        if file is None:
            return None
        start, stop, _ = part.indices(file.size or 0)
        data = self._fetcher.read_one(Span(file, start, stop - start)) if stop > start else b""
        # Blosc trusts the length in its header, and would read on past the end.
        is_framed = self._is_blosc and key not in _MARKERS
        if is_framed and (len(data) < 16 or int.from_bytes(data[12:16], "little") > len(data)):
            raise DataError(f"{file} is cut off.")
        return data

    def __getitem__(self, key: str) -> bytes:
        data = self.read(key, slice(None))
        if data is None:
            raise KeyError(key)
        return data

    def __contains__(self, key: object) -> bool:
        return self._find(str(key)) is not None

    def __iter__(self) -> Iterator[str]:
        inside = (path for path in self._files.paths if path.startswith(self._folder))
        return (path[len(self._folder) :] for path in inside)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: str, value: bytes) -> None:
        raise PermissionError("raydl only reads.")

    def __delitem__(self, key: str) -> None:
        raise PermissionError("raydl only reads.")

    def _find(self, key: str) -> File | None:
        path = self._folder + key
        number = bisect.bisect_left(self._files.paths, path)
        if number == len(self._files) or self._files.paths[number] != path:
            return None
        return self._files[number]


def _open(location: _Location, fetcher: Fetcher) -> Any:
    zarr = _library()
    keys = Keys(location, fetcher)
    if zarr.__version__.startswith("2."):
        return zarr.open_array(zarr.storage.KVStore(keys), mode="r")
    from raydl.formats.arrays.zarr_store import KeysStore

    return zarr.open_array(KeysStore(keys), mode="r")


def _library() -> Any:
    extras.require("zarr", "Reading Zarr", extra="zarr", package="zarr")
    import zarr

    return zarr
