"""Keeps statistics on disk, under a hash of the whole source and of the versions of its files.

`Data.fingerprint` would not do: it lets files move, and so misses one that is written again. A
source that runs a user's code, or reads files that it cannot name, is never cached.
"""

from __future__ import annotations

import copyreg
import pickle
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from raydl.data.base import Data, IndexedData
from raydl.errors import warn
from raydl.sources.statistics.summary import Statistics
from raydl.storage import index_cache
from raydl.storage.fetcher import Span
from raydl.storage.pickling import MapsByPath
from raydl.storage.stores import Store
from raydl.storage.versions import Versions

FORMAT_VERSION = 1  # Raise it too when a source, a decoder or a summary gives other numbers.
_STAMP = np.array([FORMAT_VERSION], np.int64)
_FILES_AT_ONCE = 4096
# The code of any other package may do anything, or do something else tomorrow.
_KNOWN_PACKAGES = {
    *("raydl", "numpy", "pyarrow", "builtins", "collections", "copyreg", "datetime", "decimal"),
    *("fractions", "functools", "operator", "pathlib", "re"),
}


class Entries:
    """The cached statistics of one source, as it is now."""

    def __init__(self, data: IndexedData, settings: str, versions: str) -> None:
        self._data = data
        self._settings = settings
        self._versions = versions

    @classmethod
    def of(cls, data: IndexedData, vectors: bool | None) -> Entries | None:
        """Returns `None` if a change of the source could go unnoticed."""
        leaves = [each for each in _all_sources(data) if not each.inner_sources()]
        are_known = all(each.traits.is_fixed_by_files or each.listings() for each in leaves)
        if data.user_objects() or not are_known:
            return None
        settings = _hash_of((data, vectors))
        versions = settings and _versions_of(data)
        return cls(data, settings, versions) if settings and versions else None

    def path_of(self, field: str | int) -> Path:
        name = xxhash.xxh3_128_hexdigest(f"{self._settings} {self._versions} {field!r}".encode())
        return index_cache.folder().with_name("statistics") / f"{name}.npz"

    def load(self, field: str | int) -> Statistics | None:
        return index_cache.load(self.path_of(field), _STAMP)

    def save(self, by_field: Mapping[str | int, Statistics]) -> None:
        if _versions_of(self._data) != self._versions:  # A file changed while it was read.
            return
        try:
            for field, statistics in by_field.items():
                index_cache.save(self.path_of(field), _STAMP, statistics)
        except OSError as error:
            warn(
                f"Statistics cannot be cached, so they will be measured again ({error.strerror}). "
                "Set XDG_CACHE_HOME to a writable folder."
            )


def _all_sources(data: Data) -> Iterator[Data]:
    yield data
    for inner in data.inner_sources():
        yield from _all_sources(inner)


def _versions_of(data: IndexedData) -> str | None:
    """Returns `None` if any file has no version that would change with it."""
    state = xxhash.xxh3_128()
    with closing(Versions(lambda store: store.is_remote)) as versions:
        for spans in _files_of(data):
            (found,) = versions.of([spans])
            if None in found:
                return None
            names = [span.file.store.index_name(span.file.path) for span in spans]
            state.update(ascii((names, found)).encode())
    return state.hexdigest()


def _files_of(data: IndexedData) -> Iterator[list[Span]]:
    for listing in data.listings():
        for start in range(0, len(listing), _FILES_AT_ONCE):
            numbers = range(start, min(start + _FILES_AT_ONCE, len(listing)))
            yield [Span(listing[number]) for number in numbers]
    if not any(each.reads_unlisted_files for each in _all_sources(data)):
        return
    for start in range(0, len(data), _FILES_AT_ONCE):
        by_sample = data.files_of(np.arange(start, min(start + _FILES_AT_ONCE, len(data))))
        yield list(dict.fromkeys(Span(span.file) for own in by_sample for span in own))


def _hash_of(value: object) -> str | None:
    """Hashes a value with all its options and all rows in memory. Returns `None` if it cannot."""
    state = xxhash.xxh3_128()
    try:
        _Describer(SimpleNamespace(write=state.update)).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return state.hexdigest()


class _Describer(pickle.Pickler):
    """Writes a pickle that is the same in each process, and is never loaded."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._tokens: set[str] = set()  # The random names of what sources keep in a context.

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str):
            return 0 if value in self._tokens else value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset) and all(type(each) is str for each in value):
            return ascii(sorted(value)).encode()
        if isinstance(value, Store):  # It holds connections and keys. Its files say where it is.
            return type(value).__name__.encode()
        return None

    def reducer_override(self, value: Any) -> Any:
        module = getattr(value, "__module__", None) or type(value).__module__
        if module.partition(".")[0] not in _KNOWN_PACKAGES or isinstance(value, np.memmap):
            raise pickle.PicklingError(f"{module} is unknown")
        if isinstance(token := getattr(value, "_token", None), str):
            self._tokens.add(token)
        if isinstance(value, MapsByPath):  # Its own pickle would hide what it holds.
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return NotImplemented
