"""One reader's way to stored files. It is the part of a `ReadContext` that a format may use."""

import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from typing_extensions import Self

from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

T = TypeVar("T")
_MOST_REMEMBERED = 256
_LEAST_READ = 16 << 10  # Libraries read headers a few bytes at a time.


class _Remembered:
    """A value that is made once, however many threads want it first."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_made = False

    def get(self, make: Callable[[], T]) -> T:
        with self._lock:
            if not self._is_made:
                self._value: Any = make()
                self._is_made = True
        return self._value


class Storage:
    """Reads the files of a `Chunked` source, wherever they lie. Several threads may share it.

    In a loader, reads are retried, counted in `stats()` and kept in the disk cache. A file that has
    changed since it was listed is an error.

    Example:
        (file,) = sources.Chunked.list_files("clicks")
        with sources.Storage() as storage:
            assert storage.read(file, 0, 4) == b"PAR1"
    """

    def __init__(self, fetcher: Fetcher | None = None) -> None:
        self.fetcher = fetcher or Fetcher()
        self.is_a_trial = True  # Whether it only looks at some samples, outside a run.
        self.shared: dict[Hashable, Any] = {}  # What lanes have in common. It bounds its own size.
        self._remembered: OrderedDict[Hashable, _Remembered] = OrderedDict()
        self._lock = threading.Lock()

    def open(self, file: File) -> io.RawIOBase:
        """Returns a binary file that can seek, and that fetches only what is read."""
        return RangeFile(file, self.fetcher, _LEAST_READ)

    def read(self, file: File, offset: int = 0, length: int | None = None) -> bytes:
        """Returns a part of a file, by default up to its end."""
        left = max((file.size or 0) - offset, 0)
        length = left if length is None else min(length, left)
        if not length:
            return b""
        return self.fetcher.read_one(Span(file, offset, length))

    def remembered(self, name: Hashable, make: Callable[[], T]) -> T:
        """Returns something small that is costly to make, such as a footer or an open table.

        The reader keeps the 256 that it has used last. Its threads share them, and so do all its
        sources, so the name must say which data is meant, as `("lmdb", path)` does.
        """
        with self._lock:
            entry = self._remembered.pop(name, None) or _Remembered()
            self._remembered[name] = entry
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.popitem(last=False)
        return entry.get(make)

    def close(self) -> None:
        """Ends the reads that are under way."""
        self.fetcher.close()
        self.shared.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
