"""The stored format. Any change to it needs a new `FORMAT_VERSION`.

A remote file is cut into segments, and those into pages. A segment is one sparse file: its bytes,
and then a checksum for each page. A page counts only if its checksum fits, so pages that are
absent, half written or damaged all look alike, and neither reading nor writing needs a lock.
"""

import contextlib
import os
import struct
from typing import NamedTuple

import xxhash

FORMAT_VERSION = 1
PAGE = 4 << 10
SEGMENT = 4 << 20
_CHECKSUM = 8


class Segment(NamedTuple):
    key: int
    start: int  # In the remote file, as are all offsets here.
    length: int

    @classmethod
    def at(cls, offset: int, address: str, size: int, modified: int) -> "Segment":
        start = offset - offset % SEGMENT
        identity = struct.pack("<3q", size, modified, start) + os.fsencode(address)
        return cls(xxhash.xxh3_128_intdigest(identity), start, min(SEGMENT, size - start))

    @property
    def name(self) -> str:
        """It ends in the pages of disk that the segment takes when full."""
        pages = _pages(self.length + _CHECKSUM * _pages(self.length))
        return f"{self.key:032x}.{pages}"

    def read(self, path: str, start: int, stop: int) -> list[memoryview | None]:
        """The pages between two bounds of pages, with `None` for each that cannot be used."""
        count = _pages(stop - start)
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                stored = os.pread(descriptor, _CHECKSUM * count, self._checksums_at(start))
                pages = _cut(os.pread(descriptor, stop - start, start - self.start))
                with contextlib.suppress(OSError):
                    os.utime(descriptor)  # Marks it as in use.
            finally:
                os.close(descriptor)
            sums = self._checksums(pages, start)
            if len(pages) == count and b"".join(sums) == stored:
                return list(pages)
            checked = [
                page if stored.startswith(own, _CHECKSUM * number) else None
                for number, (page, own) in enumerate(zip(pages, sums, strict=True))
            ]
            return checked + [None] * (count - len(pages))
        return [None] * count

    def write(self, path: str, start: int, data: memoryview) -> None:
        """Whole pages, into a file that exists."""
        sums = b"".join(self._checksums(_cut(data), start))
        with open(path, "r+b") as file:
            for offset, part in ((start - self.start, data), (self._checksums_at(start), sums)):
                file.seek(offset)
                file.write(part)

    def _checksums_at(self, offset: int) -> int:
        return self.length + _CHECKSUM * ((offset - self.start) // PAGE)

    def _checksums(self, pages: list[memoryview], start: int) -> list[bytes]:
        """Seeded by the place, so that a good page in another's place fails too."""
        first = (self.key >> 65) + start // PAGE
        return list(map(xxhash.xxh3_64_digest, pages, range(first, first + len(pages))))


def disk_bytes(name: str) -> int | None:
    """What a segment of this name may come to take. `None` for any other file."""
    key, _, pages = name.partition(".")
    return PAGE * int(pages) if len(key) == 32 and pages.isdecimal() else None


def _pages(length: int) -> int:
    return -(-length // PAGE)


def _cut(data: bytes | memoryview) -> list[memoryview]:
    view = memoryview(data)
    return [view[start : start + PAGE] for start in range(0, len(view), PAGE)]
