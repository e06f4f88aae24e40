"""Decodes a file's first audio track with FFmpeg, to exactly the samples that were encoded.

Codecs fill up their last frame, and taggers append to files. Neither is part of the sound.
"""

import itertools
import struct
from collections.abc import Iterator

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

from raydl.errors import BadMedia
from raydl.media import Limits
from raydl.media.demuxing import ContentFile, packets_in
from raydl.media.framing import ID3V1_SIZE

HIGHEST_RATE = 768_000
MOST_VALUES = 1 << 30
_LONGEST_MP3_FRAME = 1441
_LONGEST_VORBIS_BLOCK = 8192
_SECONDS_OF_PADDING = 0.1  # A header may count the encoder's delay and padding.
_EXACTLY_COUNTED = ("flac", "nistsphere", "au", "wv", "tta")
_ALAC_BITS = slice(17, 18)
_SKIPPED_SAMPLES = struct.Struct("<II")  # At the start and at the end of a packet.


def check_size(length: int, channels: int, rate: int) -> None:
    if rate > HIGHEST_RATE or length * channels > MOST_VALUES:
        raise BadMedia(f"it has more than {MOST_VALUES:,} values, or {HIGHEST_RATE:,} Hz")


class SoundTrack:
    """The first audio track of an open container. It can be read once."""

    def __init__(self, container: InputContainer, file: ContentFile) -> None:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadMedia("it has no audio track")
        self._container = container
        self._file = file
        self._stream = container.streams.audio[0]
        self._format = container.format.name.partition(",")[0]
        self._codec = self._stream.codec_context.codec.canonical_name
        self._stated_seconds = float((self._stream.duration or 0) * (self._stream.time_base or 0))
        self._has_xing_header = False
        self._last_padding = 0
        self._junk_at: int | None = None  # The first of the latest packets that hold no frame.
        _refuse_what_decodes_to_noise(self._stream, self._format)

    @property
    def misleading_junk_at(self) -> int | None:
        """Where the padding after an MP3's frames begins, if that may have changed its length.

        FFmpeg ignores the Xing header of a file that is much longer than that header says.
        """
        return self._junk_at if self._has_xing_header else None

    def read(self, limits: Limits, until: float) -> av.AudioFrame:
        """Returns at least the first `until` seconds, as one frame."""
        limits.check(0, min(self._stated_seconds, until))
        fifo = _gathered(self._frames(), limits, until)
        length = self._real_length(fifo.samples, fifo.sample_rate)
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

    def _real_length(self, decoded: int, rate: int) -> int:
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

    def _frames(self) -> Iterator[av.AudioFrame]:
        decoder = self._stream.codec_context
        decoder.thread_count = 1
        if self._codec == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        packets = packets_in(self._container, self._stream)
        if self._format == "mp3":
            return self._mp3_frames(packets)
        if self._format == "caf" or self._is_ogg_vorbis:
            packets = self._with_the_last_frame_whole(packets)
        return itertools.chain.from_iterable(map(decoder.decode, packets))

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
        """FFmpeg miscounts the padding of these formats, so `_real_length` cuts it off instead."""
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
