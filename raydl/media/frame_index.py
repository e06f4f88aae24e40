"""Where each frame of a video lies, and from which keyframe it decodes.

Frame n is the nth that decoding from the start gives. Timestamps tell that order where they can be
trusted, and otherwise the file is decoded once. Nothing is taken from a frame rate or a count.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import PictureType
from av.video.stream import VideoStream

from raydl.errors import BadMedia
from raydl.media import Content, Limits, indexes
from raydl.media.demuxing import ContentFile, demuxed, packets_in
from raydl.media.framing import sample_data
from raydl.storage.index_cache import Index

KIND = "frames2"  # The number is the version of the stored form.
# Each packet of these shows one frame. The others may hide frames, or pack two together.
_ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "mjpeg", "prores"}
_NEEDS_ONLY_EXTRADATA = {*_ONE_FRAME_A_PACKET, "vp8", "mpeg4"}
_LONGEST_PACKET_HEADER = 32
_ARRAYS = ("extents", "packets", "keyframes", "times")
_NO_TIME = -(2**63)
_USUAL_FRAME_RATE = 25


@dataclass(frozen=True)
class Track:
    """What a decoder must be told, so that a clip is read without opening the container."""

    number: int
    decoder: str
    tag: str
    height: int  # As stored.
    width: int
    colorspace: int
    color_range: int
    transfer: int
    reorder_depth: int
    seconds: float
    sound_delay: float  # The seconds from the first frame to the start of the audio track.
    # These turn it upright, in this order.
    transposed: bool
    horizontal: bool
    vertical: bool


@dataclass(frozen=True)
class FrameIndex:
    track: Track
    extradata: bytes
    extents: np.ndarray  # Each packet's start and end in the file. Empty if only FFmpeg finds them.
    packets: np.ndarray  # The packet that each frame comes of. Empty if frames can only be counted.
    # For each frame, the packet at which the container says that decoding may begin.
    keyframes: np.ndarray
    times: np.ndarray  # When each frame is shown, in seconds after the first.

    def __len__(self) -> int:
        return len(self.keyframes)

    @property
    def size(self) -> tuple[int, int]:
        """When upright."""
        height, width = self.track.height, self.track.width
        return (width, height) if self.track.transposed else (height, width)

    @property
    def has_places(self) -> bool:
        """Whether it tells which bytes of the file each frame needs."""
        return len(self.extents) > 0 and len(self.packets) > 0

    def bytes_up_to(self, packet: int) -> int:
        """Returns how much of the file holds the packets before this one."""
        return int(self._furthest_ends[packet - 1])

    @cached_property
    def _furthest_ends(self) -> np.ndarray:
        return np.maximum.accumulate(self.extents[:, 1])

    @cached_property
    def frame_of(self) -> np.ndarray:
        """The frame that each packet gives, or -1."""
        packets = self.packets
        numbers = np.full(max(len(self.extents), packets.max(initial=-1) + 1), -1)
        numbers[packets] = np.arange(len(packets))
        return numbers

    @cached_property
    def latest_reference(self) -> np.ndarray:
        """For each frame, the last frame that is decoded before it, and that it may refer to."""
        if not len(self.packets):
            return np.arange(len(self))
        return np.maximum.accumulate(self.frame_of)[self.packets]

    def stored(self) -> Index:
        track = np.frombuffer(json.dumps(asdict(self.track)).encode(), np.uint8)
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return {**arrays, "track": track, "extradata": np.frombuffer(self.extradata, np.uint8)}

    @classmethod
    def from_stored(cls, stored: Index) -> FrameIndex:
        track = Track(**json.loads(stored["track"].tobytes()))
        arrays = (stored[name] for name in _ARRAYS)
        return cls(track, stored["extradata"].tobytes(), *arrays)


def index_of(content: Content, limits: Limits) -> FrameIndex:
    if isinstance(content, bytes):
        return scan(content, limits)
    stored = indexes.cached(KIND, content, lambda: scan(content, limits).stored())
    index = FrameIndex.from_stored(stored)
    limits.check(index.track.height * index.track.width, index.track.seconds)
    return index


def scan(content: Content, limits: Limits) -> FrameIndex:
    with demuxed(content, limits.pixels) as (container, file):
        stream = _video_stream(container)
        codec, form = stream.codec_context, container.format.name.partition(",")[0]
        if not codec.width:
            raise BadMedia(f"its frame size is unknown, or more than max_pixels={limits.pixels:,}")
        limits.check(codec.width * codec.height, (container.duration or 0) / av.time_base)
        is_direct = codec.codec.canonical_name in _NEEDS_ONLY_EXTRADATA
        is_timed = codec.codec.canonical_name in _ONE_FRAME_A_PACKET
        if form == "mov":  # Its tables say all, so the samples themselves are not read.
            file.blank = sample_data(content)
        packets = _Packets(stream, file, form, limits)
        first = packets.read(container)
        order = packets.by_time() if is_timed and form in ("mov", "matroska") else None
        extradata, depth = codec.extradata or b"", codec.reorder_depth
        sound_start = _sound_start(container)
    if first is not None and not is_keyframe(first):
        order = None  # The decoder drops frames until it has a whole picture.
    if order is None or first is None:
        with demuxed(content, limits.pixels) as (container, _):
            frames = _decoded(container, container.streams[packets.number], limits)
            first = next(frames, None)
            if first is None:
                raise BadMedia("its video track has no frames")
            if order is None or not is_keyframe(first):
                order = np.array([_tag(first), *map(_tag, frames)])
                depth = _video_stream(container).codec_context.reorder_depth
    times = packets.times_of(order)
    transposed, horizontal, vertical = _orientation(first)
    track = Track(
        number=packets.number,
        decoder=packets.decoder,
        tag=packets.tag,
        height=first.height,
        width=first.width,
        colorspace=first.colorspace,
        color_range=first.color_range,
        transfer=first.color_trc,
        reorder_depth=depth,
        seconds=packets.seconds,
        sound_delay=0.0 if sound_start is None else sound_start - float(times[0]),
        transposed=transposed,
        horizontal=horizontal,
        vertical=vertical,
    )
    times -= times[0]
    extents = np.array(packets.extents if is_direct and packets.are_located else [], np.int64)
    if order.min() < 0 or len(np.unique(order)) < len(order):
        return FrameIndex(track, extradata, extents, order[:0], np.zeros_like(order), times)
    return FrameIndex(track, extradata, extents, order, packets.keyframes_of(order), times)


def is_keyframe(frame: av.VideoFrame) -> bool:
    """Whether the decoder agrees that neither this frame nor later ones need any earlier frame.

    Containers also flag the recovery points of intra refresh, and some flag every packet.
    """
    return frame.key_frame and frame.pict_type == PictureType.I


def packets_of(container: InputContainer, stream: Any) -> Iterator[av.Packet]:
    """AVI has an empty one for each frame that was dropped in recording."""
    return (packet for packet in packets_in(container, stream) if packet.size)


class _Packets:
    """All those of a video track, in the order of decoding."""

    def __init__(self, stream: VideoStream, file: ContentFile, form: str, limits: Limits) -> None:
        self._stream, self._file, self._form, self._limits = stream, file, form, limits
        codec = stream.codec_context
        self.number, self.decoder, self.tag = stream.index, codec.name, codec.codec_tag
        self.extents: list[tuple[int, int]] = []
        self.are_located = form in ("mov", "matroska", "avi")
        self.seconds = 0.0
        self._time_base = float(stream.time_base or 0)
        self._frame_rate = float(stream.guessed_rate or _USUAL_FRAME_RATE)
        self._times: list[int] = []
        self._decoding_times: list[int] = []
        self._keys: list[int] = []
        self._hidden: list[int] = []  # By an edit list.

    def read(self, container: InputContainer) -> av.VideoFrame | None:
        """Gives the first frame, if the first packet is enough for that."""
        stream, first = self._stream, None
        for number, packet in enumerate(packets_of(container, stream)):
            if packet.is_corrupt and self._form != "mpegts":
                raise BadMedia(f"the file is cut off or damaged at packet {number}")
            self._times.append(_NO_TIME if packet.pts is None else packet.pts)
            self._decoding_times.append(_NO_TIME if packet.dts is None else packet.dts)
            self._keys += [number] * packet.is_keyframe
            self._hidden += [number] * packet.is_discard
            if self.are_located:
                self._locate(packet)
            if not number and packet.is_keyframe:
                stream.codec_context.thread_count = 1
                first = next(iter(packet.decode() or stream.codec_context.decode(None)), None)
        if self._form == "mov":
            self._read_table()
        times = [time for time in self._times if time != _NO_TIME] or [0]
        self.seconds = float((max(times) - min(times)) * (stream.time_base or 0))
        self._limits.check(0, self.seconds)
        return first

    def by_time(self) -> np.ndarray | None:
        """The packets in the order of their frames, unless a decoder might drop some of them."""
        times = np.array(self._times, np.int64)
        shown = np.delete(np.arange(len(times)), self._hidden)
        if not len(shown) or self._keys[:1] != [0] or times.min() == _NO_TIME:
            return None
        if times[shown].min() < times[0] or len(np.unique(times[shown])) < len(shown):
            return None
        return shown[np.argsort(times[shown])]

    def times_of(self, order: np.ndarray) -> np.ndarray:
        """Returns the time of each frame in seconds, on the container's clock."""
        for stamps in (self._times, self._decoding_times):
            if order.min() >= 0 and _NO_TIME not in stamps:
                return np.sort(np.take(stamps, order)) * self._time_base
        first = min((time for time in self._times if time != _NO_TIME), default=0)
        return first * self._time_base + np.arange(len(order)) / self._frame_rate

    def keyframes_of(self, order: np.ndarray) -> np.ndarray:
        keys = np.union1d([0], self._keys).astype(np.int64)
        places = np.searchsorted(keys, order, "right") - 1
        number_of = np.full(max(keys.max(), order.max()) + 1, -1)
        number_of[order] = np.arange(len(order))
        # In an open GOP, the frames that show before their keyframe refer to the GOP before.
        places -= np.arange(len(order)) < number_of[keys[places]]
        return keys[places.clip(0)]

    def _locate(self, packet: av.Packet) -> None:
        at = packet.pos
        if at is not None and self._form != "mov":  # Its position may be that of its header.
            stored = self._file.at(at, packet.size + _LONGEST_PACKET_HEADER)
            at = at + found if (found := stored.find(bytes(packet))) >= 0 else None
        if at is None or packet.has_sidedata("new_extradata"):
            self.are_located = False
        else:
            self.extents.append((at, at + packet.size))

    def _read_table(self) -> None:
        """A parser that was given blanked samples cannot tell the keyframes."""
        entries = [entry for entry in self._stream.index_entries if entry.size]
        if self._times and len(entries) != len(self._times):
            raise BadMedia(
                f"the file is cut off: it has {len(self._times)} of {len(entries)} frames"
            )
        self._keys = [number for number, entry in enumerate(entries) if entry.is_keyframe]


def _video_stream(container: InputContainer) -> VideoStream:
    """The first that is no cover picture."""
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            if stream.codec_context is None:
                raise BadMedia("PyAV has no decoder for its video track")
            return stream
    raise BadMedia("it has no video track")


def _decoded(container: InputContainer, stream: Any, limits: Limits) -> Iterator[av.VideoFrame]:
    codec = stream.codec_context
    codec.thread_count, codec.options = 1, {"max_pixels": str(limits.pixels)}
    has_begun = False
    for packet in _numbered(packets_of(container, stream)):
        try:
            frames = codec.decode(packet)
        except av.InvalidDataError:
            if has_begun:
                raise
            continue  # A recording of a broadcast begins anywhere.
        has_begun = has_begun or bool(frames)
        yield from frames
    yield from codec.decode(None)


def _sound_start(container: InputContainer) -> float | None:
    """Returns the time of the first audio sample, on the container's clock."""
    if not container.streams.audio:
        return None
    stream = container.streams.audio[0]
    return float((stream.start_time or 0) * (stream.time_base or 0))


def _numbered(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """A frame keeps the timestamp of its packet, and so tells which it came of."""
    for number, packet in enumerate(packets):
        packet.pts = number
        yield packet


def _tag(frame: av.VideoFrame) -> int:
    return -1 if frame.pts is None else frame.pts


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    return (False, a < 0, d < 0) if abs(a) >= abs(b) else (True, c < 0, b < 0)
