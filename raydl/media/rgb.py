"""Converts a video's frames to RGB, with the bytes that FFmpeg gives.

FFmpeg interleaves the channels, but batches hold planes. So the usual kind of frame goes through a
compiled kernel that writes those directly, wherever a trial shows that it rounds as FFmpeg does.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import av
import numpy as np
from av.video.plane import VideoPlane
from av.video.reformatter import ColorRange, VideoReformatter

from raydl.core import compiled
from raydl.media import hdr
from raydl.media.frame_index import Track

if TYPE_CHECKING:
    from raydl._native import Kernels

_FORMATS = ("yuv420p", "yuvj420p")
_BT_709 = 1  # FFmpeg's number for it.
_ONE = 1 << 13  # A gain of 1 in the kernel.


class _Kind(NamedTuple):
    """All that FFmpeg's choice of arithmetic depends on."""

    format: str
    height: int
    width: int
    colorspace: int
    color_range: int


class RgbConverter:
    def __init__(self, track: Track) -> None:
        self._track = track

    @functools.cached_property
    def _reformatter(self) -> VideoReformatter:
        return VideoReformatter()

    def __call__(self, frame: av.VideoFrame, out: np.ndarray | None = None) -> np.ndarray:
        """Returns HWC pixels. They may be `out`, which is an HWC view of planes."""
        track = self._track
        if track.transfer in hdr.TRANSFERS:
            deep = _by_ffmpeg(self._reformatter, frame, track.height, track.width, "rgb48le")
            return hdr.tone_mapped(deep, track.transfer)
        size = (frame.height, frame.width)
        if compiled.IS_BUILT and size == (track.height, track.width) and not frame.interlaced_frame:
            kind = _Kind(frame.format.name, *size, frame.colorspace, frame.color_range)
            matrix = _exact_matrix(kind)
            planes = frame.planes
            if matrix and planes[0].line_size > 0:  # Raw video may lie bottom up.
                return _by_kernel(planes, matrix, out)
        return _by_ffmpeg(self._reformatter, frame, track.height, track.width, "rgb24")


def _by_ffmpeg(
    reformatter: VideoReformatter, frame: av.VideoFrame, height: int, width: int, form: str
) -> np.ndarray:
    rgb = reformatter.reformat(
        frame, width, height, form, src_color_range=frame.color_range, threads=1
    )
    return rgb.to_ndarray()


def _by_kernel(
    planes: Sequence[VideoPlane], matrix: list[int], out: np.ndarray | None
) -> np.ndarray:
    luma, u, v = map(_as_array, planes)
    if out is None:
        out = np.empty((3, *luma.shape[:2]), np.uint8).transpose(1, 2, 0)
    _kernels().from_yuv(luma, u, v, matrix, out)
    return out


@functools.cache
def _kernels() -> Kernels:
    """Threads may share these, since `from_yuv` has no working memory."""
    from raydl._native import Kernels

    return Kernels()


def _as_array(plane: VideoPlane) -> np.ndarray:
    shape = (plane.height, plane.width, 1)
    return np.ndarray(shape, np.uint8, memoryview(plane), strides=(plane.line_size, 1, 1))


@functools.lru_cache(maxsize=1024)
def _exact_matrix(kind: _Kind) -> list[int] | None:
    """Returns the kernel's matrix, if with it a frame of noise comes out just as from FFmpeg.

    FFmpeg rounds otherwise on other processors, and blends the chroma of some kinds of frame.
    """
    if kind.format not in _FORMATS or kind.height % 2 or kind.width % 2:
        return None
    frame = av.VideoFrame(kind.width, kind.height, kind.format)
    frame.colorspace = kind.colorspace
    frame.color_range = kind.color_range
    chance = np.random.default_rng(0)
    for plane in frame.planes:
        plane.update(chance.bytes(plane.buffer_size))
    expected = _by_ffmpeg(VideoReformatter(), frame, kind.height, kind.width, "rgb24")
    matrix = _matrix(kind)
    return matrix if np.array_equal(_by_kernel(frame.planes, matrix, None), expected) else None


def _matrix(kind: _Kind) -> list[int]:
    """Returns the `YuvMatrix` of csrc/passes.h, for BT.709 or else BT.601."""
    red, blue = (0.2126, 0.0722) if kind.colorspace == _BT_709 else (0.299, 0.114)
    green = 1 - red - blue
    is_full = kind.color_range == ColorRange.JPEG or kind.format == "yuvj420p"
    black, luma_gain, chroma_gain = (0, 1.0, 1.0) if is_full else (16, 255 / 219, 255 / 224)
    v_to_red = 2 * (1 - red) * chroma_gain
    u_to_blue = 2 * (1 - blue) * chroma_gain
    gains = (luma_gain, v_to_red, -u_to_blue * blue / green, -v_to_red * red / green, u_to_blue)
    return [8 * black, *(round(gain * _ONE) for gain in gains)]
