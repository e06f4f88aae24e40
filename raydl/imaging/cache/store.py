"""Decoded images, kept once for all the readers of a node.

    | bytes used | slots: a hash table of offsets | key, shape, pixels | key, shape, pixels | ...

Nothing is ever evicted. Under shuffling the hit rate is then the share of the data that fits,
whereas LRU would drop most images just before they are needed. An entry is written in full before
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
from typing import NamedTuple

import numpy as np

from raydl.errors import CacheError
from raydl.imaging.cache import shared_file

KEY_BYTES = 16
# An entry starts with its key, height, width and channels, and whether the channels come first.
_HEADER = struct.Struct(f"<{KEY_BYTES}s3I?3x")
_BYTES_PER_SLOT = 512
_SMALLEST_ENTRY = 2 * _BYTES_PER_SLOT  # So the table stays at least half empty.
_ALIGNMENT = 64
_WORD_BYTES = 8
_BYTES_USED = 0  # The number of the word that counts the entries' bytes.
_FIRST_SLOT = 1  # The number of the word at which the table starts.


class _Probe(NamedTuple):
    word: int  # The key's slot, or else the free slot that it would take.
    offset: int  # That of its entry, or 0 if it has none.


class Cache:
    """Maps keys to uint8 images. All processes that give one name and size share its memory."""

    def __init__(self, name: str, size: int) -> None:
        self._size = size
        self._slot_count = size // _BYTES_PER_SLOT
        self._entries_start = _aligned(_WORD_BYTES * (_FIRST_SLOT + self._slot_count))
        self._descriptor = shared_file.open_shared(f"raydl-cache-{name}-{size}", self._prepare)
        weakref.finalize(self, os.close, self._descriptor)
        self._memory = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        self._words = memoryview(mmap.mmap(self._descriptor, self._entries_start)).cast("Q")
        self._thread_lock = threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return bool(self._probe(key).offset)

    def get(self, key: bytes) -> np.ndarray | None:
        """Returns a read-only HWC image, or `None` if the key has none."""
        offset = self._probe(key).offset
        if not offset:
            return None
        _, height, width, channels, is_planar = _HEADER.unpack_from(self._memory, offset)
        strides = (width, 1, height * width) if is_planar else None
        shape = (height, width, channels)
        return np.ndarray(shape, np.uint8, self._memory, offset + _HEADER.size, strides)

    def has_room(self, pixel_bytes: int) -> bool:
        return (
            self._entries_start + self._words[_BYTES_USED] + _entry_size(pixel_bytes) <= self._size
        )

    def put(self, key: bytes, image: np.ndarray, replace: bool = False) -> None:
        """Adds an image in its own layout, if it fits. An entry that it replaces stays readable."""
        with self._locked():
            if (key in self and not replace) or not self.has_room(image.nbytes):
                return
            offset = self._entries_start + self._words[_BYTES_USED]
            self._words[_BYTES_USED] += _entry_size(image.nbytes)
        planes = image.transpose(2, 0, 1)
        is_planar = planes.flags.c_contiguous
        stored = planes if is_planar else np.ascontiguousarray(image)
        self._write(offset, _HEADER.pack(key, *image.shape, is_planar))
        self._write(offset + _HEADER.size, stored.data.cast("B"))
        with self._locked():
            probe = self._probe(key)
            if replace or not probe.offset:  # Another reader may have added it meanwhile.
                self._words[probe.word] = offset

    def _probe(self, key: bytes) -> _Probe:
        slot = int.from_bytes(key[:8], "big") % self._slot_count
        while True:
            offset = self._words[_FIRST_SLOT + slot]
            if not offset or self._memory[offset : offset + KEY_BYTES] == key:
                return _Probe(_FIRST_SLOT + slot, offset)
            slot = (slot + 1) % self._slot_count

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        """Writes by system call, since the mapping would answer a full disk with SIGBUS."""
        with self._explaining_a_full_disk():
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], offset + done)

    def _prepare(self, descriptor: int) -> None:
        with self._explaining_a_full_disk():
            if _free_bytes() < self._size:
                raise OSError(errno.ENOSPC, "too small")
            os.posix_fallocate(descriptor, 0, self._entries_start)
            os.ftruncate(descriptor, self._size)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._thread_lock, shared_file.locked(self._descriptor):
            yield

    @contextlib.contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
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
