"""Lets a back end render an image straight into its row of the batch."""

import bisect
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.buffers import BufferPool
from raydl.core.tree import Path, Tree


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
        rows = self.rows(number, 1, shape)
        return None if rows is None else rows[0]

    def rows(self, start: int, count: int, shape: tuple[int, int, int]) -> np.ndarray | None:
        """Works as `row`, for several."""
        with self._allocating:
            if self._images is None:
                self._images = self._allocate(*shape)
        return self._images[start : start + count] if self._images.shape[1:] == shape else None

    def _allocate(self, height: int, width: int, channels: int) -> np.ndarray:
        """Makes the array in its layout, and returns an NHWC view of it."""
        if self.layout == "NCHW":
            self.array = self._pool.empty((self._length, channels, height, width), np.uint8)
            return self.array.transpose(0, 2, 3, 1)
        self.array = self._pool.empty((self._length, height, width, channels), np.uint8)
        return self.array


class Slot(NamedTuple):
    stack: Stack
    row: int  # For a clip, that of its first frame.

    def of_frame(self, number: int) -> "Slot":
        return Slot(self.stack, self.row + number)


class Place(NamedTuple):
    """Says where one of a sample's images goes in the batch."""

    field: Path
    layout: str
    item: int = 0  # Among the sample's images in that field, along all its axes.
    items: int = 1


class Stacks:
    """Holds the stacks of several batches, whose rows lie between `bounds`.

    `place_of(sample, path)` gives `None` for an image that is collated in some other way.
    """

    def __init__(
        self,
        bounds: Sequence[int],
        place_of: Callable[[Tree, Path], Place | None],
        pool: BufferPool,
    ) -> None:
        self.place_of = place_of
        self._bounds = bounds
        self._pool = pool
        self._stacks: dict[tuple[Path, int, int], Stack] = {}

    def slot(self, place: Place | None, row: int, frames: int) -> Slot | None:
        """Returns the slot of an image, or of a clip of so many frames, in a row's batch."""
        if place is None:
            return None
        batch = bisect.bisect(self._bounds, row) - 1
        start = self._bounds[batch]
        per_row = place.items * frames
        key = (place.field, batch, per_row)
        stack = self._stacks.get(key)
        if stack is None:
            rows = self._bounds[batch + 1] - start
            stack = self._stacks[key] = Stack(rows * per_row, place.layout, self._pool)
        return Slot(stack, (row - start) * per_row + place.item * frames)
