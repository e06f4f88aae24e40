"""Colour steps, blur and warps by the compiled kernels, with the same bytes as `kernels` gives.

Most colour steps take each level of a channel to another. Such a step runs, by its usual formula,
on a table of the 256 levels. So a run of them costs one pass over the pixels.
"""

import numpy as np

from raydl.imaging import native, ops
from raydl.imaging.backends import kernels


class Canvas:
    """uint8 pixels, and the table that they have yet to go through."""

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
            self._pixels, self._table = out, None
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
                levels, occur = self._levels(), _counts(self._pixels) > 0
                low = levels.min(axis=0, where=occur, initial=255)
                self._table = kernels.stretch(
                    levels, low, levels.max(axis=0, where=occur, initial=0)
                )
            case ops.Equalize():
                self._table = kernels.equalizing(_counts(self.pixels))
            case ops.Grey():
                grey = self._grey(op.luma)
                self._pixels = np.broadcast_to(grey, (*grey.shape[:2], op.channels))
            case ops.Blend():
                compiled.saturate(
                    self.pixels, op.luma, op.factor, 1 - op.factor, out := self._empty()
                )
                self._pixels = out
            case ops.Hue():
                compiled.shift_hue(self.pixels, 6 * op.shift, out := self._empty())
                self._pixels = out
            case ops.Blur():
                down, across = (kernels.gaussian(side, op.sigma).tolist() for side in op.size)
                compiled.blur(self.pixels, down, across, out := self._empty())
                self._pixels = out
            case ops.Sharpen():
                compiled.sharpen(self.pixels, 1 - op.factor, out := self._empty())
                self._pixels = out

    def _levels(self) -> np.ndarray:
        """What each level has become, as an image of one column."""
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
    """Of uint8 or float32 pixels."""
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
