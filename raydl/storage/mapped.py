"""Memory maps of files: which file lies behind an address, and mapping it again."""

from __future__ import annotations

import mmap
import os
import socket
from bisect import bisect_right
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

from raydl.errors import FileChangedError, PathError

_OPEN: WeakValueDictionary[object, mmap.mmap] = WeakValueDictionary()


class Place(NamedTuple):
    path: str
    size: int  # Of the file.
    offset: int


class Mappings:
    """Those of this process that show just what their file holds."""

    def place_of(self, start: int, stop: int) -> Place | None:
        """Of a range of addresses."""
        number = bisect_right(self._regions, start, key=lambda region: region[0]) - 1
        if number < 0 or stop > self._regions[number][1]:
            return None
        low, _, offset, path = self._regions[number]
        # A deleted file's name ends in "(deleted)". torch's shared memory ends with its process.
        if not os.path.isfile(path) or path.startswith("/dev/shm/torch_"):
            return None
        return Place(path, os.path.getsize(path), offset + start - low)

    @cached_property
    def _regions(self) -> list[tuple[int, int, int, str]]:
        regions = []
        with open("/proc/self/maps", "rb") as lines:
            for line in lines:
                span, mode, offset, _, _, *path = line.rstrip(b"\n").split(maxsplit=5)
                if path and mode != b"rw-p":  # Changes to a private map are in no file.
                    low, high = (int(each, 16) for each in span.split(b"-"))
                    regions.append((low, high, int(offset, 16), os.fsdecode(path[0])))
        return regions


def map_file(path: str, size: int) -> mmap.mmap:
    """For reading. Each map holds a descriptor, so those of one file are shared."""
    try:
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            if found.st_size != size:
                raise FileChangedError(
                    f"{path} has changed since it was mapped: it had {size} bytes and now has "
                    f"{found.st_size}. Build the source again."
                )
            name = (found.st_dev, found.st_ino, size)
            return _OPEN.setdefault(name, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        raise PathError(
            f"{path} is missing on node {socket.gethostname()}. A memory map travels as its path, "
            "so mount it on every node, or load it with numpy.array(...)."
        ) from None
