"""Reads any part of an uncompressed sound, whose samples lie one after another in its file."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
from av.audio.codeccontext import AudioCodecContext
from av.container import InputContainer

from raydl.media import Content
from raydl.media.demuxing import packet_of, packets_in
from raydl.media.sound_track import joined

_FORMATS = ("wav", "w64", "aiff", "au", "caf", "nistsphere")


@dataclass(frozen=True)
class Pcm:
    """It can be used while its container is open."""

    content: Content
    decoder: AudioCodecContext
    offset: int  # Of the first sample.
    frame_bytes: int  # Of one sample of all channels.
    channels: int
    length: int
    rate: int

    @staticmethod
    def may_be_in(container: InputContainer) -> bool:
        codec = container.streams.audio[0].codec_context
        return container.format.name in _FORMATS and codec.name.startswith("pcm_")

    @classmethod
    def of(cls, content: Content, container: InputContainer) -> Pcm | None:
        """Returns `None` unless the samples end just where the stated length says."""
        stream = container.streams.audio[0]
        decoder = stream.codec_context
        length = stream.duration
        first = next(packets_in(container, stream))
        frames = decoder.decode(first) if first.size else []
        if not (frames and length and first.pos):
            return None
        frame_bytes = first.size // frames[0].samples

        container.seek(length - 1, stream=stream)
        last_packets = [each for each in itertools.islice(container.demux(stream), 2) if each.size]
        ends = [(packet.pos or 0) + packet.size for packet in last_packets]
        if ends != [first.pos + length * frame_bytes]:
            return None
        channels = frames[0].layout.nb_channels
        return cls(content, decoder, first.pos, frame_bytes, channels, length, decoder.sample_rate)

    def values(self, start: int, stop: int) -> np.ndarray:
        """Returns the decoded values, in the shape (channels, samples)."""
        first_byte = self.offset + self.frame_bytes * start
        end_byte = self.offset + self.frame_bytes * stop
        return joined(self.decoder.decode(packet_of(self.content[first_byte:end_byte])))
