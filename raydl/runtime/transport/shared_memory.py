"""A reader on its consumer's node collates large arrays into memory that both have mapped.

That saves the copy into the object store and the copy out of it. Each call tells the reader which
earlier calls the consumer still awaits or holds arrays of, and all other memory is used again.
The memory has no name, so it ends with the last of the two.
"""

import itertools
import mmap
import os
import uuid
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.core.buffers import BufferPool

_MOST_SHARED = 32  # Each takes file descriptors. Further batches use the object store.


@dataclass(frozen=True)
class Claim:
    """While it exists in the consumer, the arrays of its call stay as they are."""

    call: int
    others: frozenset[int]  # The earlier claims that still exist.
    forked: frozenset[int]  # Those that a child process has inherited, and may keep for good.


@dataclass(frozen=True)
class Shared:
    """Travels in an array's place."""

    name: str
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    existing: frozenset[str]  # The names of all the reader's buffers.


class Lender(BufferPool):
    """The reader's end."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._files: dict[int, tuple[str, int]] = {}  # Name and descriptor, by address.
        self._lent: dict[int, list[np.ndarray]] = {}
        self._given_up: set[int] = set()  # Addresses that are never written again.

    def settle(self, claim: Claim) -> None:
        for call in claim.forked:
            self._given_up.update(array.ctypes.data for array in self._lent.get(call, ()))
        self._lent = {call: self._lent[call] for call in claim.others & self._lent.keys()}

    def lend(self, claim: Claim, array: Any) -> Any:
        if type(array) is not np.ndarray or not array.flags.c_contiguous:
            return array
        if (file := self._files.get(array.ctypes.data)) is None:
            return array
        name, descriptor = file
        self._lent.setdefault(claim.call, []).append(array)
        existing = frozenset(each for each, _ in self._files.copy().values())
        return Shared(
            name, f"/proc/{os.getpid()}/fd/{descriptor}", array.shape, array.dtype, existing
        )

    def _take(self, size: int) -> np.ndarray:
        while (memory := super()._take(size)).ctypes.data in self._given_up:
            self._given_up.remove(memory.ctypes.data)
        return memory

    def _allocate(self, size: int) -> np.ndarray:
        if len(self._files) >= _MOST_SHARED:
            return super()._allocate(size)
        name = f"raydl-batch-{uuid.uuid4().hex}"
        descriptor = os.memfd_create(name)
        os.ftruncate(descriptor, size)
        memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self._files[memory.ctypes.data] = name, descriptor
        weakref.finalize(memory, _forget, self._files, memory.ctypes.data).atexit = False
        return memory


class Borrower:
    """The consumer's end."""

    def __init__(self) -> None:
        self.has_worked = False
        self._calls = itertools.count()
        self._claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._mapped: dict[str, mmap.mmap] = {}
        self._forked: frozenset[int] = frozenset()
        _BORROWERS.add(self)

    def claim(self) -> Claim:
        claim = Claim(next(self._calls), frozenset(self._claims), self._forked)
        self._forked = frozenset()
        self._claims[claim.call] = claim
        return claim

    def borrow(self, claim: Claim, array: Any) -> Any:
        """Raises `OSError` if the reader has died, or if its memory is out of reach."""
        if not isinstance(array, Shared):
            return array
        if array.name not in self._mapped:
            self._mapped = {name: m for name, m in self._mapped.items() if name in array.existing}
            self._mapped[array.name] = _map(array)
            self.has_worked = True
        # Every later view keeps `lease` alive, and the finalizer keeps the claim until then.
        lease = np.frombuffer(self._mapped[array.name], array.dtype, int(np.prod(array.shape)))
        weakref.finalize(lease, id, claim).atexit = False
        return lease.reshape(array.shape)


_BORROWERS: weakref.WeakSet[Borrower] = weakref.WeakSet()


def _before_a_fork() -> None:
    for borrower in list(_BORROWERS):
        borrower._forked |= frozenset(borrower._claims)


os.register_at_fork(before=_before_a_fork)


def _forget(files: dict[int, tuple[str, int]], address: int) -> None:
    os.close(files.pop(address)[1])


def _map(array: Shared) -> mmap.mmap:
    descriptor = os.open(array.path, os.O_RDWR)
    try:
        if array.name not in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(f"{array.path} belongs to another process by now")
        return mmap.mmap(descriptor, 0)
    finally:
        os.close(descriptor)
