"""Each operation on the CPU. Pixels are HWC arrays, and no kernel changes its input.

torch takes seconds to import, so only the kernels that need it do so.
"""

from collections.abc import Iterable
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from raydl.errors import MissingExtraError
from raydl.imaging import ops
from raydl.imaging.backends import colour_math
from raydl.imaging.fusion import Frame
from raydl.imaging.levels import with_levels

_NUMPY = colour_math.Arithmetic(np.minimum, np.maximum, np.floor)


@singledispatch
def run(op: ops.Op, pixels: np.ndarray) -> np.ndarray:
    raise NotImplementedError(type(op).__name__)


def run_all(pixels: np.ndarray, operations: Iterable[ops.Op]) -> np.ndarray:
    for op in operations:
        pixels = run(op, pixels)
    return pixels


def finish_frame(frame: Frame, window: np.ndarray) -> np.ndarray:
    """Resizes, trims, flips and transposes the pixels of a frame's window."""
    down = slice(None, None, -1 if frame.vertical else 1)
    across = slice(None, None, -1 if frame.horizontal else 1)
    resize = frame.resize
    trim = frame.trim
    if not (resize and trim):
        pixels = window[down, across]
    elif resize.filter.startswith("nearest"):  # By index, since masks come in every dtype.
        rows = nearest_sources(window.shape[0], resize.height, resize.filter)[trim.top :]
        columns = nearest_sources(window.shape[1], resize.width, resize.filter)[trim.left :]
        pixels = _pick(window, rows[: trim.height][down], columns[: trim.width][across])
    else:
        pixels = _resize(resize, window, trim)[down, across]
    return pixels.transpose(1, 0, 2) if frame.transposed else pixels


def _pick(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Picking columns is slow, so it is done just once for a row that repeats."""
    needed, repeats = np.unique(rows, return_inverse=True)
    planes = pixels.transpose(2, 0, 1).take(needed, axis=1).take(columns, axis=2)
    return planes.take(repeats, axis=1).transpose(1, 2, 0)


def _resize(op: ops.Resize, pixels: np.ndarray, trim: ops.Crop) -> np.ndarray:
    if pixels.shape[:2] == (op.height, op.width):
        return trim.cut(pixels)
    if pixels.dtype == np.uint16:
        resized = _resize(op, pixels.astype(np.float32), trim).transpose(2, 0, 1)
        return _like(pixels, resized.clip(0, ops.white(pixels.dtype)), rounded=True)
    import torch

    # Dense and channels last is what torch's vectorized uint8 kernel wants.
    if not (pixels.flags.c_contiguous and pixels.flags.writeable):
        pixels = pixels.copy()
    image = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    size = (op.height, op.width)
    try:
        image = torch.nn.functional.interpolate(image, size, mode=op.filter, antialias=op.antialias)
    except ValueError:
        if op.filter != "lanczos" or torch_has_lanczos():
            raise
        raise MissingExtraError(
            f"This resize needs torch's Lanczos filter, which torch {torch.__version__} lacks. "
            'Upgrade torch, or pass interpolation="bicubic".'
        ) from None
    return trim.cut(image.numpy()[0].transpose(1, 2, 0))


def torch_has_lanczos() -> bool:
    import torch

    try:
        torch.nn.functional.interpolate(torch.zeros(1, 1, 2, 2), 1, mode="lanczos", antialias=True)
    except ValueError:
        return False
    return True


def nearest_sources(before: int, after: int, filter: str) -> np.ndarray:
    """Returns the source of each output row or column, with torch's float32 rounding."""
    places = np.arange(after, dtype=np.float32) + (0.5 if filter == "nearest-exact" else 0)
    return np.minimum((places * np.float32(before / after)).astype(np.intp), before - 1)


@run.register
def _pad(op: ops.Pad, pixels: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    if op.mode != "constant":
        mode: Any = op.mode
        return np.pad(pixels, ((op.top, op.bottom), (op.left, op.right), (0, 0)), mode)
    padded = ops.empty_planes((*op.output_size((height, width)), channels), pixels.dtype.type)
    fill = np.broadcast_to(np.array(op.fill).astype(pixels.dtype), channels)
    for plane, value in zip(padded.transpose(2, 0, 1), fill, strict=True):
        plane.fill(value)
    ops.Crop(op.top, op.left, height, width).cut(padded)[:] = pixels
    return padded


@run.register
def _levels(op: ops.Levels, pixels: np.ndarray) -> np.ndarray:
    return with_levels(pixels, op)


@run.register
def _affine(op: ops.Affine, pixels: np.ndarray) -> np.ndarray:
    height, width, channels = pixels.shape
    rows, columns = (np.arange(n, dtype=np.float32) + 0.5 for n in op.output_size((height, width)))
    inverse = np.linalg.inv(op.forward).astype(np.float32)
    x, y = (a * columns + (b * rows + c)[:, None] for a, b, c in inverse[:2])
    if op.filter == "nearest":  # Whatever falls outside finds a border of the fill.
        bordered = _pad(ops.Pad(1, 1, 1, 1, "constant", op.fill), pixels)
        column = (x + 1).clip(0, width + 1).astype(np.intp)
        row = (y + 1).clip(0, height + 1).astype(np.intp)
        flat = bordered.reshape((height + 2) * (width + 2), channels)
        return flat.take(row * (width + 2) + column, axis=0)
    grid = np.stack([x * (2 / width) - 1, y * (2 / height) - 1], axis=-1)
    fill = np.array(op.fill, np.float32).reshape(-1, 1, 1)
    import torch

    image = torch.from_numpy(_planes(pixels) - fill)[None]
    points = torch.from_numpy(grid)[None]
    warped = torch.nn.functional.grid_sample(image, points, align_corners=False)
    return _like(pixels, warped[0].numpy() + fill, rounded=True)


@run.register
def _blend(op: ops.Blend, pixels: np.ndarray) -> np.ndarray:
    if op.towards == "black":
        return blend(op, pixels, 0)
    grey = _grey_plane(_planes(pixels), op.luma, pixels.dtype)
    if op.towards == "grey":
        return blend(op, pixels, grey)
    return blend(op, pixels, np.float32(grey.mean(dtype=float)))


def blend(op: ops.Blend, pixels: np.ndarray, target: np.ndarray | np.float32 | int) -> np.ndarray:
    planes = _planes(pixels)
    planes *= op.factor
    if op.towards != "black":
        planes += target * (1 - op.factor)
    return _like(pixels, planes.clip(0, ops.white(pixels.dtype), out=planes))


@run.register
def _hue(op: ops.Hue, pixels: np.ndarray) -> np.ndarray:
    turned = colour_math.shift_hue(list(_planes(pixels)), op.shift, op.is_uint8, _NUMPY)
    return _like(pixels, np.stack(turned))


@run.register
def _curve(op: ops.Curve, pixels: np.ndarray) -> np.ndarray:
    if op.name == "solarize":
        return np.where(pixels >= op.amount, ops.white(pixels.dtype) - pixels, pixels)
    if pixels.dtype.kind == "f":
        levels = 2**op.amount
        return np.floor(pixels * levels).clip(0, levels - 1) / levels
    dropped = 8 * pixels.itemsize - int(op.amount)
    return pixels & (ops.white(pixels.dtype) >> dropped << dropped)


@run.register
def _autocontrast(op: ops.Autocontrast, pixels: np.ndarray) -> np.ndarray:
    return stretch(pixels, pixels.min(axis=(0, 1)), pixels.max(axis=(0, 1)))


def stretch(pixels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Stretches each channel from black to white, unless it has only one level."""
    white = ops.white(pixels.dtype)
    low = low.astype(np.float32).reshape(-1, 1, 1)
    high = high.astype(np.float32).reshape(-1, 1, 1)
    is_flat = high == low
    step = np.where(is_flat, 1, (high - low) * np.float32(1 / white))
    return _like(pixels, ((_planes(pixels) - np.where(is_flat, 0, low)) / step).clip(0, white))


@run.register
def _equalize(op: ops.Equalize, pixels: np.ndarray) -> np.ndarray:
    """Equalizes in 256 levels, whatever the dtype."""
    white = ops.white(pixels.dtype)
    planes = pixels.transpose(2, 0, 1)
    if pixels.dtype != np.uint8:
        planes = (planes * np.float32(255.999 / white)).clip(0, 255).astype(np.uint8)
    counts = np.stack([np.bincount(plane.ravel(), minlength=256) for plane in planes], axis=-1)
    tables = equalizing(counts[:, None])[:, 0].T
    planes = np.stack([table[plane] for table, plane in zip(tables, planes, strict=True)])
    return _like(pixels, planes * np.float32(white / 255), rounded=True)


def equalizing(counts: np.ndarray) -> np.ndarray:
    """Returns the new value of each level, given its count. Both are (256, 1, channels)."""
    below = counts.cumsum(axis=0) - counts
    step = below.max(axis=0, where=counts > 0, initial=0) // 255
    spread = ((below + step // 2) // np.maximum(step, 1)).clip(0, 255)
    return np.where(step > 0, spread, np.arange(256).reshape(-1, 1, 1)).astype(np.uint8)


@run.register
def _sharpen(op: ops.Sharpen, pixels: np.ndarray) -> np.ndarray:
    if min(pixels.shape[:2]) < 3:
        return pixels
    planes = _planes(pixels)
    inner = planes[:, 1:-1, 1:-1]
    rows = planes[:, :-2] + planes[:, 1:-1] + planes[:, 2:]
    blurred = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * inner) / 13
    if pixels.dtype.kind != "f":
        blurred = np.rint(blurred)
    inner += (blurred - inner) * (1 - op.factor)
    return _like(pixels, planes.clip(0, ops.white(pixels.dtype)))


@run.register
def _grey(op: ops.Grey, pixels: np.ndarray) -> np.ndarray:
    grey = _like(pixels, _grey_plane(_planes(pixels), op.luma, pixels.dtype)[None])
    return np.broadcast_to(grey, (*grey.shape[:2], op.channels))


@run.register
def _blur(op: ops.Blur, pixels: np.ndarray) -> np.ndarray:
    planes = _planes(pixels)
    for axis, size in ((1, op.size[0]), (2, op.size[1])):
        weights = gaussian(size, op.sigma)
        margins = [(len(weights) // 2,) * 2 if each == axis else (0, 0) for each in range(3)]
        shifted = sliding_window_view(np.pad(planes, margins, "reflect"), len(weights), axis)
        planes = shifted[..., 0] * weights[0]
        for tap in range(1, len(weights)):
            planes += shifted[..., tap] * weights[tap]
    return _like(pixels, planes, rounded=True)


def gaussian(size: int, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    weights = (weights / weights.sum()).astype(np.float32)
    return weights[weights > 1e-6]  # The rest of a wide kernel would change nothing.


@run.register
def _cover(op: ops.Cover, pixels: np.ndarray) -> np.ndarray:
    covered = pixels.copy(order="K")
    op.window.cut(covered)[:] = op.patch
    return covered


@run.register
def _mix(op: ops.Mix, pixels: np.ndarray) -> np.ndarray:
    if op.deferred and op.levels:
        op = ops.Mix(op.share, run_all(op.other, [op.levels, *op.deferred]), None, op.window)
    if op.window:
        patch = op.window.cut(op.other)
        if op.levels:
            patch = with_levels(patch, op.levels)
        return _cover(ops.Cover(op.window, patch), pixels)
    mixed = with_levels(op.other, op.levels).transpose(2, 0, 1) if op.levels else _planes(op.other)
    mixed -= pixels.transpose(2, 0, 1)
    mixed *= 1 - op.share
    mixed += pixels.transpose(2, 0, 1)
    return _like(pixels, mixed, rounded=True)


def _planes(pixels: np.ndarray) -> np.ndarray:
    """Returns a new float32 array, channels first, on which NumPy's arithmetic is fastest."""
    return pixels.transpose(2, 0, 1).astype(np.float32, order="C")


def _like(pixels: np.ndarray, planes: np.ndarray, rounded: bool = False) -> np.ndarray:
    """Returns float planes as an HWC array with the dtype of `pixels`."""
    if pixels.dtype.kind == "u":
        planes = (np.rint(planes) if rounded else planes).astype(pixels.dtype)
    return planes.transpose(1, 2, 0)


def _grey_plane(planes: np.ndarray, luma: tuple[float, ...], dtype: np.dtype) -> np.ndarray:
    grey = colour_math.grey(list(planes), luma)
    return np.floor(grey) if dtype.kind == "u" else grey
