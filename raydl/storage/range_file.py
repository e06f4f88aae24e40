import io
from collections.abc import Iterable

from raydl.storage.fetcher import Fetcher, Span, merge
from raydl.storage.listing import File


class RangeFile(io.RawIOBase):
    """A stored file for libraries that want to seek and read."""

    def __init__(self, file: File, fetcher: Fetcher, least: int = 0) -> None:
        """Each request fetches at least `least` bytes, and later reads are served from those."""
        assert file.size is not None
        self._file, self._size, self._fetcher, self._least = file, file.size, fetcher, least
        self._position = 0
        self._held: list[tuple[int, bytes]] = []

    def preload(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Fetch (offset, length) pairs together, for the reads that will follow."""
        spans = [Span(self._file, start, min(n, self._size - start)) for start, n in ranges]
        merged = [whole for whole, _ in merge([s for s in spans if s.length and s.length > 0])]
        self._held = list(zip((s.offset for s in merged), self._fetcher.read(merged), strict=True))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self.read_buffer(size))

    def read_buffer(self, size: int | None = -1) -> memoryview:
        """Never more than the file holds, whatever a damaged length field asks for."""
        start, left = self._position, max(self._size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        self._position += size
        if not size:
            return memoryview(b"")
        for offset, data in self._held:
            if offset <= start and start + size <= offset + len(data):
                return memoryview(data)[start - offset : start - offset + size]
        # Bytes that are held are not asked for again, since some servers cannot go back.
        held = (d[start - at :] for at, d in self._held if at <= start < at + len(d))
        data = next(held, b"")
        length = min(max(size - len(data), self._least), left - len(data))
        data += self._fetcher.read_one(Span(self._file, start + len(data), length))
        if self._least:
            self._held = [(start, data)]
        return memoryview(data)[:size]
