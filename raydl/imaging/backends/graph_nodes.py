"""Each operation as DALI operators, all of which exist for both the CPU and the GPU."""

from collections.abc import Callable, Hashable, Iterator
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, math, types

from raydl.imaging import ops
from raydl.imaging.backends import colour_math
from raydl.imaging.fusion import Frame

_DALI = colour_math.Arithmetic(math.min, math.max, math.floor)
FILTERS = {
    "nearest": types.INTERP_NN,
    "nearest-exact": types.INTERP_NN,
    "bilinear": types.INTERP_LINEAR,
    "bicubic": types.INTERP_CUBIC,
    "lanczos": types.INTERP_LANCZOS3,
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


def _crop(image: object, start: object, shape: object) -> Any:
    return fn.slice(image, start=start, shape=shape, axis_names="HW")


def _describe_resize(window: ops.Crop, op: ops.Resize, trim: ops.Crop) -> Node:
    scale = np.array([window.height / op.height, window.width / op.width])
    corner, size = np.array([trim.top, trim.left]), np.array([trim.height, trim.width])
    start = corner * scale
    if op.filter == "nearest":  # torch looks at an output pixel's corner, DALI at its centre.
        start = start - scale / 2 + 0.5 / np.array([op.height, op.width])
    fed = {"size": floats(*size), "start": floats(*start), "end": floats(*start + size * scale)}
    return Node(_resize, (op.filter, op.antialias), fed)


def _resize(
    image: object, filter: str, antialias: bool, size: object, start: object, end: object
) -> Any:
    return fn.resize(
        image,
        size=size,
        roi_start=start,
        roi_end=end,
        interp_type=FILTERS[filter],
        antialias=antialias and not filter.startswith("nearest"),
    )


def _transpose(image: object) -> Any:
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


def _levels(image: object, gain: tuple[float, ...], bias: tuple[float, ...]) -> Any:
    return fn.crop_mirror_normalize(
        image,
        mean=[-b / g for g, b in zip(gain, bias, strict=True)],
        std=[1 / g for g in gain],
        dtype=types.FLOAT,
        output_layout="HWC",
    )


@describe_pass.register
def _describe_affine(op: ops.Affine) -> Iterator[Node]:
    inverse = np.linalg.inv(op.forward)[:2].astype(np.float32)
    size = {"size": floats(*op.size)} if op.size else {}
    yield Node(_affine, (op.filter, op.fill), {"inverse": inverse, **size})


def _affine(image: Any, filter: str, fill: tuple[float, ...], inverse: Any, **size: Any) -> Any:
    def warp(planes: object, value: float) -> Any:
        return fn.warp_affine(
            planes, matrix=inverse, fill_value=value, interp_type=FILTERS[filter], **size
        )

    if len(set(fill)) == 1:
        return warp(image, fill[0])
    return fn.cat(*(warp(image[:, :, n : n + 1], value) for n, value in enumerate(fill)), axis=2)


@describe_pass.register
def _describe_blend(op: ops.Blend) -> Iterator[Node]:
    fed = {"factor": np.array(op.factor, np.float32)}
    yield Node(_blend, (op.towards, op.luma, op.is_uint8), fed)


def _blend(image: Any, towards: str, luma: tuple[float, ...], is_uint8: bool, factor: Any) -> Any:
    blended = image * factor
    if towards != "black":
        target = _grey_plane(image, luma, is_uint8)
        blended += (fn.reductions.mean(target) if towards == "mean" else target) * (1 - factor)
    blended = math.clamp(blended, 0.0, 255.0 if is_uint8 else 1.0)
    return fn.cast_like(math.floor(blended) if is_uint8 else blended, image)


@describe_pass.register
def _describe_hue(op: ops.Hue) -> Iterator[Node]:
    yield Node(_hue, (op.is_uint8,), {"shift": np.array(op.shift, np.float32)})


def _hue(image: object, is_uint8: bool, shift: object) -> Any:
    return fn.cast_like(
        fn.cat(*colour_math.shift_hue(_planes(image, 3), shift, is_uint8, _DALI), axis=2), image
    )


@describe_pass.register
def _describe_grey(op: ops.Grey) -> Iterator[Node]:
    yield Node(_grey, (op.luma, op.channels, op.is_uint8), {})


def _grey(image: object, luma: tuple[float, ...], channels: int, is_uint8: bool) -> Any:
    return fn.cat(*[fn.cast_like(_grey_plane(image, luma, is_uint8), image)] * channels, axis=2)


def _planes(image: object, channels: int) -> list[Any]:
    as_float = fn.cast(image, dtype=types.FLOAT)
    return [as_float[:, :, channel : channel + 1] for channel in range(channels)]


def _grey_plane(image: object, luma: tuple[float, ...], is_uint8: bool) -> Any:
    grey = colour_math.grey(_planes(image, len(luma)), luma)
    return math.floor(grey) if is_uint8 else grey


@describe_pass.register
def _describe_blur(op: ops.Blur) -> Iterator[Node]:
    yield Node(_blur, (op.size,), {"sigma": floats(op.sigma, op.sigma)})


def _blur(image: object, size: ops.Size, sigma: object) -> Any:
    return fn.gaussian_blur(image, window_size=list(size), sigma=sigma)


@describe_pass.register
def _describe_cover(op: ops.Cover) -> Iterator[Node]:
    corner, extent = floats(op.window.top, op.window.left), floats(*op.patch.shape[:2])
    yield Node(_cover, (), {"corner": corner, "extent": extent, "patch": op.patch.copy()})


def _cover(image: Any, corner: Any, extent: Any, patch: Any) -> Any:
    patch = fn.reshape(patch.gpu() if image.device == "gpu" else patch, layout="HWC")
    start, shape = fn.cast(-corner, dtype=types.INT32), image.shape(dtype=types.INT32)[:2]
    placed = fn.slice(patch, start=start, shape=shape, axis_names="HW", out_of_bounds_policy="pad")
    return fn.erase(image, anchor=corner, shape=extent, axis_names="HW") + placed


@describe_pass.register
def _describe_custom(op: ops.Custom) -> Iterator[Node]:
    yield Node(op.define, (), {})
