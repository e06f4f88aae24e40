"""A clip is one image, whose operations are recorded once and run on each of its frames."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from raydl.core import schema
from raydl.core.failure import Failure
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.encoded import Encoded
from raydl.imaging.lazy_image import LazyImage, Pixels
from raydl.imaging.stacks import Slot

if TYPE_CHECKING:
    from raydl.media.video import Clip


def lazy_image(clip: Clip) -> LazyImage:
    """Returns a clip of a video as an upright image."""
    track = clip.video.index.track
    image = LazyImage(clip, "RGB", (track.height, track.width), schema.Image(3))
    if track.transposed:
        image = image.then(ops.Transpose())
    if track.horizontal or track.vertical:
        image = image.then(ops.Flip(track.horizontal, track.vertical))
    return image


def render(
    frames: Clip | np.ndarray,
    render_frame: Callable[[np.ndarray, int], Pixels | Failure],
    slot: Slot | None = None,
) -> Pixels:
    """Renders a clip frame by frame, so that only one is held at its full size."""
    out = None
    for number, frame in enumerate(frames):
        pixels = render_frame(frame, number)
        if isinstance(pixels, Failure):
            raise pixels.error
        own = pixels.array
        if out is None:
            out, slot = _room_for(len(frames), own, slot)
        if not (slot and pixels.slot):
            out[number] = own
    assert out is not None and isinstance(pixels, Pixels)
    return Pixels(out, pixels.levels, pixels.mode, slot)


def _room_for(count: int, frame: np.ndarray, slot: Slot | None) -> tuple[np.ndarray, Slot | None]:
    """Returns THWC memory for such frames, and the slot if that lies in their batch."""
    height, width, channels = frame.shape
    if slot and frame.dtype == np.uint8:
        rows = slot.stack.rows(slot.row, count, (height, width, channels))
        if rows is not None:
            return rows, slot
    planes = np.empty((count, channels, height, width), frame.dtype)
    return planes.transpose(0, 2, 3, 1), None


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
