"""Reads any part of a FLAC file. It needs no index, as each frame tells its first sample.

FFmpeg can seek in FLAC too, but opening the file and parsing it cost more than decoding a part.
"""

from __future__ import annotations

import bisect
import itertools
from typing import Any, NamedTuple

import av
import numpy as np

from raydl.media.demuxing import ContentFile, packet_of
from raydl.media.sound_track import FLAC_CHECKS, joined

_MARK = b"fLaC"
_STREAM_INFO = slice(8, 42)
_IS_LAST_BLOCK = 0x80
_MOST_BLOCKS = 1000
_FIXED_SYNC, _VARIABLE_SYNC = b"\xff\xf8", b"\xff\xf9"
_LONGEST_HEADER = 16
_WINDOW = 8 << 10
# By their code. A header states the sizes of codes 6 and 7, and code 0 is reserved.
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << n for n in range(8)))
_SIZE_BYTES = {6: 1, 7: 2}
_RATE_BYTES = {12: 1, 13: 2, 14: 2}
_FRAMES_AT_ONCE = 256
_MOST_SYNC_CODES = 2048  # Forged headers could hide any number of frames between two others.


class _Frame(NamedTuple):
    start: int  # In samples.
    stop: int
    position: int  # In bytes.


class Flac:
    """A file whose header has been read. It keeps the frames that its searches have met."""

    def __init__(self, file: ContentFile, info: bytes, first_position: int) -> None:
        packed = int.from_bytes(info[10:18], "big")
        self.rate = packed >> 44
        self.channels = (packed >> 41 & 7) + 1
        self.length = packed & (1 << 36) - 1
        self._file = file
        self._info = info
        self._block_size = int.from_bytes(info[2:4], "big")
        self._first_header = file.at(first_position, _LONGEST_HEADER)
        self._sync = self._first_header[:2]
        self._known = [_Frame(self.length, self.length, file.size)]

    @classmethod
    def of(cls, file: ContentFile) -> Flac | None:
        """Returns `None` unless it is a FLAC file whose frames begin and end as its header says."""
        head = file.at(0, _STREAM_INFO.stop)
        position = _end_of_metadata(file) if head.startswith(_MARK) else None
        if position is None:
            return None
        flac = cls(file, head[_STREAM_INFO], position)
        if not (flac.rate and flac._block_size and flac._sync in (_FIXED_SYNC, _VARIABLE_SYNC)):
            return None
        first = flac._parsed(flac._first_header, position)
        if first is None or first.start != 0 or first.stop > flac.length:
            return None
        flac._known.insert(0, first)
        last = flac._frame_with(flac.length - 1)
        if last is None or last.stop != flac.length or flac._frame_after(last.position, file.size):
            return None
        return flac

    def values(self, start: int, stop: int) -> np.ndarray | None:
        """Returns the stored integers as (channels, samples), or `None` if anything is amiss."""
        codec: Any = av.CodecContext.create("flac", "r")
        codec.extradata = self._info
        codec.thread_count = 1
        codec.options = dict(FLAC_CHECKS)
        edges = [*range(start, stop, _FRAMES_AT_ONCE * self._block_size), stop]
        pieces = []
        for piece_start, piece_stop in itertools.pairwise(edges):
            piece = self._decoded(codec, piece_start, piece_stop)
            if piece is None:
                return None
            pieces.append(piece)
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)

    def _decoded(self, codec: Any, start: int, stop: int) -> np.ndarray | None:
        first = self._frame_with(start)
        last = self._frame_with(stop - 1)
        following = self._frame_with(last.stop) if last else None
        if first is None or following is None:
            return None
        data = self._file.content[first.position : following.position]
        if _count_sync_codes(data) > _MOST_SYNC_CODES:
            return None
        try:
            frames = codec.decode(packet_of(data))  # It takes one frame after another from this.
            values = joined(frames) if frames else np.empty(0)
        except (av.FFmpegError, ValueError):
            return None
        if values.shape != (self.channels, following.start - first.start):
            return None
        return values[:, start - first.start : stop - first.start]

    def _frame_with(self, sample: int) -> _Frame | None:
        """Finds the frame that holds a sample. For the sound's length, it gives the file's end."""
        if sample >= self.length:
            return self._known[-1]
        for attempt in itertools.count():
            place = bisect.bisect_right(self._known, sample, key=lambda frame: frame.start)
            low = self._known[place - 1]
            high = self._known[place]
            if sample < low.stop:
                return low
            share = (sample - self._block_size - low.start) / (high.start - low.start)
            if attempt % 4 == 3:  # Where silence and noise alternate, estimates close in slowly.
                share = 0.5
            found = self._frame_between(low, high, share)
            if found is None or not low.stop <= found.start < high.start:
                break
            self._known.insert(place, found)
        return None

    def _frame_between(self, low: _Frame, high: _Frame, share: float) -> _Frame | None:
        """Returns a frame that lies about this `share` of the way from one to the other."""
        distance = max(int(share * (high.position - low.position)), 0)
        end = high.position
        while (found := self._frame_after(low.position + distance, end)) is None and distance:
            end = low.position + distance + 1
            distance //= 2
        return found

    def _frame_after(self, position: int, end: int) -> _Frame | None:
        for start in range(position + 1, end, _WINDOW):
            length = min(_WINDOW, end - start)
            data = self._file.at(start, length + _LONGEST_HEADER)
            at = -1
            while (at := data.find(self._sync, at + 1, length + 1)) >= 0:
                if frame := self._parsed(data[at : at + _LONGEST_HEADER], start + at):
                    return frame
        return None

    def _parsed(self, header: bytes, position: int) -> _Frame | None:
        """Returns `None` for coded sound that only begins like a header."""
        header = header.ljust(_LONGEST_HEADER, b"\0")
        usual = self._first_header.ljust(_LONGEST_HEADER, b"\0")
        has_other_rate_or_depth = ((header[2] ^ usual[2]) | (header[3] ^ usual[3])) & 0x0F
        ones = 8 - (header[4] ^ 0xFF).bit_length()  # The number is coded as UTF-8 is.
        if has_other_rate_or_depth or ones in (1, 8):
            return None
        end = 4 + max(ones, 1)
        number = header[4] & 0x7F >> ones
        for byte in header[5:end]:
            number = number << 6 | byte & 0x3F

        size_code, rate_code = divmod(header[2], 16)
        size = _BLOCK_SIZES[size_code]
        if count := _SIZE_BYTES.get(size_code):
            size = int.from_bytes(header[end : end + count], "big") + 1
            end += count
        end += _RATE_BYTES.get(rate_code, 0)
        if not 0 < size <= self._block_size or _crc8(header[:end]) != header[end]:
            return None
        start = number * self._block_size if self._sync == _FIXED_SYNC else number
        return _Frame(start, start + size, position)


def _end_of_metadata(file: ContentFile) -> int | None:
    position = len(_MARK)
    for _ in range(_MOST_BLOCKS):
        header = file.at(position, 4)
        if len(header) < 4:
            return None
        position += 4 + int.from_bytes(header[1:], "big")
        if header[0] & _IS_LAST_BLOCK:
            return position
    return None


def _count_sync_codes(data: bytes) -> int:
    values = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero((values[:-1] == 0xFF) & (values[1:] | 1 == 0xF9)))


def _crc8_of_byte(value: int) -> int:
    for _ in range(8):
        value = (value << 1) ^ 0x107 if value & 0x80 else value << 1
    return value


_CRC8 = bytes(map(_crc8_of_byte, range(256)))


def _crc8(data: bytes) -> int:
    value = 0
    for byte in data:
        value = _CRC8[value ^ byte]
    return value
