"""Colour steps, blur and warps by the compiled kernels, with the same bytes as `kernels` gives.

Most colour steps take each level of a channel to another. Such a step runs, by its usual formula,
on a table of the 256 levels. So a run of them costs one pass over the pixels.
"""

from collections.abc import Callable

import numpy as np

from raydl.imaging import native, ops
from raydl.imaging.backends import kernels


class Canvas:
    """Holds uint8 pixels, and the lookup table that they have yet to go through."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels = _planar(pixels)
        self._table: np.ndarray | None = None

    @staticmethod
    def takes(op: ops.Op, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        is_colour = isinstance(op, ops.Blend | ops.Hue | ops.Grey) and shape[2] == 3
        is_any = isinstance(
            op, ops.Curve | ops.Equalize | ops.Autocontrast | ops.Blur | ops.Sharpen
        )
        return (is_colour or is_any) and dtype == np.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return self._pixels.shape

    @property
    def pixels(self) -> np.ndarray:
        if self._table is not None:
            out = self._empty()
            native.kernels().look_up(self._pixels, self._table, out)
            self._pixels = out
            self._table = None
        return self._pixels

    def run(self, op: ops.Op) -> None:
        compiled = native.kernels()
        match op:
            case ops.Curve() | ops.Blend(towards="black"):
                self._table = kernels.run(op, self._levels())
            case ops.Blend(towards="mean"):
                counts = _counts(self._grey(op.luma)).ravel()
                mean = np.float32(counts @ np.arange(256) / counts.sum())
                self._table = kernels.blend(op, self._levels(), mean)
            case ops.Autocontrast():
                levels = self._levels()
                occurs = _counts(self._pixels) > 0
                low = levels.min(axis=0, where=occurs, initial=255)
                high = levels.max(axis=0, where=occurs, initial=0)
                self._table = kernels.stretch(levels, low, high)
            case ops.Equalize():
                self._table = kernels.equalizing(_counts(self.pixels))
            case ops.Grey():
                grey = self._grey(op.luma)
                self._pixels = np.broadcast_to(grey, (*grey.shape[:2], op.channels))
            case ops.Blend():
                self._filter(compiled.saturate, op.luma, op.factor, 1 - op.factor)
            case ops.Hue():
                self._filter(compiled.shift_hue, 6 * op.shift)
            case ops.Blur():
                down, across = (kernels.gaussian(side, op.sigma).tolist() for side in op.size)
                self._filter(compiled.blur, down, across)
            case ops.Sharpen():
                self._filter(compiled.sharpen, 1 - op.factor)

    def _filter(self, kernel: Callable[..., None], *parameters: object) -> None:
        """Replaces the pixels by what a compiled kernel makes of them."""
        pixels = self.pixels
        out = self._empty()
        kernel(pixels, *parameters, out)
        self._pixels = out

    def _levels(self) -> np.ndarray:
        """Returns what each level has become, as an image of one column."""
        if self._table is not None:
            return self._table
        return np.arange(256, dtype=np.uint8).repeat(self._pixels.shape[2]).reshape(256, 1, -1)

    def _grey(self, luma: tuple[float, ...]) -> np.ndarray:
        out = np.empty((*self._pixels.shape[:2], 1), np.uint8)
        native.kernels().grey(self.pixels, luma, out)
        return out

    def _empty(self) -> np.ndarray:
        return ops.empty_planes(self._pixels.shape, np.uint8)


def warp(op: ops.Affine, pixels: np.ndarray) -> np.ndarray:
    """Warps uint8 or float32 pixels."""
    channels = pixels.shape[2]
    out = ops.empty_planes((*op.output_size(pixels.shape[:2]), channels), pixels.dtype.type)
    inverse = np.linalg.inv(op.forward)[:2].ravel().tolist()
    fill = op.fill * (channels // len(op.fill))
    native.kernels().warp(_planar(pixels), inverse, op.filter == "bilinear", fill, out)
    return out


def _counts(pixels: np.ndarray) -> np.ndarray:
    counts = np.empty((256, 1, pixels.shape[2]), np.int64)
    native.kernels().count(pixels, counts)
    return counts


def _planar(pixels: np.ndarray) -> np.ndarray:
    if pixels.strides[1] == pixels.itemsize:
        return pixels
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)).transpose(1, 2, 0)
