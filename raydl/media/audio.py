"""Decodes sound to float32 samples of shape (channels, length)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np

from raydl.errors import BadMedia
from raydl.media import Content, Limits
from raydl.media.demuxing import demuxed
from raydl.media.framing import without_trailing_tags
from raydl.media.sound_track import MOST_VALUES, SoundTrack
from raydl.media.wav import Wav

_MOST_CHANNELS = 64
_SMALL_FILE = 256 << 10  # One request for all of it is quicker than several for its parts.


class Sound(NamedTuple):
    """A sound whose parts can be taken. Those of a WAV file are read only then."""

    length: int
    rate: int
    part: Callable[[int, int], np.ndarray]  # From a start to a stop, which may lie past the end.

    @classmethod
    def of_samples(cls, samples: np.ndarray, rate: int) -> Sound:
        return cls(samples.shape[1], rate, lambda start, stop: samples[:, start:stop])


def open_sound(content: Content, limits: Limits, until: float = math.inf) -> Sound:
    """Returns at least the first `until` seconds of a file."""
    if len(content) <= _SMALL_FILE:
        content = bytes(content)
    wav = Wav.of(content, limits, until)
    if wav is None:
        return Sound.of_samples(*_decoded(content, limits, until))
    return Sound(wav.length, wav.rate, lambda start, stop: as_floats(wav.values(start, stop)))


def _decoded(content: Content, limits: Limits, until: float) -> tuple[np.ndarray, int]:
    content = without_trailing_tags(content)
    track, whole = _first_track(content, limits, until)
    if track.misleading_junk_at:
        track, whole = _first_track(content[: track.misleading_junk_at], limits, until)
    track.require_whole(whole.samples / whole.sample_rate, until)
    values = whole.to_ndarray()
    planes = values if whole.format.is_planar else values.reshape(whole.samples, -1).T
    return as_floats(planes), whole.sample_rate


def _first_track(
    content: Content, limits: Limits, until: float
) -> tuple[SoundTrack, av.AudioFrame]:
    with demuxed(content) as (container, file):
        track = SoundTrack(container, file)
        return track, track.read(limits, until)


def from_array(array: object) -> np.ndarray:
    """Converts samples that another library has decoded, with the channels on either axis."""
    values = _channels_first(np.asarray(array))
    if values.dtype.kind not in "iuf":
        raise BadMedia(f"its array holds {values.dtype}, not the samples of a sound")
    if values.dtype.kind in "iu" and values.itemsize > 2 and values.any():
        # Python's lists and Arrow's columns widen integers without scaling them.
        fits_16_bits = values.min() >= -(2**15) and values.max() < 2**16
        if values.itemsize > 4 or fits_16_bits:
            raise BadMedia(
                f"its array holds {values.dtype} values from {values.min()} to {values.max()}, "
                "whose full scale is unknown. Give int16 samples, or floats from -1 to 1"
            )
    return as_floats(values)


def _channels_first(values: np.ndarray) -> np.ndarray:
    """soundfile and SciPy put the channels last; Hugging Face, librosa and torch put them first."""
    if values.ndim == 1:
        return values[None]
    if values.ndim == 2:
        if not values.size:
            return values.reshape(max(*values.shape, 1), 0)
        channels, length = sorted(values.shape)
        if channels == 1 or channels <= _MOST_CHANNELS < length:
            return values if len(values) == channels else values.T
    raise BadMedia(
        f"its array has shape {values.shape}. A sound has one axis, or else one of at most "
        f"{_MOST_CHANNELS} channels and a longer one of samples"
    )


def as_floats(values: np.ndarray) -> np.ndarray:
    """Integers are scaled so that their range is -1 to 1."""
    scale = 0.5 ** (8 * values.itemsize - 1) if values.dtype.kind in "iu" else 1
    floats = np.multiply(values, scale, dtype=np.float32, order="C")
    return floats - 1 if values.dtype.kind == "u" else floats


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
