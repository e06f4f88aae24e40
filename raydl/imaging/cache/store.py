"""Decoded images, kept once for all the readers of a node.

    | bytes used | slots: a hash table of offsets | key, shape, pixels | key, shape, pixels | ...

Nothing is ever evicted. Under shuffling the hit rate is then the share of the data that fits,
whereas LRU would drop most images just before their next turn. An entry is written in full before
one aligned store puts its offset in a slot, so nobody sees half of one, and lookups take no lock.
"""

import contextlib
import errno
import mmap
import os
import struct
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from raydl.errors import CacheError
from raydl.imaging.cache import shared_file

KEY_BYTES = 16
_HEADER = struct.Struct(f"<{KEY_BYTES}s3I?3x")
_SMALLEST_ENTRY = 1024  # With a slot for each 512 bytes, the table stays half empty.
_ALIGNMENT = 64


class Cache:
    def __init__(self, name: str, size: int) -> None:
        self._size, self._slots = size, size // 512
        self._start = _aligned(8 * (1 + self._slots))
        self._descriptor = shared_file.open_shared(f"raydl-cache-{name}-{size}", self._prepare)
        weakref.finalize(self, os.close, self._descriptor)
        self._memory = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        self._words = memoryview(mmap.mmap(self._descriptor, self._start)).cast("Q")
        self._threads = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return bool(self._probe(key)[1])

    def get(self, key: bytes) -> np.ndarray | None:
        """A read-only HWC image."""
        _, offset = self._probe(key)
        if not offset:
            return None
        _, height, width, channels, is_planar = _HEADER.unpack_from(self._memory, offset)
        strides = (width, 1, height * width) if is_planar else None
        shape, start = (height, width, channels), offset + _HEADER.size
        return np.ndarray(shape, np.uint8, self._memory, start, strides)

    def has_room(self, pixel_bytes: int) -> bool:
        return self._start + self._words[0] + _entry_size(pixel_bytes) <= self._size

    def put(self, key: bytes, image: np.ndarray, replace: bool = False) -> None:
        """The image keeps its layout. What it replaces stays, for those who are reading it."""
        with self._locked():
            if (key in self and not replace) or not self.has_room(image.nbytes):
                return
            offset = self._start + self._words[0]
            self._words[0] += _entry_size(image.nbytes)
        planes = image.transpose(2, 0, 1)
        stored = planes if planes.flags.c_contiguous else np.ascontiguousarray(image)
        self._write(offset, _HEADER.pack(key, *image.shape, stored is planes))
        self._write(offset + _HEADER.size, stored.data.cast("B"))
        with self._locked():
            slot, taken = self._probe(key)
            self._words[slot] = offset if replace else taken or offset

    def _probe(self, key: bytes) -> tuple[int, int]:
        """The key's slot and its entry's offset, or else a free slot and 0."""
        slot = int.from_bytes(key[:8], "big") % self._slots
        while (at := self._words[1 + slot]) and self._memory[at : at + KEY_BYTES] != key:
            slot = (slot + 1) % self._slots
        return 1 + slot, at

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        """By system call: a write through the mapping would answer a full disk with SIGBUS."""
        with self._explained():
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], offset + done)

    def _prepare(self, descriptor: int) -> None:
        with self._explained():
            if _free_bytes() < self._size:
                raise OSError(errno.ENOSPC, "too small")
            os.posix_fallocate(descriptor, 0, self._start)
            os.ftruncate(descriptor, self._size)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads, shared_file.locked(self._descriptor):
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise CacheError(
                f"{shared_file.FOLDER} on {os.uname().nodename} has {_free_bytes() / 1e9:.2f} GB "
                f"free, too little for a cache of {self._size / 1e9:.2f} GB. Lower "
                "Readers(cache=...), or enlarge it: --shm-size in Docker, or an emptyDir volume "
                "with medium: Memory in Kubernetes."
            ) from None


def _free_bytes() -> int:
    status = os.statvfs(shared_file.FOLDER)
    return status.f_bavail * status.f_frsize


def _entry_size(pixel_bytes: int) -> int:
    return max(_aligned(_HEADER.size + pixel_bytes), _SMALLEST_ENTRY)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
