"""A file, or a member of an archive, that is read only where a transform needs it."""

from concurrent.futures import Future
from functools import cached_property

from raydl.errors import DataError, FileChangedError, MissingFileError
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.stores import FIRST_SEEN


class LazyFile:
    """It stands in a sample in the place of the bytes."""

    def __init__(self, span: Span, fetcher: Fetcher) -> None:
        self._span, self._fetcher = span, fetcher
        self.offset, self.is_remote = span.offset, span.file.store.is_remote
        self._ahead: tuple[int, int, Future[bytes]] | None = None

    def __len__(self) -> int:
        return (self.file.size or 0) if self._span.length is None else self._span.length

    @cached_property
    def file(self) -> File:
        """With its size and version, even if it was never listed."""
        file = self._span.file
        if file.size is not None and file.modified != FIRST_SEEN:
            return file
        found = self._fetcher.retries.retrying(lambda: file.store.stat(file.path), str(file))
        if found is None or found.size is None:
            raise self._lost(MissingFileError(f"{file} does not exist."))
        size = found.size if file.size is None else file.size
        return File(file.store, file.path, size, found.modified)

    def prefetch(self, start: int, stop: int) -> None:
        if self._fetcher.works_ahead(self.file.store):
            self._ahead = start, stop, self._fetcher.submit(self._part(start, stop))

    def __getitem__(self, part: slice) -> bytes:
        """As a slice of the bytes."""
        start, stop, _ = part.indices(len(self))
        try:
            if self._ahead and self._ahead[0] <= start and stop <= self._ahead[1]:
                first, _, future = self._ahead
                return future.result()[start - first : stop - first]
            return self._fetcher.read_one(self._part(start, stop)) if start < stop else b""
        except (MissingFileError, FileChangedError) as error:
            raise self._lost(error) from None

    def _part(self, start: int, stop: int) -> Span:
        return Span(self.file, self.offset + start, stop - start)

    def _lost(self, error: Exception) -> Exception:
        """A file of its own is one bad sample, but a lost archive is an error."""
        return DataError(str(error)) if self._span.length is None else error
