"""Decodes the frames of a video by their numbers."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import av
import numpy as np

from raydl.core.failure import Failure, attempt
from raydl.errors import BadMedia
from raydl.media import Content, Limits, codecs
from raydl.media.demuxing import ContentFile, as_bad_media, demuxed, packet_of
from raydl.media.frame_index import FrameIndex, index_of, is_keyframe, packets_of
from raydl.media.rgb import RgbConverter
from raydl.storage.lazy_file import LazyFile

_MOST_PREFETCHED = 32 << 20
_FIRST_STEP_BACK = 16  # In frames.
_MOST_READ_AHEAD = 16  # In packets.

ToPixels = Callable[[av.VideoFrame], np.ndarray]  # It returns HWC values.


class KeptFrames(Protocol):
    """The frames of one video that need no decoding. One that is there never goes."""

    def __contains__(self, number: int) -> bool: ...

    def find(self, numbers: Collection[int]) -> dict[int, np.ndarray]: ...

    def add(self, number: int, pixels: np.ndarray) -> None: ...


@dataclass(frozen=True)
class Video:
    content: Content
    index: FrameIndex
    max_pixels: int
    to_pixels: ToPixels | None = None  # In the place of the conversion to RGB.
    kept: KeptFrames | None = None

    @classmethod
    def of(cls, content: Content, limits: Limits, kept: KeptFrames | None = None) -> Video:
        return cls(content, index_of(content, limits), limits.pixels, kept=kept)

    @property
    def is_upright(self) -> bool:
        track = self.index.track
        return not (track.transposed or track.vertical or track.horizontal)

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

    @property
    def start_time(self) -> float:
        """The seconds from the video's first frame to the clip's."""
        return float(self.video.index.times[self.numbers[0]])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, place: int) -> np.ndarray:
        return next(iter(Clip(self.video, [self.numbers[place]])))

    def __iter__(self) -> Iterator[np.ndarray]:
        with self.decoder() as decoder:
            if all(one <= other for one, other in itertools.pairwise(self.numbers)):
                yield from map(decoder.frame, self.numbers)
                return
            frames = {number: decoder.frame(number) for number in sorted(set(self.numbers))}
        yield from map(frames.__getitem__, self.numbers)

    def decoder(self) -> contextlib.closing[ClipDecoder]:
        return contextlib.closing(ClipDecoder(self))

    def prefetch(self) -> None:
        """Starts to fetch the packets of those frames that must be decoded."""
        index = self.video.index
        content = self.video.content
        if not (isinstance(content, LazyFile) and content.is_slow and index.has_places):
            return
        kept = self.video.kept or ()
        missing = [number for number in self.numbers if number not in kept]
        if missing:
            first = min(index.keyframes[number] for number in missing)
            extents = index.extents[first : _packets_end(index, missing)]
            start = int(extents.min())
            content.prefetch(start, min(int(extents.max()), start + _MOST_PREFETCHED))


class ClipDecoder:
    """Decodes only those of a clip's frames that are not kept, and then keeps them.

    Frames that are decoded on the way are dropped. They would cost a conversion and a copy each,
    and take the room of frames that some clip is known to need.
    """

    def __init__(self, clip: Clip) -> None:
        self.video = clip.video
        self._numbers = clip.numbers
        wanted = set(clip.numbers)
        self._found = {} if self.video.kept is None else self.video.kept.find(wanted)
        self._missing = wanted.difference(self._found)
        self._decoder = Decoder(self.video, self._missing) if self._missing else None
        self._decoded: dict[int, av.VideoFrame] = {}

    def frame(self, number: int, out: np.ndarray | None = None) -> np.ndarray:
        """Works as `Decoder.frame`, but the pixels may be read-only."""
        if number in self._found:
            return self._found[number]
        assert self._decoder
        decoded = self._decoded.get(number) or self._decoder.decoded(number)
        pixels = self._decoder.pixels(decoded, out)
        if self.video.kept is not None:
            self.video.kept.add(number, pixels)
        return pixels

    def read_ahead(self) -> ClipDecoder:
        if self._decoder:
            self._decoder.read_ahead()
        return self

    def decode_ahead(self) -> ClipDecoder:
        if self._decoder:
            with contextlib.closing(self._decoder) as decoder:
                self._decoded = {each: decoder.decoded(each) for each in sorted(self._missing)}
        return self

    def frames(self) -> list[np.ndarray]:
        return list(map(self.frame, self._numbers))

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()


def decode_together(clips: Sequence[Clip]) -> list[list[np.ndarray] | Failure]:
    """Returns the frames of small clips. Each stage is done for all before the next begins.

    A codec drives all other code out of the processor's caches, so taking turns with it is slow.
    """
    stages = (ClipDecoder, ClipDecoder.read_ahead, ClipDecoder.decode_ahead, ClipDecoder.frames)
    work: list[Any] = list(clips)
    for stage in stages:
        work = [each if isinstance(each, Failure) else attempt(stage, each) for each in work]
    return work


def _packets_end(index: FrameIndex, numbers: Collection[int]) -> int:
    """Returns the number of packets, from the start of the video, that these frames need."""
    end: int = max(map(index.packets.item, numbers)) + 1
    # One without a number may be a frame's second field.
    while end < len(index.frame_of) and index.frame_of.item(end) < 0:
        end += 1
    return end


class _Decoded(NamedTuple):
    packet: int
    number: int  # -1 if it is never shown.
    frame: av.VideoFrame | None  # None if the decoder has refused the packet.


class _Run:
    """Follows a decoder from where it began, and tells which of its frames are right.

    A frame is right if a real keyframe came before it, and no packet since then was damaged.
    """

    def __init__(self, video: Video, start: int, decoded: Generator[_Decoded]) -> None:
        self._video = video
        self._decoded = decoded
        self._ahead: deque[_Decoded] = deque()
        self._damaged: list[_Decoded] = []
        self._latest = -1
        self.keyframe: _Decoded | None = None  # The last before the frame that was found.
        if start == 0:
            self.keyframe = _Decoded(packet=0, number=0, frame=None)

    def find(self, number: int) -> av.VideoFrame | None:
        """Returns the frame, unless decoding passes it by or has not met a keyframe."""
        self._take_up_to(number)
        latest_reference = self._video.index.latest_reference.item(number)
        while self._latest < latest_reference:
            if not self._decode_one():
                break
            self._take_up_to(number)
        if not (self.keyframe and self._ahead and self._ahead[0].number == number):
            return None
        found = self._ahead[0]
        for damaged in self._damaged:
            # In an open GOP, the frames that show before a keyframe are no reference for others.
            is_leading = 0 <= damaged.number < self.keyframe.number
            if self.keyframe.packet <= damaged.packet <= found.packet and not is_leading:
                raise BadMedia(f"frame {number} is damaged, or refers to a damaged one")
        return found.frame

    def close(self) -> None:
        self._decoded.close()

    def _decode_one(self) -> bool:
        decoded = next(self._decoded, None)
        if decoded is None:
            return False
        if decoded.frame is None or decoded.frame.is_corrupt:
            self._damaged.append(decoded)
        if decoded.frame is not None:
            self._ahead.append(decoded)
            self._latest = max(self._latest, decoded.number)
        return True

    def _take_up_to(self, number: int) -> None:
        """Drops the frames before this one, and notes the last keyframe up to it."""
        while self._ahead and self._ahead[0].number <= number:
            decoded = self._ahead[0]
            if decoded.frame is not None and is_keyframe(decoded.frame):
                self.keyframe = decoded
            if decoded.number == number:
                return
            self._ahead.popleft()


class Decoder:
    """It goes on from its last frame where that is quicker than seeking.

    Given all the frames that are `wanted`, it skips those that neither are nor lead to any.
    """

    def __init__(self, video: Video, wanted: Collection[int] | None = None) -> None:
        self.video, self._wanted = video, wanted
        self.position = -1  # The number of the last frame.
        self._run: _Run | None = None
        self._has_false_keyframes = False
        index = video.index
        self._packets_end = None
        size = None
        if wanted and index.has_places:
            self._packets_end = _packets_end(index, wanted)
            # Reading ahead of that would miss what was prefetched, and cost another request.
            size = min(index.bytes_up_to(self._packets_end), len(video.content))
        self._file = ContentFile(video.content, size)
        self._as_rgb = RgbConverter(video.index.track)
        self._read_ahead: dict[int, av.Packet] = {}

    def read_ahead(self) -> None:
        """Reads the packets of the wanted frames, if they are few. A failure shows later."""
        if not self._wanted or self._packets_end is None:
            return
        places = range(self.video.index.keyframes.item(min(self._wanted)), self._packets_end)
        if len(places) <= _MOST_READ_AHEAD:
            with contextlib.suppress(BadMedia):
                self._read_ahead = {place: self._packet(place) for place in places}

    def reaches(self, number: int) -> bool:
        """Without seeking."""
        index = self.video.index
        if self._run is None or number < self.position:
            return False
        if number <= self.position + 1 or not len(index.packets) or self._has_false_keyframes:
            return True
        return bool(index.keyframes.item(number) <= index.packets.item(self.position))

    def frame(self, number: int, out: np.ndarray | None = None) -> np.ndarray:
        """Returns RGB pixels, HWC and as stored. They may be `out`, an HWC view of planes."""
        return self.pixels(self.decoded(number), out)

    def decoded(self, number: int) -> av.VideoFrame:
        try:
            with as_bad_media(self._file):
                frame = self._find(number)
        except BadMedia:
            self.close()
            raise
        self.position = number
        return frame

    def pixels(self, frame: av.VideoFrame, out: np.ndarray | None = None) -> np.ndarray:
        to_pixels = self.video.to_pixels
        with as_bad_media():
            return to_pixels(frame) if to_pixels else self._as_rgb(frame, out)

    def close(self) -> None:
        if self._run:
            self._run.close()
        self._run = None
        self.position = -1

    def _find(self, number: int) -> av.VideoFrame:
        if self._run and self.reaches(number) and (frame := self._run.find(number)):
            return frame
        for start in self._starts(number):
            self.close()
            self._run = _Run(self.video, start, self._frames_from(start))
            if frame := self._run.find(number):
                return frame
            self._has_false_keyframes = True
        raise BadMedia(f"it is damaged: frame {number} cannot be decoded")

    def _starts(self, number: int) -> Iterator[int]:
        """Yields the packets to begin at: the flagged keyframe, and then ever earlier ones."""
        keyframes = self.video.index.keyframes
        start: int = keyframes.item(number)
        yield start
        distance = _FIRST_STEP_BACK
        while start > 0:
            earlier = int(keyframes[number - distance]) if distance < number else 0
            distance *= 2
            if earlier < start:
                start = earlier
                yield start

    def _frames_from(self, start: int) -> Generator[_Decoded]:
        is_tagged = len(self.video.index.packets) > 0
        counted = itertools.count()
        with self._packets_from(start) as (codec, packets):
            for place, packet in self._needed(codec, packets, start):
                try:
                    frames = codec.decode(packet)
                except av.FFmpegError:
                    if not is_tagged:
                        raise
                    yield _Decoded(place, self._number_of(place), frame=None)
                    continue
                for frame in frames:
                    if not is_tagged:
                        number = next(counted)
                        yield _Decoded(number, number, frame)
                    elif frame.pts is not None:
                        yield _Decoded(frame.pts, self._number_of(frame.pts), frame)

    def _needed(
        self, codec: Any, packets: Iterator[av.Packet], start: int
    ) -> Iterator[tuple[int, av.Packet | None]]:
        """Numbers the packets up to the last that is wanted. `None` then drains the decoder."""
        index = self.video.index
        wanted = self._wanted if len(index.packets) else None
        last = max(map(index.packets.item, wanted)) if wanted else math.inf
        # HEVC's "non-reference" pictures may still serve a higher temporal layer.
        may_skip = index.track.decoder == "h264"
        place = start
        for packet in packets:
            number = self._number_of(place)
            if place > last and number >= 0:  # One without a number may be a frame's second field.
                break
            if wanted and may_skip:
                codec.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            packet.pts = place
            yield place, packet
            place += 1
        yield place, None

    def _number_of(self, packet: int) -> int:
        frame_of = self.video.index.frame_of
        return frame_of.item(packet) if 0 <= packet < len(frame_of) else -1

    @contextlib.contextmanager
    def _packets_from(self, start: int) -> Iterator[tuple[Any, Iterator[av.Packet]]]:
        index, track = self.video.index, self.video.index.track
        if not len(index.extents):
            with demuxed(self.video.content, self.video.max_pixels) as (container, _):
                stream = container.streams[track.number]
                packets = itertools.islice(packets_of(container, stream), start, None)
                codecs.configure(stream.codec_context, self.video.max_pixels)
                yield stream.codec_context, packets
            return
        with codecs.borrowed(index, self.video.max_pixels) as codec:
            yield codec, map(self._packet, range(len(index.extents))[start : self._packets_end])

    def _packet(self, place: int) -> av.Packet:
        if place in self._read_ahead:
            return self._read_ahead.pop(place)
        start, stop = self.video.index.extents[place].tolist()
        data = self._file.at(start, stop - start)
        if len(data) < stop - start:
            raise BadMedia("the file is cut off")
        return packet_of(data)
