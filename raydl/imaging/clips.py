"""A clip is one image, whose operations are recorded once and run on each of its frames."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from raydl.core.failure import Failure
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage, Pixels


def render(frames: Any, render_frame: Callable[[np.ndarray, int], Pixels | Failure]) -> Pixels:
    """Only one frame is held at its full size."""
    planes = None
    for number, frame in enumerate(frames):
        pixels = render_frame(frame, number)
        if isinstance(pixels, Failure):
            raise pixels.error
        own = pixels.array.transpose(2, 0, 1)
        planes = np.empty((len(frames), *own.shape), own.dtype) if planes is None else planes
        planes[number] = own
    assert planes is not None and isinstance(pixels, Pixels)
    return Pixels(planes.transpose(0, 2, 3, 1), pixels.levels, pixels.mode)


def for_frame(operations: Iterable[ops.Op], number: int) -> list[ops.Op]:
    """A frame is mixed with the same frame of the other clip."""
    return [
        replace(op, other=op.other[number]) if isinstance(op, ops.Mix) else op for op in operations
    ]


def still(clip: LazyImage, number: int) -> LazyImage:
    frames: Any = clip.origin
    return replace(clip, origin=frames[number], recorded=tuple(for_frame(clip.recorded, number)))


def refuse(value: object) -> None:
    if getattr(value, "is_clip", False):
        raise ArgumentError("it holds a video clip, but this step takes only single images.")
