"""What follows decoding on a GPU: batched torch operations with a parameter for each image.

An image's result must not depend on its neighbours. So there is only elementwise arithmetic and
sums of integers here: a convolution or a matrix product would round by the size of its batch.
Nothing waits for the device. This module needs only torch and NumPy, and runs on CPU tensors too.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raydl.core.cuda import to_device
from raydl.imaging import ops
from raydl.imaging.backends import colour_math, kernels
from raydl.imaging.fusion import Frame

# A kernel gets an NCHW batch that it may change, and each image's operation, all of one class.
Kernel = Callable[[Tensor, list[Any]], Tensor]
Shared = Callable[[Any], Hashable]  # Gives what operations must have in common to run together.


class _Registered(NamedTuple):
    kernel: Kernel
    shared: Shared


_KERNELS: dict[type, _Registered] = {}
_TORCH = colour_math.Arithmetic(torch.clamp_max, torch.clamp_min, torch.floor)
_FIXED_POINT = 1 << 24


def can_run(op: ops.Op) -> bool:
    if isinstance(op, Frame):
        return not (op.resize and op.resize.filter == "lanczos")  # torch has it only on the CPU.
    return type(op) in _KERNELS


def run(images: Sequence[Tensor], passes: Sequence[Sequence[ops.Op]]) -> list[Tensor]:
    """Runs each CHW image's own passes. The pass that most images wait for goes next."""
    results = list(images)
    left = [list(reversed(own)) for own in passes]
    waiting: dict[Hashable, list[int]] = defaultdict(list)

    def queue(number: int) -> None:
        if left[number]:
            waiting[_group(left[number][-1], results[number])].append(number)

    for number in range(len(results)):
        queue(number)
    while waiting:
        numbers = waiting.pop(max(waiting, key=lambda group: len(waiting[group])))
        own = [left[number].pop() for number in numbers]
        given = [results[number] for number in numbers]
        if isinstance(own[0], Frame):
            batch = _frames(given, own)  # type: ignore[arg-type]
        else:
            batch = _KERNELS[type(own[0])].kernel(torch.stack(given), own)
        for number, image in zip(numbers, batch.unbind(), strict=True):
            results[number] = image
            queue(number)
    return results


def with_levels(images: Tensor, levels: ops.Levels, channel_axis: int = -3) -> Tensor:
    shape = (-1, *[1] * (-1 - channel_axis))
    gain, bias = to_device(np.array([levels.gain, levels.addends], np.float32), images.device)
    return (images * gain.view(shape)).add_(bias.view(shape))


def _group(op: ops.Op, image: Tensor) -> Hashable:
    if isinstance(op, Frame):  # The images may differ in size before it.
        return op.size, op.transposed, op.resize and op.resize.filter, len(image), image.dtype
    return type(op), _KERNELS[type(op)].shared(op), *image.shape, image.dtype


def _kernel(kind: type, shared: Shared = lambda op: None) -> Callable[[Kernel], Kernel]:
    """Registers the kernel for a class of operations."""

    def register(kernel: Kernel) -> Kernel:
        _KERNELS[kind] = _Registered(kernel, shared)
        return kernel

    return register


def _frames(images: list[Tensor], frames: list[Frame]) -> Tensor:
    batch = _like(images[0], torch.stack(list(map(_resized, images, frames))), rounded=True)
    for axis, flips in ((3, [f.horizontal for f in frames]), (2, [f.vertical for f in frames])):
        if any(flips):
            batch = torch.where(_each(flips, batch, np.bool_), batch.flip(axis), batch)
    return batch.mT if frames[0].transposed else batch


def _resized(image: Tensor, frame: Frame) -> Tensor:
    window = _cut(image, frame.window)
    op = frame.resize
    if not (op and frame.trim):
        return window
    antialias = op.antialias and not op.filter.startswith("nearest")
    size = (op.height, op.width)
    resized = functional.interpolate(
        window[None].float(), size, mode=op.filter, antialias=antialias
    )
    return _cut(resized[0], frame.trim)


@_kernel(ops.Pad, lambda op: (op.left, op.top, op.right, op.bottom, op.mode, op.fill))
def _pad(images: Tensor, own: list[ops.Pad]) -> Tensor:
    op = own[0]
    height, width = images.shape[2:]
    if op.mode == "constant":
        padded = images.new_empty(*images.shape[:2], *op.output_size((height, width)))
        padded[:] = _fill(op.fill, images)
        _cut(padded, ops.Crop(op.top, op.left, height, width))[:] = images
        return padded
    mode: Any = op.mode
    for axis, margins in ((2, (op.top, op.bottom)), (3, (op.left, op.right))):
        sources = np.pad(np.arange(images.shape[axis]), margins, mode)
        images = images.index_select(axis, to_device(sources, images.device))
    return images


@_kernel(ops.Levels, lambda op: (op.gain, op.bias))
def _levels(images: Tensor, own: list[ops.Levels]) -> Tensor:
    return with_levels(images, own[0])


@_kernel(ops.Affine, lambda op: (op.filter, op.fill, op.size))
def _affine(images: Tensor, own: list[ops.Affine]) -> Tensor:
    op = own[0]
    count, channels, height, width = images.shape
    rows, columns = (
        torch.arange(n, device=images.device) + 0.5 for n in op.output_size((height, width))
    )
    inverses = np.linalg.inv([each.forward for each in own])[:, :2].astype(np.float32)
    by_axis = to_device(inverses, images.device).permute(1, 2, 0)[..., None, None]
    x, y = (a * columns + (b * rows[:, None] + c) for a, b, c in by_axis)
    if op.filter == "nearest":  # Whatever falls outside finds a border of the fill.
        bordered = _pad(images, [ops.Pad(1, 1, 1, 1, "constant", op.fill)])
        column = (x + 1).clamp(0, width + 1).long()
        row = (y + 1).clamp(0, height + 1).long()
        sources = (row * (width + 2) + column).view(count, 1, -1).expand(-1, channels, -1)
        return bordered.flatten(2).gather(2, sources).view(count, channels, *x.shape[1:])
    grid = torch.stack([x * (2 / width) - 1, y * (2 / height) - 1], dim=-1)
    fill = _fill(op.fill, images).float()
    warped = functional.grid_sample(images - fill, grid, align_corners=False)
    return _like(images, warped + fill, rounded=True)


@_kernel(ops.Blend, lambda op: (op.towards, op.luma))
def _blend(images: Tensor, own: list[ops.Blend]) -> Tensor:
    factors = np.array([op.factor for op in own])
    blended = images * _each(factors, images)
    if own[0].towards != "black":
        target = _grey_plane(images, own[0].luma)
        if own[0].towards == "mean":
            total = (target * _FIXED_POINT).long().sum((2, 3), keepdim=True)
            target = (total.double() / (_FIXED_POINT * target[0].numel())).float()
        blended += target * _each(1 - factors, images)
    return _like(images, blended.clamp_(0, _white(images)))


@_kernel(ops.Hue)
def _hue(images: Tensor, own: list[ops.Hue]) -> Tensor:
    shifts = _each([op.shift for op in own], images)
    planes = images.float().split(1, dim=1)
    turned = colour_math.shift_hue(planes, shifts, own[0].is_uint8, _TORCH)
    return _like(images, torch.cat(turned, dim=1))


@_kernel(ops.Grey, lambda op: (op.luma, op.channels))
def _grey(images: Tensor, own: list[ops.Grey]) -> Tensor:
    return _like(images, _grey_plane(images, own[0].luma)).expand(-1, own[0].channels, -1, -1)


@_kernel(ops.Curve, lambda op: op.name)
def _curve(images: Tensor, own: list[ops.Curve]) -> Tensor:
    amounts = np.array([op.amount for op in own])
    if own[0].name == "solarize":
        return torch.where(images >= _each(amounts, images), _white(images) - images, images)
    if images.is_floating_point():
        levels = _each(2.0**amounts, images)
        return (images * levels).floor_().clamp_min_(0).minimum(levels - 1) / levels
    return images & _each(256 - 2 ** (8 - amounts.astype(int)), images, np.uint8)


@_kernel(ops.Autocontrast)
def _autocontrast(images: Tensor, own: list[ops.Op]) -> Tensor:
    low = images.amin((2, 3), keepdim=True).float()
    high = images.amax((2, 3), keepdim=True).float()
    is_flat = high == low
    white = _white(images)
    step = torch.where(is_flat, 1, (high - low) * (1 / white))
    return _like(images, ((images - torch.where(is_flat, 0, low)) / step).clamp_(0, white))


@_kernel(ops.Equalize)
def _equalize(images: Tensor, own: list[ops.Op]) -> Tensor:
    levels = (images * 255.999).clamp_(0, 255) if images.is_floating_point() else images
    levels = levels.flatten(2).long()
    counts = levels.new_zeros(*levels.shape[:2], 256)
    counts.scatter_add_(2, levels, levels.new_ones(()).expand_as(levels))
    below = counts.cumsum(2) - counts
    step = (below * (counts > 0)).amax(2, keepdim=True) // 255
    spread = ((below + step // 2) // step.clamp_min(1)).clamp_(0, 255)
    tables = torch.where(step > 0, spread, torch.arange(256, device=images.device))
    tables = _like(images, tables * (_white(images) / 255), rounded=True)
    return tables.gather(2, levels).view(images.shape)


@_kernel(ops.Sharpen)
def _sharpen(images: Tensor, own: list[ops.Sharpen]) -> Tensor:
    if min(images.shape[2:]) < 3:
        return images
    planes = images.float()
    inner = planes[..., 1:-1, 1:-1]
    rows = planes[:, :, :-2] + planes[:, :, 1:-1] + planes[:, :, 2:]
    blurred = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * inner) / 13
    if not images.is_floating_point():
        blurred.round_()
    inner += (blurred - inner) * _each([1 - op.factor for op in own], images)
    return _like(images, planes.clamp_(0, _white(images)))


@_kernel(ops.Blur, lambda op: op.size)
def _blur(images: Tensor, own: list[ops.Blur]) -> Tensor:
    planes = images.float()
    for axis, size in zip((2, 3), own[0].size, strict=True):
        each = [kernels.gaussian(size, op.sigma) for op in own]
        taps = max(map(len, each))
        length = images.shape[axis]
        weights = np.zeros((taps, len(own), 1, 1, 1), np.float32)
        for number, values in enumerate(each):  # A narrower kernel gets zeros at both ends.
            weights[(taps - len(values)) // 2 :][: len(values), number, 0, 0, 0] = values
        sources = to_device(np.pad(np.arange(length), taps // 2, "reflect"), images.device)
        padded = planes.index_select(axis, sources)
        planes = torch.zeros_like(planes)
        for tap, weight in enumerate(to_device(weights, images.device)):
            planes += padded.narrow(axis, tap, length) * weight
    return _like(images, planes, rounded=True)


@_kernel(ops.Cover)
def _cover(images: Tensor, own: list[ops.Cover]) -> Tensor:
    for image, op in zip(images, own, strict=True):
        _cut(image, op.window).copy_(_planes(op.patch, images))
    return images


@_kernel(ops.Mix, lambda op: (op.levels and (op.levels.gain, op.levels.bias), op.window is None))
def _mix(images: Tensor, own: list[ops.Mix]) -> Tensor:
    others = torch.stack([_planes(op.other, images) for op in own])
    if own[0].levels:
        others = with_levels(others, own[0].levels)
    if windows := [op.window for op in own if op.window]:
        bounds = np.array([(w.top, w.top + w.height, w.left, w.left + w.width) for w in windows])
        top, bottom, left, right = to_device(bounds, images.device).T[..., None, None, None]
        rows, columns = (torch.arange(n, device=images.device) for n in images.shape[2:])
        down = (top <= rows) & (rows < bottom)
        across = (left <= columns) & (columns < right)
        return torch.where(down.mT & across, others, images)
    mixed = (others.float() - images) * _each([1 - op.share for op in own], images)
    return _like(images, mixed.add_(images), rounded=True)


def _each(values: Sequence[float] | np.ndarray, images: Tensor, dtype: type = np.float32) -> Tensor:
    """Returns a value for each image, in a shape that broadcasts with the batch."""
    return to_device(np.array(values, dtype), images.device).view(-1, 1, 1, 1)


def _fill(values: tuple[float, ...], images: Tensor) -> Tensor:
    return to_device(np.array(values, np.float32), images.device).to(images.dtype).view(-1, 1, 1)


def _planes(pixels: np.ndarray | Tensor, images: Tensor) -> Tensor:
    """Returns HWC pixels as a CHW tensor beside `images`. Rows that only repeat travel once."""
    if isinstance(pixels, np.ndarray):
        rows = pixels[:1] if pixels.strides[0] == 0 else pixels
        pixels = to_device(rows, images.device).expand(pixels.shape)
    return pixels.permute(2, 0, 1)


def _cut(images: Tensor, window: ops.Crop) -> Tensor:
    rows = slice(window.top, window.top + window.height)
    columns = slice(window.left, window.left + window.width)
    return images[..., rows, columns]


def _white(images: Tensor) -> int:
    return 1 if images.is_floating_point() else 255


def _like(images: Tensor, planes: Tensor, rounded: bool = False) -> Tensor:
    if planes.dtype == images.dtype:
        return planes
    if rounded:
        planes = planes.round_().clamp_(0, 255)
    return planes.to(images.dtype)


def _grey_plane(images: Tensor, luma: tuple[float, ...]) -> Tensor:
    grey = colour_math.grey(images[:, : len(luma)].split(1, dim=1), luma)
    return grey if images.is_floating_point() else grey.floor_()
