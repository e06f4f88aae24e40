"""A reader on its consumer's node collates large arrays into memory that both have mapped.

That saves the copy into the object store and the copy out of it. Each call tells the reader which
earlier calls the consumer still awaits or holds arrays of, and all other memory is used again.
Other arrays, such as a table's columns, are copied into one bundle if there is enough of them.
The memory has no name, so it ends with the last of the two.
"""

from __future__ import annotations

import itertools
import math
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
_ALIGNMENT = 64


@dataclass(frozen=True)
class SharedLease:
    """Keeps the arrays of one call from being overwritten, while the consumer holds it."""

    call: int
    others: frozenset[int]  # The earlier leases that still exist.
    forked: frozenset[int]  # Those that a child process has inherited, and may keep for good.


@dataclass(frozen=True)
class Shared:
    """Travels in an array's place."""

    name: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    existing: frozenset[str]  # The names of all the reader's buffers.


class Bundled(NamedTuple):
    """Travels in the place of an array that was copied into a bundle."""

    bundle: Shared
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
        for number, array in enumerate(handles):
            if isinstance(array, np.ndarray) and array.nbytes >= SMALLEST_POOLED:
                handles[number] = self._share(lease, array)
        self._bundle_the_rest(lease, handles)
        return handles

    def _share(self, lease: SharedLease, array: np.ndarray) -> Handle:
        handle = self.buffers.handle(array)
        if isinstance(handle, Shared):
            self._sent.setdefault(lease.call, []).append(array)
        return handle

    def _bundle_the_rest(self, lease: SharedLease, handles: list[Handle]) -> None:
        """Copies the numeric arrays that are still among the handles into one shared buffer."""
        arrays = {
            number: array
            for number, array in enumerate(handles)
            if isinstance(array, np.ndarray) and array.dtype.kind in "biufc"
        }
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values())
        *offsets, total = itertools.accumulate(sizes, initial=0)
        if total < SMALLEST_POOLED:
            return
        # Rounded up, so that the buffer fits later calls. Pages that stay untouched are free.
        power_of_two = 1 << (total - 1).bit_length()
        memory = self.buffers.empty((power_of_two,), np.uint8)
        bundle = self._share(lease, memory)
        if not isinstance(bundle, Shared):
            return
        for (number, array), offset in zip(arrays.items(), offsets, strict=True):
            np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
            handles[number] = Bundled(bundle, offset, array.shape, array.dtype)


class SharedBuffers(BufferPool):
    """A pool whose buffers are files in memory, which the consumer opens through /proc."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._files: dict[int, _File] = {}  # By the address at which each is mapped.
        self._given_up: set[int] = set()  # Addresses that are never written again.

    def give_up(self, arrays: Iterable[np.ndarray]) -> None:
        self._given_up.update(array.ctypes.data for array in arrays)

    def handle(self, array: np.ndarray) -> Handle:
        """Returns what travels in an array's place, which is itself if it lies in no file."""
        file = self._files.get(array.ctypes.data) if array.flags.c_contiguous else None
        if file is None:
            return Overflow(array) if len(self._files) >= _MOST_SHARED else array
        files = self._files.copy()  # A finalizer may take one out at any time.
        existing = frozenset(each.name for each in files.values())
        path = f"/proc/{os.getpid()}/fd/{file.descriptor}"
        return Shared(file.name, path, array.shape, array.dtype, existing)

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
        self._files[memory.ctypes.data] = _File(name, descriptor)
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
        arrays: list[Array] = []
        bundle = None
        for handle in handles:
            if not isinstance(handle, Bundled):
                arrays.append(self._open(lease, handle))
                continue
            if bundle is None:
                bundle = self._open(lease, handle.bundle)
                # Batches then get copies, and so do not keep all of it in use.
                bundle.flags.writeable = False
            arrays.append(np.ndarray(handle.shape, handle.dtype, bundle, handle.offset))
        return arrays

    def note_fork(self) -> None:
        self._forked |= frozenset(self._leases)

    def _open(self, lease: SharedLease, handle: Shared | Overflow | np.ndarray) -> np.ndarray:
        if isinstance(handle, Overflow):
            self.fallback = (
                f"Some batches are copied in place of being shared: more than {_MOST_SHARED} "
                "arrays of one reader were held at once."
            )
            return handle.array
        if not isinstance(handle, Shared):
            return handle
        if handle.name not in self._mapped:
            for freed in self._mapped.keys() - handle.existing:
                del self._mapped[freed]
            self._mapped[handle.name] = _map(handle)
        # Every later view keeps `flat` alive, and the finalizer keeps the lease until then.
        flat = np.frombuffer(self._mapped[handle.name], handle.dtype, math.prod(handle.shape))
        weakref.finalize(flat, id, lease).atexit = False
        return flat.reshape(handle.shape)


_CHANNELS: weakref.WeakSet[SharedMemoryChannel] = weakref.WeakSet()


def _before_a_fork() -> None:
    for channel in list(_CHANNELS):
        channel.note_fork()


os.register_at_fork(before=_before_a_fork)


def _forget(files: dict[int, _File], address: int) -> None:
    os.close(files.pop(address).descriptor)


def _map(array: Shared) -> mmap.mmap:
    descriptor = os.open(array.path, os.O_RDWR)
    try:
        if array.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(f"{array.path} belongs to another process by now")
        return mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
