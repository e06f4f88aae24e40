"""Decodes sound to float32 samples of shape (channels, length)."""

import itertools
import math
import wave
from collections.abc import Iterator
from typing import IO, cast

import av
import numpy as np

from raydl.errors import BadMedia
from raydl.media import Content, Limits
from raydl.media.demuxing import ContentFile, as_bad_media, demuxed

_HIGHEST_RATE = 768_000
_MOST_VALUES = 1 << 30
_LONGEST_MP3_FRAME = 1441
_SECONDS_MISSING = 0.1  # A header may count the encoder's delay and padding.


def decode(content: Content, limits: Limits, until: float = math.inf) -> tuple[np.ndarray, int]:
    """At least the first `until` seconds, and the sample rate."""
    return _plain_wav(content, limits, until) or _decoded(content, limits, until)


def _plain_wav(content: Content, limits: Limits, until: float) -> tuple[np.ndarray, int] | None:
    """If it is a whole 16-bit WAV file. FFmpeg takes 50 times as long, searching it for DTS."""
    file = ContentFile(content)
    try:
        with as_bad_media(file), wave.open(cast(IO[bytes], file), "rb") as sound:
            channels, width, rate, length, *_ = sound.getparams()
            if width != 2 or not rate or not 0 < 2 * channels * length <= len(content):
                return None
            limits.check(0, min(length / rate, until))
            length = math.ceil(min(length, until * rate))
            _check_size(length, channels, rate)
            data = sound.readframes(length)
    except (wave.Error, EOFError, RuntimeError):  # The last is for a chunk that is too long.
        if file.error:
            raise
        return None
    if len(data) != 2 * channels * length:
        return None
    return as_floats(np.frombuffer(data, np.int16).reshape(length, channels).T), rate


def _decoded(content: Content, limits: Limits, until: float) -> tuple[np.ndarray, int]:
    with demuxed(content) as (container, file):
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadMedia("it has no audio track")
        stream, kind = container.streams.audio[0], container.format.name
        stream.codec_context.thread_count = 1
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        limits.check(0, min(stated, until))
        packets = container.demux(stream)
        first = next(packets)
        is_counted = kind == "flac" or (kind == "mp3" and _has_frame_count(file, first.pos or 0))
        frames = itertools.chain.from_iterable(
            map(stream.codec_context.decode, itertools.chain([first], packets))
        )
        fifo = _gathered(frames, limits, until)
        rate, seconds = fifo.sample_rate, fifo.samples / fifo.sample_rate
        # AAC fills up its last frame, and only the container knows how much of that is real.
        is_padded = kind.startswith("mov") and 0 < seconds - stated < _SECONDS_MISSING
        whole = fifo.read(round(stated * rate) if is_padded else 0)
    if whole is None:
        raise BadMedia("its audio track has no samples")
    if is_counted and seconds < min(stated - _SECONDS_MISSING, until):
        raise BadMedia(f"the file is cut off: it has {seconds:.1f} of {stated:.1f} seconds")
    values = whole.to_ndarray()
    planes = values if whole.format.is_planar else values.reshape(whole.samples, -1).T
    return as_floats(planes), rate


def _gathered(frames: Iterator[av.AudioFrame], limits: Limits, until: float) -> av.AudioFifo:
    """A frame may last only some milliseconds, so the loop does as little as it can."""
    first = next(frames, None)
    if first is None or not first.sample_rate:
        raise BadMedia("its audio track has no samples")
    rate, channels = first.sample_rate, first.layout.nb_channels
    _check_size(0, channels, rate)
    enough = min(until * rate, limits.seconds * rate + 1, _MOST_VALUES // channels + 1)
    fifo, length = av.AudioFifo(), 0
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
    _check_size(length, channels, rate)
    return fifo


def _check_size(length: int, channels: int, rate: int) -> None:
    if rate > _HIGHEST_RATE or length * channels > _MOST_VALUES:
        raise BadMedia(f"it has more than {_MOST_VALUES:,} values, or {_HIGHEST_RATE:,} Hz")


def as_floats(values: np.ndarray) -> np.ndarray:
    """Integers are scaled so that their range is -1 to 1."""
    scale = 0.5 ** (8 * values.itemsize - 1) if values.dtype.kind in "iu" else 1
    floats = np.multiply(values, scale, dtype=np.float32, order="C")
    return floats - 1 if values.dtype.kind == "u" else floats


def resampled(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate or not samples.size:
        return samples
    if samples.size * new_rate // rate > _MOST_VALUES:
        raise BadMedia(f"at {new_rate:,} Hz it would have more than {_MOST_VALUES:,} values")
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


def _has_frame_count(file: ContentFile, first_packet: int) -> bool:
    """Without a Xing header, an MP3's duration is only a guess from its bit rate."""
    start = max(first_packet - _LONGEST_MP3_FRAME, 0)
    before = file.at(start, first_packet - start)
    return b"Xing\0" in before or b"Info\0" in before
