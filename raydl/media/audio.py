"""Decodes sound to float32 samples of shape (channels, length)."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import av
import numpy as np

from raydl.errors import BadMedia
from raydl.media import Content, Limits, sound_index
from raydl.media.demuxing import ContentFile, as_bad_media
from raydl.media.flac import Flac
from raydl.media.framing import end_of_sound
from raydl.media.pcm import Pcm
from raydl.media.sound_arrays import as_floats
from raydl.media.sound_index import IndexedSound
from raydl.media.sound_track import MOST_VALUES, SoundTrack, check_size, joined, opened_track
from raydl.media.wav import Wav

_SMALL_FILE = 256 << 10  # One request for all of it is quicker than several for its parts.
# A shorter sound, or a part that begins earlier, is decoded from the start without an index.
_SECONDS_WORTH_AN_INDEX = 60
_START_WORTH_AN_INDEX = 5


class Needed(NamedTuple):
    """The seconds of a sound that will be taken."""

    start: float = 0  # Infinite if it depends on the sound's length.
    stop: float = math.inf


class Sound(NamedTuple):
    """A sound whose parts can be taken. If its file can seek, they are read only then."""

    length: int  # It may stop short, after all that is needed.
    rate: int
    part: Callable[[int, int], np.ndarray]  # From a start to a stop, which may lie past the end.

    @classmethod
    def of_samples(cls, samples: np.ndarray, rate: int) -> Sound:
        return cls(samples.shape[1], rate, lambda start, stop: samples[:, start:stop])


@contextlib.contextmanager
def open_sound(content: Content, limits: Limits, needed: Needed) -> Iterator[Sound]:
    if not _is_worth_reading_in_parts(content):
        content = bytes(content)
    file = ContentFile(content)
    with as_bad_media(file):
        if wav := Wav.of(file, needed.stop):
            yield _read_in_parts(wav, wav.values, limits)
        elif flac := Flac.of(file):
            yield _read_in_parts(flac, partial(_flac_values, flac, file, limits), limits)
        else:
            with _opened_by_ffmpeg(file, limits, needed) as sound:
                yield sound


def _is_worth_reading_in_parts(content: Content) -> bool:
    if isinstance(content, bytes) or len(content) <= _SMALL_FILE:
        return False
    return content.file.store.has_ranges(content.file.path)


def _read_in_parts(
    sound: Wav | Flac | Pcm | IndexedSound, values: Callable[[int, int], np.ndarray], limits: Limits
) -> Sound:
    def part(start: int, stop: int) -> np.ndarray:
        stop = min(stop, sound.length)
        if start >= stop:
            return np.zeros((sound.channels, 0), np.float32)
        limits.check(0, (stop - start - 0.5) / sound.rate)  # Its length may have been rounded up.
        check_size(stop - start, sound.channels, sound.rate)
        return as_floats(values(start, stop))

    return Sound(sound.length, sound.rate, part)


def _flac_values(
    flac: Flac, file: ContentFile, limits: Limits, start: int, stop: int
) -> np.ndarray:
    """FFmpeg has the last word on damage. It drops bad frames, so it must count them all."""
    values = flac.values(start, stop)
    if values is not None:
        return values
    with _opened_by_ffmpeg(file, limits, Needed(start=math.inf)) as sound:
        return sound.part(start, stop)


@contextlib.contextmanager
def _opened_by_ffmpeg(file: ContentFile, limits: Limits, needed: Needed) -> Iterator[Sound]:
    content = file.content
    head = file.at(0, 3)
    if file.error:  # Trying again would only double the wait.
        raise file.error
    end = end_of_sound(content, head)
    with contextlib.ExitStack() as stack:
        track = stack.enter_context(opened_track(content, end))
        seekable: Pcm | IndexedSound | None = None
        if needed != Needed() and Pcm.may_be_in(track.container):
            seekable = Pcm.of(content, track.container)
            if seekable is None:  # Looking has moved it from the start.
                track = stack.enter_context(opened_track(content, end))
        if seekable is None and _needs_an_index(content, track, limits, needed):
            seekable = _indexed(content, end, track, needed)
        if seekable is None:
            yield _decoded_from_the_start(content, track, limits, needed.stop)
        else:
            yield _read_in_parts(seekable, seekable.values, limits)


def _needs_an_index(content: Content, track: SoundTrack, limits: Limits, needed: Needed) -> bool:
    if needed.start == 0:
        return False
    seconds = track.rough_seconds
    if min(needed.stop, seconds) > limits.seconds:  # That much may not be held.
        return True
    can_be_cached = not isinstance(content, bytes) and bool(content.file.modified)
    is_short = 0 < seconds <= _SECONDS_WORTH_AN_INDEX
    return can_be_cached and not is_short and needed.start > _START_WORTH_AN_INDEX


def _indexed(content: Content, end: int, track: SoundTrack, needed: Needed) -> IndexedSound | None:
    try:
        return IndexedSound(content, track, sound_index.index_of(content, end, needed.stop))
    except BadMedia:
        if needed.stop == math.inf:
            raise
        return None  # The damage may lie after the part.


def _decoded_from_the_start(
    content: Content, track: SoundTrack, limits: Limits, until: float
) -> Sound:
    whole = track.read(limits, until)
    if junk_at := track.misleading_junk_at:
        with opened_track(content, junk_at) as track:
            whole = track.read(limits, until)
    track.require_whole(whole.samples / whole.sample_rate, until)
    return Sound.of_samples(as_floats(joined([whole])), whole.sample_rate)


def resampled(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate or not samples.size:
        return samples
    if samples.size * new_rate // rate > MOST_VALUES:
        raise BadMedia(f"at {new_rate:,} Hz it would have more than {MOST_VALUES:,} values")
    length = -(-samples.shape[1] * new_rate // rate)
    out = np.zeros((len(samples), length), np.float32)
    for channel, row in zip(samples, out, strict=True):
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(channel[None]), "fltp", "mono")
        frame.sample_rate, resampler = rate, av.AudioResampler("fltp", "mono", new_rate)
        parts = [
            each.to_ndarray()[0] for given in (frame, None) for each in resampler.resample(given)
        ]
        values = np.concatenate([row[:0], *parts])[:length]
        row[: len(values)] = values
    return out
