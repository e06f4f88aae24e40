"""A clip is one image, whose operations are recorded once and run on each of its frames."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from raydl.core.failure import Failure
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.encoded import Encoded
from raydl.imaging.lazy_image import LazyImage, Pixels

if TYPE_CHECKING:
    from raydl.media.video import Clip


def render(
    frames: Clip | np.ndarray, render_frame: Callable[[np.ndarray, int], Pixels | Failure]
) -> Pixels:
    """Renders a clip frame by frame, so that only one is held at its full size."""
    planes = None
    for number, frame in enumerate(frames):
        pixels = render_frame(frame, number)
        if isinstance(pixels, Failure):
            raise pixels.error
        own = pixels.array.transpose(2, 0, 1)
        if planes is None:
            planes = np.empty((len(frames), *own.shape), own.dtype)
        planes[number] = own
    assert planes is not None and isinstance(pixels, Pixels)
    return Pixels(planes.transpose(0, 2, 3, 1), pixels.levels, pixels.mode)


def for_frame(operations: Iterable[ops.Op], number: int) -> list[ops.Op]:
    """Returns one frame's operations. It is mixed with the same frame of the other clip."""
    return [
        replace(op, other=op.other[number]) if isinstance(op, ops.Mix) else op for op in operations
    ]


def still(clip: LazyImage, number: int) -> LazyImage:
    """Returns one frame of a clip as an image."""
    assert not isinstance(clip.origin, Encoded)
    recorded = tuple(for_frame(clip.recorded, number))
    return replace(clip, origin=clip.origin[number], recorded=recorded)


def refuse(value: object) -> None:
    if getattr(value, "is_clip", False):
        raise ArgumentError("it holds a video clip, but this step takes only single images.")
