"""The deterministic operations that transforms record, with every random choice already made.

A geometric one is a matrix and an output size. Matrices act on (x, y, 1), where (0, 0) is the
outer corner of the first pixel.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from nvidia.dali.data_node import DataNode

DaliFunction = Callable[["DataNode"], "DataNode"]
Size = tuple[int, int]  # Height, width.
FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}


class Op:
    __slots__ = ()


class Geometric(Op):
    __slots__ = ()

    def output_size(self, size: Size) -> Size:
        return size

    def matrix(self, size: Size) -> np.ndarray:
        """Returns the matrix from points of an input of this size to points of the output."""
        raise NotImplementedError

    def for_masks(self, fill: float) -> "Geometric":
        """Returns the same move for labels, which must never be blended."""
        return self


@dataclass(slots=True)
class Crop(Geometric):
    """Keeps a window that lies inside the image."""

    top: int
    left: int
    height: int
    width: int

    def output_size(self, size: Size) -> Size:
        return self.height, self.width

    def matrix(self, size: Size) -> np.ndarray:
        return _scale_and_shift(1, 1, -self.left, -self.top)

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]


@dataclass(slots=True)
class Resize(Geometric):
    height: int
    width: int
    filter: str
    antialias: bool

    def output_size(self, size: Size) -> Size:
        return self.height, self.width

    def matrix(self, size: Size) -> np.ndarray:
        return _scale_and_shift(self.width / size[1], self.height / size[0], 0, 0)

    def for_masks(self, fill: float) -> Geometric:
        return self if self.filter == "nearest-exact" else replace(self, filter="nearest")


@dataclass(slots=True)
class Shrink(Geometric):
    """Shrinks an image of `size` while it is decoded. A last, partial pixel is kept."""

    size: Size
    factor: int

    def output_size(self, size: Size) -> Size:
        return -(-size[0] // self.factor), -(-size[1] // self.factor)

    def matrix(self, size: Size) -> np.ndarray:
        return _scale_and_shift(1 / self.factor, 1 / self.factor, 0, 0)

    def for_masks(self, fill: float) -> Geometric:
        return Resize(*self.output_size(self.size), "nearest-exact", False)


@dataclass(slots=True)
class Flip(Geometric):
    horizontal: bool
    vertical: bool

    def matrix(self, size: Size) -> np.ndarray:
        x = int(self.horizontal)
        y = int(self.vertical)
        return _scale_and_shift(1 - 2 * x, 1 - 2 * y, x * size[1], y * size[0])


@dataclass(slots=True)
class Transpose(Geometric):
    def output_size(self, size: Size) -> Size:
        return size[1], size[0]

    def matrix(self, size: Size) -> np.ndarray:
        return np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]])


@dataclass(slots=True)
class TransposeInStep(Transpose):
    """One that a step asks for. A plain one is a decoder's, and turns an image upright."""


@dataclass(slots=True)
class Pad(Geometric):
    left: int
    top: int
    right: int
    bottom: int
    mode: str
    fill: tuple[float, ...]

    def output_size(self, size: Size) -> Size:
        return self.top + size[0] + self.bottom, self.left + size[1] + self.right

    def matrix(self, size: Size) -> np.ndarray:
        return _scale_and_shift(1, 1, self.left, self.top)

    def for_masks(self, fill: float) -> Geometric:
        return replace(self, fill=(fill,))


@dataclass(slots=True)
class Affine(Geometric):
    forward: np.ndarray
    filter: str
    fill: tuple[float, ...]
    size: Size | None = None  # Of the output, unless that is the input's.

    def output_size(self, size: Size) -> Size:
        return self.size or size

    def matrix(self, size: Size) -> np.ndarray:
        return self.forward

    def for_masks(self, fill: float) -> Geometric:
        return Affine(self.forward, "nearest", (fill,), self.size)


@dataclass(slots=True)
class Levels(Op):
    """Converts to float32, and computes `value * gain + bias` for each channel."""

    gain: tuple[float, ...]
    bias: tuple[float, ...]

    @property
    def addends(self) -> tuple[float, ...]:
        """The bias. Where there is none, it is the zero that leaves even a zero's sign alone."""
        return self.bias if any(self.bias) else (-0.0,) * len(self.bias)

    def then(self, second: "Levels") -> "Levels":
        """Returns the one change of levels that does this one and then the second."""
        gain = tuple(a * b for a, b in zip(self.gain, second.gain, strict=True))
        bias = tuple(a * b + c for a, b, c in zip(self.bias, second.gain, second.bias, strict=True))
        return Levels(gain, bias)


@dataclass(slots=True)
class Blend(Op):
    """Keeps `factor` of the image. The rest is "black", its "mean" or each pixel's own "grey"."""

    towards: str
    factor: float
    luma: tuple[float, ...]
    is_uint8: bool


@dataclass(slots=True)
class Hue(Op):
    shift: float
    is_uint8: bool


@dataclass(slots=True)
class Grey(Op):
    luma: tuple[float, ...]
    channels: int
    is_uint8: bool


@dataclass(slots=True)
class Curve(Op):
    """Maps levels: "solarize" inverts those from `amount` up, "posterize" keeps `amount` bits."""

    name: str
    amount: float


@dataclass(slots=True)
class Equalize(Op):
    pass


@dataclass(slots=True)
class Autocontrast(Op):
    pass


@dataclass(slots=True)
class Sharpen(Op):
    factor: float


@dataclass(slots=True)
class Blur(Op):
    size: Size
    sigma: float


@dataclass(slots=True)
class Cover(Op):
    window: Crop
    patch: np.ndarray


@dataclass(slots=True)
class Mix(Op):
    """Keeps `share` of the image and takes the rest from another, or pastes a `window` of that."""

    share: float
    other: np.ndarray
    levels: Levels | None  # The other image has yet to go through these.
    window: Crop | None = None
    deferred: tuple[Op, ...] = ()  # What the other undergoes after its levels.


@dataclass(slots=True)
class Custom(Op):
    """Runs a user's DALI operators."""

    define: DaliFunction


def white(dtype: np.dtype | str) -> int:
    """Returns the highest level of an image."""
    return int(np.iinfo(dtype).max) if np.dtype(dtype).kind == "u" else 1


def empty_planes(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Returns an HWC view of memory with channels first, which suits batches and NumPy best."""
    height, width, channels = shape
    return np.empty((channels, height, width), dtype).transpose(1, 2, 0)


def _scale_and_shift(x_scale: float, y_scale: float, x: float, y: float) -> np.ndarray:
    return np.array([[x_scale, 0, x], [0, y_scale, y], [0, 0, 1]], np.float64)
