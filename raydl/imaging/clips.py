"""A clip is one image, whose operations are recorded once and run on each of its frames."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from raydl.core import schema
from raydl.core.failure import Failure, attempt
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.encoded import Encoded
from raydl.imaging.lazy_image import LazyImage, Pixels
from raydl.imaging.stacks import Slot

if TYPE_CHECKING:
    from raydl.media.video import Clip

# Frames that wait to be rendered together have so few pixels that the processor's cache holds them.
PIXELS_HELD = 1 << 19
Frames = Iterable[np.ndarray | Failure]


def lazy_image(clip: Clip) -> LazyImage:
    """Returns a clip of a video as an upright image."""
    track = clip.video.index.track
    image = LazyImage(clip, "RGB", (track.height, track.width), schema.Image(3))
    if track.transposed:
        image = image.then(ops.Transpose())
    if track.horizontal or track.vertical:
        image = image.then(ops.Flip(track.horizontal, track.vertical))
    return image


def frames_of(images: Iterable[LazyImage]) -> Iterator[Frames]:
    """Yields each clip's frames. Small clips of videos are decoded ahead, several at a time."""
    small: list[Clip] = []
    held = 0
    for image in images:
        origin = image.origin
        assert not isinstance(origin, Encoded)
        pixels = math.prod(origin.shape[:3])
        is_large = pixels > PIXELS_HELD
        if small and (held + pixels > PIXELS_HELD or isinstance(origin, np.ndarray)):
            yield from _decoded_together(small)
            small = []
            held = 0
        if is_large or isinstance(origin, np.ndarray):
            yield origin
        else:
            small.append(origin)
            held += pixels
    if small:
        yield from _decoded_together(small)


def _decoded_together(small: list[Clip]) -> list[Frames]:
    from raydl.media.video import decode_together

    return [[each] if isinstance(each, Failure) else each for each in decode_together(small)]


class Assembly:
    """Collects the rendered frames of a clip, which come in order, into one THWC array."""

    def __init__(self, length: int, slot: Slot | None) -> None:
        self.result: Pixels | Failure | None = None
        self._length = length
        self._slot = slot

    def add(self, number: int, frame: Pixels | Failure) -> None:
        """The first failure stands for the whole clip."""
        clip = self.result
        if isinstance(clip, Failure):
            return
        if isinstance(frame, Failure):
            self.result = frame
            return
        self.result = attempt(self._with_frame, clip, number, frame)

    def _with_frame(self, clip: Pixels | None, number: int, frame: Pixels) -> Pixels:
        own = frame.array
        if clip is None:
            out, slot = _room_for(self._length, own, self._slot)
            clip = Pixels(out, frame.levels, frame.mode, slot)
        if not (clip.slot and frame.slot):
            clip.array[number] = own
        return clip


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
