"""Each operation as DALI operators, all of which exist for both the CPU and the GPU."""

from collections.abc import Callable, Hashable, Iterator
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types

from raydl.transforms.pixels import ops
from raydl.transforms.pixels.fusion import Frame

FILTERS = {
    "nearest": types.INTERP_NN,
    "nearest-exact": types.INTERP_NN,
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
}


class Node(NamedTuple):
    """`build(image, *fixed, **fed)` adds the operators. `fed` may differ from sample to sample."""

    build: Callable[..., Any]
    fixed: tuple[Hashable, ...]
    fed: dict[str, np.ndarray]


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int32)


def floats(*values: float) -> np.ndarray:
    return np.array(values, np.float32)


@singledispatch
def describe_pass(op: ops.Op) -> Iterator[Node]:
    raise NotImplementedError(type(op).__name__)


@describe_pass.register
def _describe_later_frame(op: Frame) -> Iterator[Node]:
    yield _describe_crop(op.window)
    yield from describe_frame(op)


def describe_frame(frame: Frame) -> Iterator[Node]:
    """What follows the frame's window."""
    if frame.resize and frame.trim:
        yield _describe_resize(frame.window, frame.resize, frame.trim)
    flips = {"horizontal": frame.horizontal, "vertical": frame.vertical}
    yield Node(fn.flip, (), {name: np.array(value, np.int32) for name, value in flips.items()})
    if frame.transposed:
        yield Node(_transpose, (), {})


def _describe_crop(op: ops.Crop) -> Node:
    return Node(_crop, (), {"start": ints(op.top, op.left), "shape": ints(op.height, op.width)})


def _crop(image: Any, start: Any, shape: Any) -> Any:
    return fn.slice(image, start=start, shape=shape, axis_names="HW")


def _describe_resize(window: ops.Crop, op: ops.Resize, trim: ops.Crop) -> Node:
    scale = np.array([window.height / op.height, window.width / op.width])
    corner, size = np.array([trim.top, trim.left]), np.array([trim.height, trim.width])
    start = corner * scale
    if op.filter == "nearest":  # torch looks at an output pixel's corner, DALI at its centre.
        start = start - scale / 2 + 0.5 / np.array([op.height, op.width])
    fed = {"size": floats(*size), "start": floats(*start), "end": floats(*start + size * scale)}
    return Node(_resize, (op.filter, op.antialias), fed)


def _resize(image: Any, filter: str, antialias: bool, size: Any, start: Any, end: Any) -> Any:
    return fn.resize(
        image,
        size=size,
        roi_start=start,
        roi_end=end,
        interp_type=FILTERS[filter],
        antialias=antialias and not filter.startswith("nearest"),
    )


def _transpose(image: Any) -> Any:
    return fn.transpose(image, perm=[1, 0, 2], transpose_layout=False)


@describe_pass.register
def _describe_pad(op: ops.Pad) -> Iterator[Node]:
    fed = {"before": ints(op.top, op.left), "after": ints(op.bottom, op.right)}
    yield Node(_pad, (op.mode, op.fill), fed)


def _pad(image: Any, mode: str, fill: tuple[float, ...], before: Any, after: Any) -> Any:
    size = image.shape(dtype=types.INT32)[:2]
    shape = before + size + after
    if mode == "constant":
        padding = {"out_of_bounds_policy": "pad", "fill_values": list(fill)}
        return fn.slice(image, start=-before, shape=shape, axis_names="HW", **padding)
    if mode == "edge":
        shift = fn.transforms.translation(offset=fn.cast(-before[::-1], dtype=types.FLOAT))
        size = fn.cast(shape, dtype=types.FLOAT)
        return fn.warp_affine(image, matrix=shift, size=size, interp_type=types.INTERP_NN)
    # DALI has no mirrored padding: surround the image with its mirror images, and cut that.
    skip = int(mode == "reflect")
    mirror = fn.flip(image, horizontal=1)
    image = fn.cat(mirror[:, : size[1] - skip], image, mirror[:, skip:], axis=1)
    mirror = fn.flip(image, horizontal=0, vertical=1)
    image = fn.cat(mirror[: size[0] - skip], image, mirror[skip:], axis=0)
    return _crop(image, size - skip - before, shape)


@describe_pass.register
def _describe_levels(op: ops.Levels) -> Iterator[Node]:
    yield Node(_levels, (op.gain, op.bias), {})


def _levels(image: Any, gain: tuple[float, ...], bias: tuple[float, ...]) -> Any:
    return fn.crop_mirror_normalize(
        image,
        mean=[-b / g for g, b in zip(gain, bias, strict=True)],
        std=[1 / g for g in gain],
        dtype=types.FLOAT,
        output_layout="HWC",
    )
