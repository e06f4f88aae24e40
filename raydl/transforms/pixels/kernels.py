"""Each operation on the CPU. Pixels are HWC arrays, and no kernel changes its input."""

from functools import singledispatch
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from raydl.transforms.pixels import ops
from raydl.transforms.pixels.fusion import Frame
from raydl.transforms.pixels.picture import apply_levels


@singledispatch
def run(op: ops.Op, pixels: np.ndarray) -> np.ndarray:
    raise NotImplementedError(type(op).__name__)


@run.register
def _frame(op: Frame, pixels: np.ndarray) -> np.ndarray:
    return finish_frame(op, op.window.cut(pixels))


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
    # Dense and channels last is what torch's vectorized uint8 kernel wants.
    image = as_tensor(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    resized = interpolate(image, (op.height, op.width), mode=op.filter, antialias=op.antialias)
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
    planes = pixels.transpose(2, 0, 1)
    return apply_levels(planes, op, np.empty(planes.shape, np.float32), axis=0).transpose(1, 2, 0)


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
