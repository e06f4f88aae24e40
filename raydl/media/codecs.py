"""Makes the decoder of a video track. Those for AV1 are used again, since each is slow to start."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import av

from raydl.media.frame_index import FrameIndex

# Flushing makes it forget all. Others keep parameter sets, so a frame could depend on earlier work.
_REUSABLE = "libdav1d"
_MOST_IDLE = 4  # Of one thread. Each holds the memory of a few frames.
_of_thread = threading.local()


@contextlib.contextmanager
def borrowed(index: FrameIndex, max_pixels: int) -> Iterator[Any]:
    """Gives a decoder that has seen no packet, or acts like one."""
    track = index.track
    if track.decoder != _REUSABLE:
        yield _new(index, max_pixels)
        return
    kind = (index.extradata, track.height, track.width, track.colorspace, track.color_range)
    key = (*kind, max_pixels)
    codec = _idle().pop(key, None) or _new(index, max_pixels)
    try:
        yield codec
    finally:
        if codec.is_open:
            codec.flush_buffers()
            idle = _idle()
            idle[key] = codec
            if len(idle) > _MOST_IDLE:
                del idle[next(iter(idle))]


def configure(codec: Any, max_pixels: int) -> None:
    codec.thread_count = 1
    codec.options = {"max_pixels": str(max_pixels)}
    if codec.name == "mjpeg":  # Other decoders flag the frames whose damage they conceal.
        codec.options["err_detect"] = "explode"


def _new(index: FrameIndex, max_pixels: int) -> Any:
    track = index.track
    codec: Any = av.CodecContext.create(track.decoder, "r")
    codec.extradata = index.extradata or None
    codec.codec_tag = track.tag
    codec.height = track.height
    codec.width = track.width
    codec.colorspace = track.colorspace
    codec.color_range = track.color_range
    codec.reorder_depth = track.reorder_depth
    configure(codec, max_pixels)
    return codec


def _idle() -> dict[tuple[object, ...], Any]:
    return vars(_of_thread).setdefault("idle", {})
