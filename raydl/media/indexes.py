"""Keeps the indexes of media files: all of them on disk, and the latest in memory as well."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from raydl.storage import index_cache
from raydl.storage.index_cache import Index
from raydl.storage.lazy_file import LazyFile

_MOST_BYTES_HELD = 32 << 20
_BYTES_AROUND_AN_INDEX = 2048
# The threads that read parts of one remote file must not each build its index.
_BUILDING = [threading.Lock() for _ in range(256)]


class _Latest:
    def __init__(self) -> None:
        self._indexes: OrderedDict[Hashable, Index] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def take(self, key: Hashable) -> Index | None:
        with self._lock:
            index = self._indexes.pop(key, None)
            if index is not None:
                self._bytes -= _size(index)
            return index

    def put(self, key: Hashable, index: Index) -> None:
        with self._lock:
            self._indexes[key] = index
            self._bytes += _size(index)
            while self._bytes > _MOST_BYTES_HELD and len(self._indexes) > 1:
                _, oldest = self._indexes.popitem(last=False)
                self._bytes -= _size(oldest)


_latest = _Latest()


def cached(
    kind: str,
    content: LazyFile,
    make: Callable[[], Index],
    is_usable: Callable[[Index], bool] = bool,
) -> Index:
    """Returns the file's index of this kind. Callers share it, so they must not change it."""
    file = content.file
    kind = f"{kind}-{content.offset}"
    key = (index_cache.cache_path(kind, file), file.size, file.modified)
    with _BUILDING[hash(key) % len(_BUILDING)]:
        index = _latest.take(key)
        if index is None or not is_usable(index):
            index = index_cache.cached(kind, file, make, is_usable, index_cache.warn_of_unsaved)
        if file.modified:  # Without a version, a change could go unnoticed.
            _latest.put(key, index)
        return index


def _size(index: Index) -> int:
    return _BYTES_AROUND_AN_INDEX + sum(array.nbytes for array in index.values())
