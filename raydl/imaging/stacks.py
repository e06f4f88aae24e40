"""Lets a back end render an image straight into its row of the batch."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.buffers import BufferPool
from raydl.core.tree import Path


class Stack:
    """Holds one uint8 field of one batch. The first image to be rendered decides its size."""

    def __init__(self, length: int, layout: str, pool: BufferPool) -> None:
        self.array: np.ndarray | None = None
        self.layout = layout
        self._length = length
        self._pool = pool
        self._images: np.ndarray | None = None
        self._allocating = threading.Lock()

    def __len__(self) -> int:
        return self._length

    def row(self, number: int, shape: tuple[int, int, int]) -> np.ndarray | None:
        """Returns an HWC view of a row, or `None` if the other rows have another shape."""
        with self._allocating:
            if self._images is None:
                self._images = self._allocate(*shape)
        return self._images[number] if self._images.shape[1:] == shape else None

    def _allocate(self, height: int, width: int, channels: int) -> np.ndarray:
        """Makes the array in its layout, and returns an NHWC view of it."""
        if self.layout == "NCHW":
            self.array = self._pool.empty((self._length, channels, height, width), np.uint8)
            return self.array.transpose(0, 2, 3, 1)
        self.array = self._pool.empty((self._length, height, width, channels), np.uint8)
        return self.array


class Slot(NamedTuple):
    stack: Stack
    row: int


class Stacks:
    """Holds the stacks of several batches, whose rows lie between `bounds`.

    `layout_of` gives `None` for a field that is collated in some other way than by stacking.
    """

    def __init__(
        self, bounds: Sequence[int], layout_of: Callable[[Path], str | None], pool: BufferPool
    ) -> None:
        self._bounds = bounds
        self._layout_of = layout_of
        self._pool = pool
        self._slots: dict[Path, Sequence[Slot | None]] = {}

    def slots(self, path: Path) -> Sequence[Slot | None]:
        """Returns a field's slot for each row."""
        if path not in self._slots:
            layout = self._layout_of(path)
            slots: list[Slot | None] = []
            for start, stop in itertools.pairwise(self._bounds):
                length = stop - start
                if layout:
                    stack = Stack(length, layout, self._pool)
                    slots += [Slot(stack, row) for row in range(length)]
                else:
                    slots += [None] * length
            self._slots[path] = slots
        return self._slots[path]
