"""Batch memory that is used again, since page faults cost more than filling it does."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

IDLE_BUFFERS = 16
SMALLEST_POOLED = 1 << 18
_ALIGNMENT = 64

Layout = tuple[tuple[int, ...], np.dtype]  # An array's shape and dtype.


class BufferPool:
    """Lends out arrays. One comes back when the last view or tensor over it is gone.

    At most `capacity` idle buffers are kept, and an empty pool allocates, so nobody ever waits.
    """

    def __init__(self, capacity: int) -> None:
        # A deque's operations are atomic; a lock could deadlock inside the garbage collector.
        self._idle: deque[np.ndarray] = deque(maxlen=capacity)

    def __reduce__(self) -> tuple[object, ...]:
        return BufferPool, (self._idle.maxlen,)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < SMALLEST_POOLED:
            return np.empty(shape, dtype)
        memory = self._take(size)
        # Through a memoryview, every later view keeps `lease` alive, and not just `memory`.
        lease = np.frombuffer(memory[:size].data, dtype)
        weakref.finalize(lease, self._idle.append, memory).atexit = False
        return lease.reshape(shape)

    def copy(self, array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        copy = self.empty(array.shape, dtype)
        copy[...] = array
        return copy

    def empty_together(self, layouts: Sequence[Layout]) -> list[np.ndarray]:
        """Returns arrays that lie in one buffer, which comes back when all of them are gone."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        aligned = (size + -size % _ALIGNMENT for size in sizes)
        *offsets, total = itertools.accumulate(aligned, initial=0)
        if total < SMALLEST_POOLED:
            return [np.empty(shape, dtype) for shape, dtype in layouts]
        # Rounded up, so that the buffer fits later calls. Pages that stay untouched are free.
        power_of_two = 1 << (total - 1).bit_length()
        memory = self.empty((power_of_two,), np.uint8)
        return [
            np.ndarray(shape, dtype, memory, offset)
            for (shape, dtype), offset in zip(layouts, offsets, strict=True)
        ]

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                memory = self._idle.popleft()
            except IndexError:
                break
            if size <= memory.size <= 2 * size:
                return memory
            self._idle.append(memory)
        return self._allocate(size)

    def _allocate(self, size: int) -> np.ndarray:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size]
