"""Reads a part of a compressed sound, with exactly the samples that decoding from the start gives.

Timestamps are too rough for that, and a decoder carries state from frame to frame. So the sound is
decoded once, and its index keeps a checksum of each frame. After a seek, frames count only if they
have those checksums. If they never do, as with AC-3's made-up noise, it decodes from the start.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial

import av
import numpy as np

from raydl.errors import BadMedia
from raydl.media import Content, indexes
from raydl.media.sound_track import SoundTrack, check_size, joined, opened_track
from raydl.storage.index_cache import Index

KIND = "sound1"  # The number is the version of the stored form.
_LONGEST_SECONDS = 48 * 3600  # A small file can hold years of silence.
_SECONDS_OF_MARGIN = 1  # An index that stops short of the end cannot tell padding from sound.
_LEAD_IN_SECONDS = (0.25, 2, 8)  # How long before the part decoding begins, in each attempt.
_SECONDS_OF_OVERSHOOT = 2  # A seek may land this much earlier than it was asked to.


@dataclass(frozen=True)
class SoundIndex:
    starts: np.ndarray  # Each frame's first sample, and then the end of the last.
    checksums: np.ndarray
    marks: np.ndarray  # For each frame, what `SoundTrack.frames_from` takes.
    rate: int
    channels: int
    length: int  # Without the padding of the last frame.
    is_whole: bool  # Otherwise the sound goes on after `length`.
    end: int  # The bytes from here on are tags or junk.
    ffmpeg: str  # Another version may round differently.

    def stored(self) -> Index:
        return {name: np.asarray(value) for name, value in vars(self).items()}

    @classmethod
    def from_stored(cls, stored: Index) -> SoundIndex:
        arrays = [stored[field.name] for field in fields(cls)]
        return cls(*(array if array.ndim else array.item() for array in arrays))  # type: ignore[arg-type]

    def serves(self, until: float) -> bool:
        is_long_enough = self.is_whole or self.length / self.rate >= until + _SECONDS_OF_MARGIN
        return is_long_enough and self.ffmpeg == av.ffmpeg_version_info

    def frame_with(self, sample: int) -> int:
        return int(np.searchsorted(self.starts, sample, "right")) - 1


def index_of(content: Content, end: int, until: float) -> SoundIndex:
    """Returns an index of at least the first `until` seconds."""
    if isinstance(content, bytes):
        return scan(content, end, until + _SECONDS_OF_MARGIN)

    def make() -> Index:
        # With twice as much, parts that lie ever later need it built only a few times.
        return scan(content, end, 2 * until + _SECONDS_OF_MARGIN).stored()

    def is_usable(stored: Index) -> bool:
        return SoundIndex.from_stored(stored).serves(until)

    return SoundIndex.from_stored(indexes.cached(KIND, content, make, is_usable))


def scan(content: Content, end: int, until: float) -> SoundIndex:
    with opened_track(content, end) as track:
        index = _scanned(track, end, until)
    if junk_at := track.misleading_junk_at:
        with opened_track(content, junk_at) as track:
            index = _scanned(track, junk_at, until)
    if index.is_whole:
        track.require_whole(index.length / index.rate, math.inf)
    return index


def _scanned(track: SoundTrack, end: int, until: float) -> SoundIndex:
    starts = [0]
    checksums = []
    marks = []
    forms = set()
    is_whole = True
    for frame in track.frames():
        rate = frame.sample_rate
        forms.add((rate, frame.layout.nb_channels, frame.format.name))
        if len(forms) > 1:
            raise BadMedia("its sample rate or channels change in mid-file")
        starts.append(starts[-1] + frame.samples)
        checksums.append(_checksum(frame, frame.samples))
        marks.append(track.mark)
        if starts[-1] > _LONGEST_SECONDS * rate:
            raise BadMedia(f"it lasts more than {_LONGEST_SECONDS // 3600} hours")
        if starts[-1] >= until * rate:
            is_whole = False
            break
    if not forms:
        raise BadMedia("its audio track has no samples")
    rate, channels, _ = forms.pop()
    check_size(0, channels, rate)
    return SoundIndex(
        starts=np.array(starts, np.int64),
        checksums=np.array(checksums, np.uint32),
        marks=np.array(marks, np.int64),
        rate=rate,
        channels=channels,
        length=track.real_length(starts[-1], rate) if is_whole else starts[-1],
        is_whole=is_whole,
        end=end,
        ffmpeg=av.ffmpeg_version_info,
    )


class IndexedSound:
    """It can be used while its track is open."""

    def __init__(self, content: Content, track: SoundTrack, index: SoundIndex) -> None:
        self.rate = index.rate
        self.channels = index.channels
        self.length = index.length
        self._open_again = partial(opened_track, content, index.end)
        self._track = track
        self._index = index

    def values(self, start: int, stop: int) -> np.ndarray:
        """Returns the decoded values, in the shape (channels, samples)."""
        index = self._index
        numbers = range(index.frame_with(start), index.frame_with(stop - 1) + 1)
        frames = self._by_seeking(numbers) or self._from_the_start(numbers)
        skipped = int(index.starts[numbers.start])
        return joined(frames)[:, start - skipped : stop - skipped]

    def _by_seeking(self, numbers: range) -> list[av.AudioFrame] | None:
        index = self._index
        for seconds in _LEAD_IN_SECONDS:
            lead_in = index.frame_with(index.starts[numbers.start] - int(seconds * self.rate))
            if lead_in <= 0:
                break
            overshoot = index.frame_with(_SECONDS_OF_OVERSHOOT * self.rate)
            frames = self._track.frames_from(int(index.marks[lead_in]))
            nearby = itertools.islice(frames, numbers.stop - lead_in + overshoot)
            if found := self._recognized(nearby, numbers):
                return found
        return None

    def _recognized(
        self, frames: Iterator[av.AudioFrame], numbers: range
    ) -> list[av.AudioFrame] | None:
        """Returns the first run of frames that has the checksums of those with these numbers."""
        index = self._index
        *wanted, wanted_last = index.checksums[numbers.start : numbers.stop].tolist()
        expected = deque(wanted)
        last_length = int(index.starts[numbers.stop] - index.starts[numbers.stop - 1])
        latest: deque[av.AudioFrame] = deque(maxlen=len(wanted))
        checksums: deque[int] = deque(maxlen=len(wanted))
        for frame in frames:
            # After a seek, FFmpeg may not know to cut the padding off a file's last frame.
            if checksums == expected and _checksum(frame, last_length) == wanted_last:
                return [*latest, frame]
            latest.append(frame)
            checksums.append(_checksum(frame, frame.samples))
        return None

    def _from_the_start(self, numbers: range) -> list[av.AudioFrame]:
        with self._open_again() as track:
            frames = list(itertools.islice(track.frames(), numbers.start, numbers.stop))
        if len(frames) < len(numbers):
            raise BadMedia("it has become shorter since it was indexed")
        return frames


def _checksum(frame: av.AudioFrame, length: int) -> int:
    """Returns the checksum of a frame's first `length` samples."""
    form = frame.format
    size = min(length, frame.samples) * form.bytes
    if not form.is_planar:
        size *= frame.layout.nb_channels
    checksum = 0
    for plane in frame.planes:
        checksum = zlib.crc32(memoryview(plane)[:size], checksum)
    return checksum
