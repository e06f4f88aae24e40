"""A reader on its consumer's node collates large arrays into memory that both have mapped.

That saves the copy into the object store and the copy out of it. Each call tells the reader which
earlier calls the consumer still awaits or holds arrays of, and all other memory is used again.
Arrays that were made elsewhere are copied into one shared buffer, if there is enough of them.
The memory has no name, so it ends with the last of the two.
"""

from __future__ import annotations

import itertools
import mmap
import os
import uuid
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydl.core.buffers import IDLE_BUFFERS, SMALLEST_POOLED, BufferPool
from raydl.runtime.transport import memory_file
from raydl.runtime.transport.channel import Channel, Handle, Sender

if TYPE_CHECKING:
    from raydl.runtime.transport.channel import Array

_MOST_SHARED = 32  # Each takes file descriptors. Further batches stay in the reply.


@dataclass(frozen=True)
class SharedLease:
    """Keeps the arrays of one call from being overwritten, while the consumer holds it."""

    call: int
    others: frozenset[int]  # The earlier leases that still exist.
    forked: frozenset[int]  # Those that a child process has inherited, and may keep for good.


class Buffer(NamedTuple):
    """One of a reader's shared buffers."""

    name: str
    path: str
    existing: frozenset[str]  # The names of all the reader's buffers.


class Shared(NamedTuple):
    """Travels in an array's place."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Overflow:
    """An array for which no shared memory was left."""

    array: np.ndarray


class _File(NamedTuple):
    name: str
    descriptor: int
    size: int


class SharedMemorySender(Sender):
    buffers: SharedBuffers

    def __init__(self, capacity: int = IDLE_BUFFERS) -> None:
        self.buffers = SharedBuffers(capacity)
        self._sent: dict[int, list[np.ndarray]] = {}  # By call. It keeps their buffers in use.

    def begin(self, lease: SharedLease | None) -> None:
        if lease is None:
            return
        for call in lease.forked:
            self.buffers.give_up(self._sent.get(call, ()))
        self._sent = {call: self._sent[call] for call in lease.others & self._sent.keys()}

    def send(self, lease: SharedLease | None, arrays: Sequence[Array]) -> list[Handle]:
        handles = super().send(lease, arrays)
        if lease is None:
            return handles
        arrays_by_number = {
            number: array
            for number, array in enumerate(handles)
            if isinstance(array, np.ndarray) and array.dtype.kind in "biufc"
        }
        self._copy_into_shared_memory(arrays_by_number)
        found = self.buffers.handles(list(arrays_by_number.values()))
        for (number, array), handle in zip(arrays_by_number.items(), found, strict=True):
            handles[number] = handle
            if isinstance(handle, Shared):
                self._sent.setdefault(lease.call, []).append(array)
        return handles

    def _copy_into_shared_memory(self, arrays: dict[int, np.ndarray]) -> None:
        """Replaces those that do not lie there yet, unless they are too small to be worth it."""
        outside = {
            number: array
            for number, array in arrays.items()
            if self.buffers.start_of_file(array) is None
        }
        if sum(array.nbytes for array in outside.values()) < SMALLEST_POOLED:
            return
        if not self.buffers.has_room():
            return
        copies = self.buffers.empty_together(
            [(each.shape, each.dtype) for each in outside.values()]
        )
        for (number, array), copy in zip(outside.items(), copies, strict=True):
            copy[...] = array
            arrays[number] = copy


class SharedBuffers(BufferPool):
    """A pool whose buffers are files in memory, which the consumer opens through /proc."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._files: dict[int, _File] = {}  # By the address at which each is mapped.
        self._given_up: set[int] = set()  # Addresses that are never written again.

    def give_up(self, arrays: Iterable[np.ndarray]) -> None:
        starts = map(self.start_of_file, arrays)
        self._given_up.update(start for start in starts if start is not None)

    def has_room(self) -> bool:
        """Returns whether a further buffer may be a shared one."""
        return bool(self._idle) or len(self._files) < _MOST_SHARED

    def start_of_file(self, array: np.ndarray) -> int | None:
        """Returns the address of the file in which the array lies without gaps, if any."""
        if not array.flags.c_contiguous:
            return None
        address = array.ctypes.data
        for start, file in self._files.copy().items():  # A finalizer may take one out at any time.
            if start <= address < start + file.size:
                return start
        return None

    def handles(self, arrays: Sequence[np.ndarray]) -> list[Handle]:
        """Returns what travels in each array's place, which is itself if it lies in no file."""
        files = self._files.copy()
        existing = frozenset(file.name for file in files.values())
        buffers = {
            start: Buffer(file.name, f"/proc/{os.getpid()}/fd/{file.descriptor}", existing)
            for start, file in files.items()
        }
        handles: list[Handle] = []
        for array in arrays:
            start = self.start_of_file(array)
            if start is not None:
                offset = array.ctypes.data - start
                handles.append(Shared(buffers[start], offset, array.shape, array.dtype))
            elif array.nbytes >= SMALLEST_POOLED:
                handles.append(Overflow(array))
            else:
                handles.append(array)
        return handles

    def _take(self, size: int) -> np.ndarray:
        memory = super()._take(size)
        while memory.ctypes.data in self._given_up:
            self._given_up.remove(memory.ctypes.data)
            memory = super()._take(size)
        return memory

    def _allocate(self, size: int) -> np.ndarray:
        if len(self._files) >= _MOST_SHARED:
            return super()._allocate(size)
        name = f"raydl-batch-{uuid.uuid4().hex}"
        descriptor = memory_file.create(name)
        os.ftruncate(descriptor, size)
        memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self._files[memory.ctypes.data] = _File(name, descriptor, size)
        weakref.finalize(memory, _forget, self._files, memory.ctypes.data).atexit = False
        return memory


class SharedMemoryChannel(Channel):
    name = "shared memory"

    def __init__(self) -> None:
        self._calls = itertools.count()
        self._leases: weakref.WeakValueDictionary[int, SharedLease] = weakref.WeakValueDictionary()
        self._mapped: dict[str, mmap.mmap] = {}
        self._forked: frozenset[int] = frozenset()
        _CHANNELS.add(self)

    def lease(self) -> SharedLease:
        lease = SharedLease(next(self._calls), frozenset(self._leases), self._forked)
        self._forked = frozenset()
        self._leases[lease.call] = lease
        return lease

    def receive(self, lease: SharedLease, handles: Sequence[Any]) -> list[Array]:
        opened: dict[str, np.ndarray] = {}
        arrays: list[Array] = []
        for handle in handles:
            if isinstance(handle, Shared):
                name = handle.buffer.name
                if name not in opened:
                    opened[name] = self._open(lease, handle.buffer)
                arrays.append(np.ndarray(handle.shape, handle.dtype, opened[name], handle.offset))
            elif isinstance(handle, Overflow):
                self.fallback = (
                    f"Some batches are copied in place of being shared: more than {_MOST_SHARED} "
                    "arrays of one reader were held at once."
                )
                arrays.append(handle.array)
            else:
                arrays.append(handle)
        return arrays

    def note_fork(self) -> None:
        self._forked |= frozenset(self._leases)

    def _open(self, lease: SharedLease, buffer: Buffer) -> np.ndarray:
        if buffer.name not in self._mapped:
            for freed in self._mapped.keys() - buffer.existing:
                del self._mapped[freed]
            self._mapped[buffer.name] = _map(buffer)
        # Every later view keeps `memory` alive, and the finalizer keeps the lease until then.
        memory = np.frombuffer(self._mapped[buffer.name], np.uint8)
        weakref.finalize(memory, id, lease).atexit = False
        return memory


_CHANNELS: weakref.WeakSet[SharedMemoryChannel] = weakref.WeakSet()


def _before_a_fork() -> None:
    for channel in list(_CHANNELS):
        channel.note_fork()


os.register_at_fork(before=_before_a_fork)


def _forget(files: dict[int, _File], address: int) -> None:
    os.close(files.pop(address).descriptor)


def _map(buffer: Buffer) -> mmap.mmap:
    descriptor = os.open(buffer.path, os.O_RDWR)
    try:
        if buffer.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(f"{buffer.path} belongs to another process by now")
        return mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
