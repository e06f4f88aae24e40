"""Lets a back end render an image straight into its row of the batch."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.buffers import BufferPool
from raydl.core.tree import Path


class Stack:
    """One uint8 field of one batch. The first image to be rendered decides its size."""

    def __init__(self, length: int, layout: str, pool: BufferPool) -> None:
        self.array: np.ndarray | None = None
        self._length, self.layout, self._pool = length, layout, pool
        self._images: np.ndarray | None = None
        self._allocating = threading.Lock()

    def __len__(self) -> int:
        return self._length

    def row(self, number: int, shape: tuple[int, int, int]) -> np.ndarray | None:
        """An HWC view, or `None` if the others have another shape."""
        with self._allocating:
            if self._images is None:
                is_planar = self.layout == "NCHW"
                own = (shape[2], *shape[:2]) if is_planar else shape
                self.array = self._pool.empty((self._length, *own), np.uint8)
                self._images = self.array.transpose(0, 2, 3, 1) if is_planar else self.array
        return self._images[number] if self._images.shape[1:] == shape else None


class Slot(NamedTuple):
    stack: Stack
    row: int


class Stacks:
    """Those of several batches, whose rows lie between `bounds`.

    `layout_of` gives `None` for a field that is collated in some other way than by stacking.
    """

    def __init__(
        self, bounds: Sequence[int], layout_of: Callable[[Path], str | None], pool: BufferPool
    ) -> None:
        self._bounds, self._layout_of, self._pool = bounds, layout_of, pool
        self._slots: dict[Path, Sequence[Slot | None]] = {}

    def slots(self, path: Path) -> Sequence[Slot | None]:
        """One for each row."""
        if path not in self._slots:
            layout = self._layout_of(path)
            slots: list[Slot | None] = []
            for start, stop in itertools.pairwise(self._bounds):
                stack = Stack(stop - start, layout, self._pool) if layout else None
                slots += [
                    Slot(stack, row) if stack is not None else None for row in range(stop - start)
                ]
            self._slots[path] = slots
        return self._slots[path]
