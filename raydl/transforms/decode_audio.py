import math
from typing import Any

import numpy as np

from raydl import media
from raydl.core import arguments, schema, tree
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, BadMedia
from raydl.imaging import encoded
from raydl.transforms.base import BuiltInTransform, Field
from raydl.transforms.media import Start, content_of, require_a_file


class DecodeAudio(BuiltInTransform):
    """Audio files, or the sound of videos, to float32 samples. Needs `raydl[video]`.

    It also takes Hugging Face's audio columns, decoded or not.

    Args:
        sample_rate: Resample to this. By default each file keeps its own.
        mono: True gives the mean of the channels, with shape (samples,). False gives (channels,
            samples).
        seconds: Keep exactly this much. A sound that ends sooner is padded with silence.
        start: Where that part begins: "random", "center", a time in seconds, or a field with one.
        max_seconds: A sound of which more would have to be decoded is a bad sample.

    Example:
        transform, collator = [T.DecodeAudio(sample_rate=16_000)], {"audio": collate.Padded()}
    """

    _random = "sounds"
    _makes_pictures = False

    def __init__(
        self,
        field: Field = "audio",
        sample_rate: int | None = None,
        mono: bool = True,
        seconds: float | None = None,
        *,
        start: str | float = 0,
        max_seconds: float = media.MAX_AUDIO_SECONDS,
    ) -> None:
        media.require_pyav("DecodeAudio")
        self.field = Fields(field)
        self.sample_rate = arguments.optional_integer("sample_rate", sample_rate, 1)
        self.mono = arguments.flag("mono", mono)
        self._limits = media.Limits(seconds=arguments.number("max_seconds", max_seconds, 0))
        most = self._limits.seconds
        self.seconds = None if seconds is None else arguments.number("seconds", seconds, 1e-3, most)
        self.start = Start(start, is_whole=False)
        if self.start.needs_length and seconds is None:
            raise ArgumentError(f"start={start!r} needs seconds, the length of the part to keep.")

    def _check(self, fields: Schema) -> Schema:
        def decoded(_: Path, part: Tree) -> Tree:
            if tree.is_branch(part) and isinstance(part, list):
                return [decoded(_, each) for each in part]
            if not _is_decoded(part):
                require_a_file(encoded.unwrapped(part))
            return schema.Array("float32", (None,) if self.mono else (None, None))

        self.start.check(fields)
        return self.field.replace(fields, decoded)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        def decoded(_: Path, part: Tree) -> Tree:
            if tree.is_branch(part) and isinstance(part, list):
                return [decoded(_, each) for each in part]
            return self._decoded(part, sample, Draws(key, number, "sound"))

        return self.field.replace(sample, decoded)

    def _decoded(self, value: Any, sample: Sample, draws: Draws) -> np.ndarray:
        from raydl.media import audio

        start = None if self.start.needs_length else self.start.given(sample)
        if hasattr(value, "get_all_samples"):  # torchcodec's decoder, as Hugging Face gives it.
            found = value.get_all_samples()
            value = {"array": found.data, "sampling_rate": found.sample_rate}
        if _is_decoded(value):
            samples = audio.as_floats(np.atleast_2d(np.asarray(value["array"])))
            rate = arguments.integer("sampling_rate", value["sampling_rate"], 1)
        else:
            until = math.inf if start is None or self.seconds is None else start + self.seconds
            samples, rate = audio.decode(content_of(encoded.unwrapped(value)), self._limits, until)

        length = samples.shape[1] if self.seconds is None else round(self.seconds * rate)
        if start is None:
            first = self.start.chosen(samples.shape[1] - length, draws)
        elif (first := round(start * rate)) >= max(samples.shape[1], 1):
            raise BadMedia(f"it ends at {samples.shape[1] / rate:.2f} s, before start={start:g}")
        samples = samples[:, first : first + length]
        if self.mono and len(samples) > 1:
            samples = samples.mean(axis=0, keepdims=True)
        samples = audio.resampled(samples, rate, self.sample_rate or rate)
        if self.seconds is not None:
            length = round(self.seconds * (self.sample_rate or rate))
            samples = np.pad(samples[:, :length], ((0, 0), (0, max(length - samples.shape[1], 0))))
        return samples[0] if self.mono else samples


def _is_decoded(value: object) -> bool:
    return isinstance(value, dict) and value.keys() >= {"array", "sampling_rate"}
