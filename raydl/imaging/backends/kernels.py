"""Each operation on the CPU. Pixels are HWC arrays, and no kernel changes its input.

torch takes seconds to import, so only the kernels that need it do so.
"""

from functools import singledispatch
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raydl.imaging import native, ops
from raydl.imaging.backends import colour_math
from raydl.imaging.fusion import Frame
from raydl.imaging.levels import with_levels

_NUMPY = colour_math.Arithmetic(np.minimum, np.maximum, np.floor)


@singledispatch
def run(op: ops.Op, pixels: np.ndarray) -> np.ndarray:
    raise NotImplementedError(type(op).__name__)


def finish_frame(frame: Frame, window: np.ndarray) -> np.ndarray:
    pixels = window
    if frame.resize and frame.trim:
        pixels = frame.trim.cut(_resize(frame.resize, pixels))
    pixels = pixels[:: -1 if frame.vertical else 1, :: -1 if frame.horizontal else 1]
    return pixels.transpose(1, 0, 2) if frame.transposed else pixels


def _resize(op: ops.Resize, pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[:2] == (op.height, op.width):
        return pixels
    if op.filter.startswith("nearest"):  # By index, since masks come in every dtype.
        rows = nearest_sources(pixels.shape[0], op.height, op.filter)
        columns = nearest_sources(pixels.shape[1], op.width, op.filter)
        return pixels.take(rows, axis=0).take(columns, axis=1)
    import torch

    # Dense and channels last is what torch's vectorized uint8 kernel wants.
    if not (pixels.flags.c_contiguous and pixels.flags.writeable):
        pixels = pixels.copy()
    image = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    resized = torch.nn.functional.interpolate(
        image, (op.height, op.width), mode=op.filter, antialias=op.antialias
    )
    return resized.numpy()[0].transpose(1, 2, 0)


def nearest_sources(before: int, after: int, filter: str) -> np.ndarray:
    """The source of each output row or column, with torch's float32 rounding."""
    places = np.arange(after, dtype=np.float32) + (0.5 if filter == "nearest-exact" else 0)
    return np.minimum((places * np.float32(before / after)).astype(np.intp), before - 1)


@run.register
def _pad(op: ops.Pad, pixels: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    if op.mode != "constant":
        mode: Any = op.mode
        return np.pad(pixels, ((op.top, op.bottom), (op.left, op.right), (0, 0)), mode)
    padded = np.empty((*op.output_size((height, width)), channels), pixels.dtype)
    padded[:] = np.full(padded.shape[1:], op.fill, pixels.dtype)  # Whole rows copy fast.
    ops.Crop(op.top, op.left, height, width).cut(padded)[:] = pixels
    return padded


@run.register
def _levels(op: ops.Levels, pixels: np.ndarray) -> np.ndarray:
    return with_levels(pixels, op)


@run.register
def _affine(op: ops.Affine, pixels: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    columns, rows = (np.arange(side, dtype=np.float32) + 0.5 for side in (width, height))
    inverse = np.linalg.inv(op.forward).astype(np.float32)
    x, y = (a * columns + (b * rows + c)[:, None] for a, b, c in inverse[:2])
    if op.filter == "nearest":  # Whatever falls outside finds a border of the fill.
        bordered = _pad(ops.Pad(1, 1, 1, 1, "constant", op.fill), pixels)
        column, row = (
            (at + 1).clip(0, n + 1).astype(np.intp) for at, n in ((x, width), (y, height))
        )
        flat = bordered.reshape((height + 2) * (width + 2), channels)
        return flat.take(row * (width + 2) + column, axis=0)
    grid = np.stack([x * (2 / width) - 1, y * (2 / height) - 1], axis=-1)
    fill = np.array(op.fill, np.float32).reshape(-1, 1, 1)
    return _like(pixels, _sample(_planes(pixels) - fill, grid) + fill, rounded=True)


def _sample(planes: np.ndarray, grid: np.ndarray) -> np.ndarray:
    if native.IS_BUILT:
        warped = np.empty_like(planes)
        native.kernels().sample(planes.transpose(1, 2, 0), grid, warped.transpose(1, 2, 0))
        return warped
    import torch

    image, points = torch.from_numpy(planes)[None], torch.from_numpy(grid)[None]
    return torch.nn.functional.grid_sample(image, points, align_corners=False)[0].numpy()


@run.register
def _blend(op: ops.Blend, pixels: np.ndarray) -> np.ndarray:
    planes = _planes(pixels)
    target: Any = 0 if op.towards == "black" else _grey_plane(planes, op.luma, pixels.dtype)
    if op.towards == "mean":
        target = np.float32(np.mean(target, dtype=np.float64))
    planes *= op.factor
    if op.towards != "black":
        planes += target * (1 - op.factor)
    return _like(pixels, planes.clip(0, 255 if pixels.dtype == np.uint8 else 1, out=planes))


@run.register
def _hue(op: ops.Hue, pixels: np.ndarray) -> np.ndarray:
    turned = colour_math.shift_hue(list(_planes(pixels)), op.shift, op.is_uint8, _NUMPY)
    return _like(pixels, np.stack(turned))


@run.register
def _grey(op: ops.Grey, pixels: np.ndarray) -> np.ndarray:
    grey = _like(pixels, _grey_plane(_planes(pixels), op.luma, pixels.dtype)[None])
    return np.broadcast_to(grey, (*grey.shape[:2], op.channels))


@run.register
def _blur(op: ops.Blur, pixels: np.ndarray) -> np.ndarray:
    planes = _planes(pixels)
    for axis, size in ((1, op.size[0]), (2, op.size[1])):
        weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / op.sigma) ** 2)
        weights = (weights / weights.sum()).astype(np.float32)
        weights = weights[weights > 1e-6]  # The rest of a wide kernel would change nothing.
        margins = [(len(weights) // 2,) * 2 if each == axis else (0, 0) for each in range(3)]
        shifted = sliding_window_view(np.pad(planes, margins, "reflect"), len(weights), axis)
        planes = shifted[..., 0] * weights[0]
        for tap in range(1, len(weights)):
            planes += shifted[..., tap] * weights[tap]
    return _like(pixels, planes, rounded=True)


@run.register
def _cover(op: ops.Cover, pixels: np.ndarray) -> np.ndarray:
    covered = pixels.copy(order="K")
    op.window.cut(covered)[:] = op.patch
    return covered


def _planes(pixels: np.ndarray) -> np.ndarray:
    """A new float32 array, channels first, on which NumPy's arithmetic is fastest."""
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C")


def _like(pixels: np.ndarray, planes: np.ndarray, rounded: bool = False) -> np.ndarray:
    if pixels.dtype == np.uint8:
        planes = (np.rint(planes) if rounded else planes).astype(np.uint8)
    return planes.transpose(1, 2, 0)


def _grey_plane(planes: np.ndarray, luma: tuple[float, ...], dtype: np.dtype) -> np.ndarray:
    grey = colour_math.grey(list(planes), luma)
    return np.floor(grey) if dtype == np.uint8 else grey
