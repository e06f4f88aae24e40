"""Decodes sound to float32 samples of shape (channels, length)."""

import math

import av
import numpy as np

from raydl.errors import BadMedia
from raydl.media import Content, Limits
from raydl.media.demuxing import ContentFile, demuxed

_HIGHEST_RATE = 768_000
_MOST_VALUES = 1 << 30
_LONGEST_MP3_FRAME = 1441
_SECONDS_MISSING = 0.1  # A header may count the encoder's delay and padding.


def decode(content: Content, limits: Limits, until: float = math.inf) -> tuple[np.ndarray, int]:
    """At least the first `until` seconds, and the sample rate."""
    with demuxed(content) as (container, file):
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise BadMedia("it has no audio track")
        stream = container.streams.audio[0]
        stream.codec_context.thread_count = 1
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        is_counted = container.format.name == "flac"
        limits.check(0, min(stated, until))
        fifo, rate, seconds = av.AudioFifo(), 0, 0.0
        for packet in container.demux(stream):
            if not rate and container.format.name == "mp3":
                is_counted = _has_frame_count(file, packet.pos or 0)
            for frame in packet.decode():
                frame.pts, rate = None, rate or frame.sample_rate
                try:
                    fifo.write(frame)
                except ValueError:
                    raise BadMedia("its sample rate or channels change in mid-file") from None
            seconds = fifo.samples / rate if rate else 0
            if seconds >= until:
                break
            limits.check(0, seconds)
            if rate > _HIGHEST_RATE or (
                rate and fifo.samples * fifo.layout.nb_channels > _MOST_VALUES
            ):
                raise BadMedia(f"it has more than {_MOST_VALUES:,} values, or {_HIGHEST_RATE:,} Hz")
        # AAC fills up its last frame, and only the container knows how much of that is real.
        is_padded = (
            container.format.name.startswith("mov") and 0 < seconds - stated < _SECONDS_MISSING
        )
        whole = fifo.read(round(stated * rate) if is_padded else 0)
    if whole is None:
        raise BadMedia("its audio track has no samples")
    if is_counted and seconds < min(stated - _SECONDS_MISSING, until):
        raise BadMedia(f"the file is cut off: it has {seconds:.1f} of {stated:.1f} seconds")
    values = whole.to_ndarray()
    planes = values if whole.format.is_planar else values.reshape(whole.samples, -1).T
    return as_floats(planes), rate


def as_floats(values: np.ndarray) -> np.ndarray:
    """Integers are scaled so that their range is -1 to 1."""
    floats = values.astype(np.float32, order="C")
    if values.dtype.kind in "iu":
        floats *= 0.5 ** (8 * values.itemsize - 1)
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
