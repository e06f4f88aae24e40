"""Decodes the frames of a video by their numbers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from raydl.errors import BadMedia
from raydl.media import Content, Limits
from raydl.media.demuxing import ContentFile, as_bad_media, demuxed
from raydl.media.frame_index import FrameIndex, index_of, packets_of

_MOST_PREFETCHED = 32 << 20
_MOST_REORDERED = 16


@dataclass(frozen=True)
class Video:
    content: Content
    index: FrameIndex
    max_pixels: int

    @classmethod
    def of(cls, content: Content, limits: Limits) -> Video:
        return cls(content, index_of(content, limits), limits.pixels)

    @cached_property
    def frame_of(self) -> np.ndarray:
        """The frame that each packet gives, or -1."""
        packets = self.index.packets
        numbers = np.full(max(len(self.index.extents), packets.max(initial=-1) + 1), -1)
        numbers[packets] = np.arange(len(packets))
        return numbers

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        track = self.index.track
        pixels = pixels.transpose(1, 0, 2) if track.transposed else pixels
        return pixels[:: -1 if track.vertical else 1, :: -1 if track.horizontal else 1]


@dataclass(frozen=True)
class Clip:
    """Some frames of a video. They are decoded when they are iterated over, one at a time."""

    video: Video
    numbers: Sequence[int]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.numbers), self.video.index.track.height, self.video.index.track.width, 3

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: int) -> np.ndarray:
        return next(iter(Clip(self.video, [self.numbers[place]])))

    def __iter__(self) -> Iterator[np.ndarray]:
        with contextlib.closing(Decoder(self.video, set(self.numbers))) as decoder:
            yield from map(decoder.frame, self.numbers)

    def prefetch(self) -> None:
        """Start to fetch its packets, and a few more that may be needed to push them out."""
        index, content = self.video.index, self.video.content
        if len(index.extents) and len(index.packets) and not isinstance(content, bytes):
            last = index.packets.take(self.numbers).max() + _MOST_REORDERED
            extents = index.extents[index.keyframes.take(self.numbers).min() : last + 1]
            start = int(extents.min())
            content.prefetch(start, min(int(extents.max()), start + _MOST_PREFETCHED))


class Decoder:
    """It goes on from its last frame where that is quicker than seeking.

    Given all the frames that are `wanted`, it skips those that neither are nor lead to any.
    """

    def __init__(self, video: Video, wanted: Collection[int] | None = None) -> None:
        self.video, self._wanted = video, wanted
        self.position = -1  # The number of the last frame.
        self._pixels = np.empty(0)
        self._frames: Generator[tuple[int, av.VideoFrame]] | None = None
        self._file = ContentFile(video.content)
        self._reformatter = VideoReformatter()

    def reaches(self, number: int) -> bool:
        """Without seeking."""
        index = self.video.index
        if self._frames is None or number < self.position:
            return False
        if number == self.position + 1 or not len(index.packets):
            return True
        return index.keyframes[number] <= index.packets[self.position]

    def frame(self, number: int) -> np.ndarray:
        """RGB pixels, HWC and as stored."""
        if number == self.position:
            return self._pixels
        keyframe = int(self.video.index.keyframes[number])
        # A container may call a frame a keyframe that is none, and then nothing comes of it.
        starts = [keyframe, 0] if keyframe else [0]
        for start in (None, *starts) if self.reaches(number) else starts:
            try:
                with as_bad_media(self._file):
                    if (frame := self._find(number, start)) is not None:
                        self._pixels, self.position = self._as_rgb(frame, number), number
                        return self._pixels
            except BadMedia:
                self.close()
                raise
        self.close()
        raise BadMedia(f"it is damaged: frame {number} cannot be decoded")

    def close(self) -> None:
        if self._frames:
            self._frames.close()
        self._frames, self.position = None, -1

    def _find(self, wanted: int, start: int | None) -> av.VideoFrame | None:
        if start is not None:
            self.close()
            self._frames = self._frames_from(start)
        for number, frame in self._frames or ():
            if number >= wanted:
                return frame if number == wanted else None
        return None

    def _as_rgb(self, frame: av.VideoFrame, number: int) -> np.ndarray:
        if frame.is_corrupt:
            raise BadMedia(f"frame {number} is damaged")
        track = self.video.index.track
        rgb = self._reformatter.reformat(
            frame, track.width, track.height, "rgb24", src_color_range=frame.color_range, threads=1
        )
        return rgb.to_ndarray()

    def _frames_from(self, start: int) -> Generator[tuple[int, av.VideoFrame]]:
        index, frame_of = self.video.index, self.video.frame_of
        counted = itertools.count()

        def number_of(packet: int | None) -> int:
            return int(frame_of[packet]) if packet is not None and packet < len(frame_of) else -1

        with self._packets_from(start) as (codec, packets):
            codec.thread_count, codec.options = 1, {"max_pixels": str(self.video.max_pixels)}
            # HEVC's "non-reference" pictures may still serve a higher temporal layer.
            wanted = self._wanted if codec.name == "h264" and len(index.packets) else None
            for number, packet in enumerate(itertools.chain(packets, [None]), start):
                if packet is not None:
                    packet.pts = number
                if wanted is not None:
                    codec.skip_frame = "DEFAULT" if number_of(number) in wanted else "NONREF"
                for frame in codec.decode(packet):
                    yield number_of(frame.pts) if len(index.packets) else next(counted), frame

    @contextlib.contextmanager
    def _packets_from(self, start: int) -> Iterator[tuple[Any, Iterator[av.Packet]]]:
        index, track = self.video.index, self.video.index.track
        if not len(index.extents):
            with demuxed(self.video.content, self.video.max_pixels) as (container, _):
                stream = container.streams[track.number]
                packets = itertools.islice(packets_of(container, stream), start, None)
                yield stream.codec_context, packets
            return
        codec: Any = av.CodecContext.create(track.decoder, "r")
        codec.extradata, codec.codec_tag = index.extradata or None, track.tag
        codec.height, codec.width = track.height, track.width
        codec.colorspace, codec.color_range = track.colorspace, track.color_range
        codec.reorder_depth = track.reorder_depth
        yield codec, map(self._packet, index.extents[start:])

    def _packet(self, extent: np.ndarray) -> av.Packet:
        start, stop = extent.tolist()
        data = self._file.at(start, stop - start)
        if len(data) < stop - start:
            raise BadMedia("the file is cut off")
        packet = av.Packet(len(data))  # Only memory of FFmpeg's own has the padding that it needs.
        packet.update(data)
        return packet
