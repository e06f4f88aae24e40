"""Decodes a file's first audio track with FFmpeg, to exactly the samples that were encoded.

Codecs fill up their last frame, and taggers append to files. Neither is part of the sound.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Discard

from raydl.errors import BadMedia
from raydl.media import Content, Limits
from raydl.media.demuxing import ContentFile, demuxed, packets_in
from raydl.media.framing import ID3V1_SIZE

HIGHEST_RATE = 768_000
MOST_VALUES = 1 << 30
FLAC_CHECKS = {"err_detect": "crccheck+explode"}
# In these, a demuxer finds the next frame from any byte, but no time without reading up to it.
_SOUGHT_BY_BYTE = ("mp3", "aac", "ac3", "eac3", "flac", "wv", "mpeg", "mpegts")
_LONGEST_MP3_FRAME = 1441
_LONGEST_VORBIS_BLOCK = 8192
_SECONDS_OF_PADDING = 0.1  # A header may count the encoder's delay and padding.
_EXACTLY_COUNTED = ("flac", "nistsphere", "au", "wv", "tta")
_WMA_NOISE_PERIOD = 8192  # In samples.
_ALAC_BITS = slice(17, 18)
_SKIPPED_SAMPLES = struct.Struct("<II")  # At the start and at the end of a packet.


def check_size(length: int, channels: int, rate: int) -> None:
    if rate > HIGHEST_RATE or length * channels > MOST_VALUES:
        raise BadMedia(f"it has more than {MOST_VALUES:,} values, or {HIGHEST_RATE:,} Hz")


def joined(frames: Sequence[av.AudioFrame]) -> np.ndarray:
    """Returns the values of some frames, in the shape (channels, samples)."""
    whole: av.AudioFrame | None = frames[0]
    if len(frames) > 1:
        fifo = av.AudioFifo()
        for frame in frames:
            frame.pts = None
            fifo.write(frame)
        whole = fifo.read()
    assert whole is not None
    values = whole.to_ndarray()
    return values if whole.format.is_planar else values.reshape(whole.samples, -1).T


class SoundTrack:
    """The first audio track of an open container. It can be read from its start once."""

    def __init__(self, container: InputContainer, file: ContentFile) -> None:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadMedia("it has no audio track")
        self.container = container
        self._file = file
        self._stream = container.streams.audio[0]
        self._format = container.format.name.partition(",")[0]
        self._codec = self._stream.codec_context.codec.canonical_name
        self._stated_seconds = float((self._stream.duration or 0) * (self._stream.time_base or 0))
        self._has_xing_header = False
        self._last_padding = 0
        self._junk_at: int | None = None  # The first of the latest packets that hold no frame.
        self.mark = 0  # About where the latest frame lies: a byte, or a time in the track's unit.
        _refuse_what_decodes_to_noise(self._stream, self._format)
        self._stream.codec_context.thread_count = 1
        if self._codec == "flac":
            self._stream.codec_context.options = dict(FLAC_CHECKS)
        if self._format == "mov":  # Then the bytes of the other tracks are skipped.
            for stream in container.streams:
                if stream.index != self._stream.index:
                    stream.discard = Discard.all

    @property
    def rough_seconds(self) -> float:
        """How long the file says that it lasts, or 0."""
        return self._stated_seconds or (self.container.duration or 0) / av.time_base

    @property
    def misleading_junk_at(self) -> int | None:
        """Where the padding after an MP3's frames begins, if that may have changed its length.

        FFmpeg ignores the Xing header of a file that is much longer than that header says.
        """
        return self._junk_at if self._has_xing_header else None

    def read(self, limits: Limits, until: float) -> av.AudioFrame:
        """Returns at least the first `until` seconds, as one frame."""
        limits.check(0, min(self._stated_seconds, until))
        fifo = _gathered(self.frames(), limits, until)
        length = self.real_length(fifo.samples, fifo.sample_rate)
        whole = fifo.read(length) if length > 0 else None
        if whole is None:
            raise BadMedia("its audio track has no samples")
        return whole

    def require_whole(self, seconds: float, until: float) -> None:
        """Raises `BadMedia` if fewer seconds were decoded than the file has counted."""
        if self._format in _EXACTLY_COUNTED:
            slack = 1 / HIGHEST_RATE
        elif self._has_xing_header or self._format == "caf" or self._is_ogg_vorbis:
            slack = _SECONDS_OF_PADDING
        else:
            return
        if seconds < min(self._stated_seconds - slack, until):
            raise BadMedia(
                f"the file is cut off or damaged: it has {seconds:.2f} of "
                f"{self._stated_seconds:.2f} seconds"
            )

    @property
    def _is_ogg_vorbis(self) -> bool:
        return self._format == "ogg" and self._codec == "vorbis"

    def real_length(self, decoded: int, rate: int) -> int:
        """Only the container knows how much of the last frame is real."""
        stated = round(self._stated_seconds * rate)
        if self._format in ("mov", "caf"):
            most_padding = _SECONDS_OF_PADDING * rate
        elif self._is_ogg_vorbis and not self._stream.start_time:
            most_padding = _LONGEST_VORBIS_BLOCK
        else:
            most_padding = 0
        if stated and 0 <= decoded - stated < most_padding:
            return stated
        return decoded - self._last_padding

    def frames(self) -> Iterator[av.AudioFrame]:
        """Yields all frames from the start."""
        packets = self._packets()
        if self._format == "mp3":
            return self._mp3_frames(packets)
        return itertools.chain.from_iterable(map(self._stream.codec_context.decode, packets))

    def frames_from(self, mark: int) -> Iterator[av.AudioFrame]:
        """Yields whatever decodes after a seek to a `mark`. Any of it may be wrong."""
        decoder = self._stream.codec_context
        with contextlib.suppress(av.FFmpegError):
            for packet in self._packets_from(mark):
                try:
                    frames = decoder.decode(packet)
                except av.InvalidDataError:
                    continue
                yield from frames

    def _packets_from(self, mark: int) -> Iterator[av.Packet]:
        if self._format in _SOUGHT_BY_BYTE:
            self.container.seek(mark, unsupported_byte_offset=True)
            return self._packets()
        if self._codec in ("wmav1", "wmav2"):
            mark = self._where_noise_restarts(mark)
        if self._format == "mov" or len(self.container.streams) == 1:
            self.container.seek(mark, stream=self._stream)
        else:  # Only the video's keyframes are listed.
            self.container.seek(int(mark * (self._stream.time_base or 0) * av.time_base))
        return itertools.dropwhile(lambda packet: (packet.pts or 0) < mark, self._packets())

    def _where_noise_restarts(self, mark: int) -> int:
        """Returns a time just before the last packet at which a new WMA decoder is in step.

        At low bit rates, the decoder adds noise from a table that it goes round and round.
        """
        first = self._stream.start_time or 0
        samples_a_tick = float(self._stream.time_base or 1) * self._stream.codec_context.sample_rate
        ticks_a_period = _WMA_NOISE_PERIOD / samples_a_tick
        periods = (mark - first) // ticks_a_period
        return first + int(periods * ticks_a_period) - 1  # Timestamps are rounded.

    def _packets(self) -> Iterator[av.Packet]:
        packets = packets_in(self.container, self._stream)
        if self._format == "caf" or self._is_ogg_vorbis:
            packets = self._with_the_last_frame_whole(packets)
        is_by_byte = self._format in _SOUGHT_BY_BYTE
        for packet in packets:
            self.mark = (packet.pos if is_by_byte else packet.pts) or self.mark
            yield packet

    def _mp3_frames(self, packets: Iterator[av.Packet]) -> Iterator[av.AudioFrame]:
        """What is no frame is padding at the file's end, and damage anywhere else."""
        decode = self._stream.codec_context.decode
        first = next(packets)
        self._has_xing_header = _has_xing_header(self._file, first.pos or 0)
        last = first
        for packet in itertools.chain([first], packets):
            try:
                frames = decode(packet)
            except av.InvalidDataError:
                is_a_tag = bytes(packet).startswith((b"ID3", b"TAG"))  # Files were joined here.
                if self._junk_at is None and not is_a_tag:
                    self._junk_at = packet.pos
                continue
            if frames and self._junk_at is not None:
                raise BadMedia(f"it is damaged at byte {self._junk_at:,}")
            if frames and packet.size:
                last = packet
            yield from frames
        end = (last.pos or 0) + last.size
        if self._file.at(end + ID3V1_SIZE, 1):  # FFmpeg drops some junk without a word.
            self._junk_at = end

    def _with_the_last_frame_whole(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """FFmpeg miscounts the padding of these formats, so `real_length` cuts it off instead."""
        for packet, following in itertools.pairwise(itertools.chain(packets, [None])):
            assert packet is not None
            is_last = following is not None and not following.size
            if is_last and packet.has_sidedata("skip_samples"):
                skipped = packet.get_sidedata("skip_samples")
                data = bytearray(skipped)
                at_start, self._last_padding = _SKIPPED_SAMPLES.unpack_from(data)
                _SKIPPED_SAMPLES.pack_into(data, 0, at_start, 0)
                skipped.update(bytes(data))
                packet.set_sidedata(skipped)
            yield packet


@contextlib.contextmanager
def opened_track(content: Content, end: int) -> Iterator[SoundTrack]:
    """Opens the first audio track of a file that ends at the byte `end`."""
    with demuxed(content, size=end) as (container, file):
        yield SoundTrack(container, file)


def _gathered(frames: Iterator[av.AudioFrame], limits: Limits, until: float) -> av.AudioFifo:
    """A frame may last only some milliseconds, so the loop does as little as it can."""
    first = next(frames, None)
    if first is None or not first.sample_rate:
        raise BadMedia("its audio track has no samples")
    rate = first.sample_rate
    channels = first.layout.nb_channels
    check_size(0, channels, rate)
    enough = min(until * rate, limits.seconds * rate + 1, MOST_VALUES // channels + 1)
    fifo = av.AudioFifo()
    length = 0
    for frame in itertools.chain([first], frames):
        frame.pts = None
        try:
            fifo.write(frame)
        except ValueError:
            raise BadMedia("its sample rate or channels change in mid-file") from None
        length += frame.samples
        if length >= enough:
            break
    limits.check(0, min(length / rate, until))
    check_size(length, channels, rate)
    return fifo


def _has_xing_header(file: ContentFile, first_packet: int) -> bool:
    """Without one, an MP3's duration is only a guess from its bit rate."""
    start = max(first_packet - _LONGEST_MP3_FRAME, 0)
    before = file.at(start, first_packet - start)
    return b"Xing\0" in before or b"Info\0" in before


def _refuse_what_decodes_to_noise(stream: AudioStream, format_name: str) -> None:
    """libsndfile writes these, and FFmpeg misreads them without an error."""
    codec = stream.codec_context
    if codec.name.startswith("g726") and (format_name == "au" or codec.codec_tag == "@\0\0\0"):
        raise BadMedia("G.721 and G.723 ADPCM cannot be decoded. Convert the file with soundfile")
    if codec.name == "alac" and (codec.extradata or b"")[_ALAC_BITS] == bytes([32]):
        raise BadMedia("32-bit ALAC cannot be decoded. Convert the file with soundfile")
