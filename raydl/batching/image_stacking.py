"""Stacks rendered images, and copies no pixel that a back end has put into the batch already."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from raydl.batching.deferring import pack
from raydl.batching.mismatch import require_alike
from raydl.batching.results import ImageBatch
from raydl.core.buffers import BufferPool
from raydl.imaging import native
from raydl.imaging.fusion import Frame
from raydl.imaging.lazy_image import DevicePixels, LazyImage, Pixels


class _Layout(NamedTuple):
    from_hwc: tuple[int, int, int]  # Transposes one image.
    from_nchw: tuple[int, int, int, int]  # Transposes a batch.
    channel_axis: int  # Within one image.


_LAYOUTS = {
    "NCHW": _Layout(from_hwc=(2, 0, 1), from_nchw=(0, 1, 2, 3), channel_axis=0),
    "NHWC": _Layout(from_hwc=(0, 1, 2), from_nchw=(0, 2, 3, 1), channel_axis=2),
}


def as_pixels(value: object) -> Pixels:
    """Takes a rendered image, a Pillow image, an array or a tensor."""
    if isinstance(value, Pixels):
        return value
    origin = LazyImage.of(value).origin
    assert isinstance(origin, np.ndarray)
    return Pixels(origin)


def stack_images(
    images: list[Pixels], layout: str, pool: BufferPool, per_sample: int = 1
) -> np.ndarray | ImageBatch:
    """Returns an `ImageBatch` if the images lie on a GPU, or their levels are yet to be applied."""
    if len({(image.shape, image.dtype) for image in images}) > 1:
        _explain_difference(images)
    if images[0].is_clip:
        return _stack_clips(images, layout, pool)

    levels = images[0].levels
    have_same_levels = all(image.levels == levels for image in images)
    if all(isinstance(image, DevicePixels) for image in images):
        on_device = cast(list[DevicePixels], images)
        return _stack_on_device(on_device, _LAYOUTS[layout], have_same_levels)
    if not have_same_levels:
        images = [Pixels(image.chw().transpose(1, 2, 0)) for image in images]
        levels = None

    stacked = _stack_on_host(images, layout, pool)
    if levels is None:
        return stacked
    deferred = tuple(
        pack(image.deferred, images, row, per_sample) for row, image in enumerate(images)
    )
    if not any(deferred):
        deferred = ()
    return ImageBatch(stacked, levels, _LAYOUTS[layout].channel_axis, deferred)


def _stack_on_host(images: list[Pixels], layout: str, pool: BufferPool) -> np.ndarray:
    axes = _LAYOUTS[layout].from_hwc
    begun = _batch_rendered_into(images, layout)
    if begun is None:
        first = images[0].array.transpose(axes)
        stacked = pool.empty((len(images), *first.shape), first.dtype)
    else:
        stacked = begun
    for row, image in enumerate(images):
        if begun is None or not image.slot:
            copy_image(image.array.transpose(axes), stacked[row])
    return stacked


def _batch_rendered_into(images: list[Pixels], layout: str) -> np.ndarray | None:
    """Returns the batch in which all images that have a slot lie already, each in its own row."""
    places = {
        (image.slot.stack, image.slot.row - row) for row, image in enumerate(images) if image.slot
    }
    if len(places) != 1:
        return None
    stack, shift = places.pop()
    if shift != 0 or len(stack) != len(images) or stack.layout != layout:
        return None
    return stack.array


def _stack_clips(clips: list[Pixels], layout: str, pool: BufferPool) -> np.ndarray | ImageBatch:
    frames = [frame for clip in clips for frame in clip.frames]
    stacked = stack_images(frames, layout, pool)
    if isinstance(stacked, ImageBatch):
        return replace(stacked, axes=clips[0].shape[:1])
    return stacked.reshape(len(clips), -1, *stacked.shape[1:])


def _stack_on_device(
    images: list[DevicePixels], layout: _Layout, have_same_levels: bool
) -> ImageBatch:
    import torch

    from raydl.core.cuda import on_loading_stream
    from raydl.imaging.backends import torch_passes

    planes = [image.tensor.permute(2, 0, 1) for image in images]
    levels = images[0].levels
    with on_loading_stream(planes[0].device):
        if not have_same_levels:
            passes = [[image.levels] if image.levels else [] for image in images]
            planes = torch_passes.run(planes, passes)
            levels = None
        batch = torch.stack(planes).permute(layout.from_nchw).contiguous()
    return ImageBatch(batch, levels, layout.channel_axis)


def _explain_difference(images: Sequence[Pixels]) -> None:
    require_alike(
        images,
        aspect=lambda image: "x".join(map(str, image.shape[:-1])),
        what="size",
        fix="Give all images one size with Resize((height, width)) or a crop, or collate.Padded().",
    )
    require_alike(
        images,
        aspect=lambda image: image.shape[-1],
        what="channel count",
        fix="Decode() them to one mode.",
    )
    require_alike(
        images,
        aspect=lambda image: image.dtype,
        what="dtype",
        fix="ToFloat() makes all float32.",
    )


def is_interleaved_rgb(view: np.ndarray) -> bool:
    """Returns whether it is a CHW view of HWC memory, as Pillow and video decoders leave it."""
    is_rgb = view.ndim == 3 and len(view) == 3 and view.dtype == np.uint8
    return is_rgb and view.strides[::2] == (1, 3) and view.size > 0


def copy_image(view: np.ndarray, out: np.ndarray) -> None:
    """Does what `np.copyto` does, but is quick for interleaved and for mirrored pixels."""
    if native.IS_BUILT and is_interleaved_rgb(view):
        pixels = view.transpose(1, 2, 0)
        task = native.task(pixels, Frame.whole(pixels.shape[:2]), out.transpose(1, 2, 0))
        native.kernels().render([task])
    elif view.strides[2] < 0 and view.itemsize == 1 and view.shape[2] % 8 == 0:
        # NumPy reads bytes backwards slowly. Mirroring words, and swapping their bytes, is quick.
        forwards = np.ascontiguousarray(view[:, :, ::-1])
        np.copyto(out.view("<u8"), forwards.view(">u8")[:, :, ::-1])
    else:
        np.copyto(out, view)
