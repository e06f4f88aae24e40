"""The part of a scene that a model covers."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.imaging import options
from raydl.imaging.ops import Size
from raydl.imaging.scene import clouds


class Extent(NamedTuple):
    """Holds the limits of x, y and perhaps z. The lower ones are inside, the upper ones outside."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    @classmethod
    def parse(cls, name: str, value: object) -> Extent:
        numbers = tuple(arguments.number(name, each) for each in options.several(value))
        axes = len(numbers) // 2
        low = numbers[:axes]
        high = numbers[axes:]
        if len(numbers) not in (4, 6) or any(a >= b for a, b in zip(low, high, strict=True)):
            raise ArgumentError(
                f"{name} must be (x_min, y_min, z_min, x_max, y_max, z_max), with or without z, "
                f"not {value!r}."
            )
        return cls(low, high)

    def __repr__(self) -> str:
        return repr(self.low + self.high)

    @property
    def ground(self) -> Extent:
        """The same without limits for z."""
        return Extent(self.low[:2], self.high[:2])

    def contains(self, rows: np.ndarray) -> np.ndarray:
        """Tells for each row whether its first columns lie inside. NaN does not."""
        return clouds.are_inside(rows, self.low, self.high)

    def grid_size(self, stride: float) -> Size:
        """Returns the rows, along y, and the columns, along x, of square cells that cover it."""
        cells = [(high - low) / stride for low, high in zip(self.low, self.high, strict=True)]
        if not all(map(math.isfinite, cells[:2])):
            raise ArgumentError(f"a grid needs finite limits for x and y, not {self}.")
        # In floats, 102.4 / 0.8 may come out a little above 128.
        columns, rows = (max(math.ceil(count - 1e-3), 1) for count in cells[:2])
        return rows, columns
