"""Reads any part of a 16-bit WAV file. FFmpeg takes 50 times as long, searching it for DTS."""

from __future__ import annotations

import math
import wave
from dataclasses import dataclass
from typing import IO, cast

import numpy as np

from raydl.media import Content
from raydl.media.demuxing import ContentFile

_BYTES_A_VALUE = 2
_RIFF_HEADER = 8


@dataclass(frozen=True)
class Wav:
    """A file whose header has been read."""

    content: Content
    offset: int  # Of the first sample.
    channels: int
    length: int
    rate: int

    @classmethod
    def of(cls, file: ContentFile, until: float) -> Wav | None:
        """Returns its first `until` seconds, if it is a 16-bit WAV file that has all of those."""
        if file.at(0, 4) != b"RIFF":
            return None
        try:
            with wave.open(cast(IO[bytes], file), "rb") as sound:
                header = sound.getparams()
                offset = file.tell()
                riff_end = _RIFF_HEADER + int.from_bytes(file.at(4, 4), "little")
        except (wave.Error, EOFError, RuntimeError):  # The last is for a chunk that is too long.
            return None
        rate = header.framerate
        frame_bytes = _BYTES_A_VALUE * header.nchannels
        fits = 0 < frame_bytes * header.nframes <= file.size
        if header.sampwidth != _BYTES_A_VALUE or not rate or not fits:
            return None

        length = math.ceil(min(header.nframes, until * rate))
        if offset + frame_bytes * length > min(riff_end, file.size):
            return None
        return cls(file.content, offset, header.nchannels, length, rate)

    def values(self, start: int, stop: int) -> np.ndarray:
        """Returns the stored integers, in the shape (channels, samples)."""
        frame_bytes = _BYTES_A_VALUE * self.channels
        first_byte = self.offset + frame_bytes * start
        end_byte = self.offset + frame_bytes * stop
        data = self.content[first_byte:end_byte]
        return np.frombuffer(data, "<i2").reshape(-1, self.channels).T
