"""`DecodeAudio`, and the checks that keep a sound in step with its clip."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raydl import media
from raydl.core import arguments, schema, sound_marks, tree
from raydl.core.columns import Row
from raydl.core.failure import NeedsArgument
from raydl.core.randomness import Draws
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, BadMedia
from raydl.imaging import encoded
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.media import sound_arrays
from raydl.media.sound_arrays import is_decoded
from raydl.transforms.base import BuiltInTransform, FieldNames, step_of
from raydl.transforms.decode_video import DecodeVideo
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.media import (
    Seconds,
    Start,
    content_of,
    decode_each,
    require_a_file,
)
from raydl.transforms.map import Map
from raydl.transforms.rename import Rename

if TYPE_CHECKING:
    from raydl.media.audio import Sound


class DecodeAudio(BuiltInTransform):
    """Audio files, or the sound of videos, to float32 samples. Needs `raydl[video]`.

    Of a long file, only the part to keep is read. It also takes Hugging Face's audio columns,
    decoded or not.

    Args:
        sample_rate: Resample to this. Without it, all sounds of a field must have one rate.
        mono: True gives the mean of the channels, with shape (samples,). False gives (channels,
            samples).
        seconds: Keep exactly this much, or as much as the field of this name says. A sound that
            ends sooner is padded with silence, where the mask of `collate.Padded` is False.
        start: Where that part begins: "random", "center", a time in seconds, or a field with one.
            By default it is 0. A negative time counts from the end. If `DecodeVideo` has cut a clip
            from the same file, the default and "random" mean the clip's first frame.
        allow_negative: A negative time in a field counts from the end too. Otherwise it makes a
            bad sample, since it more often stands for a time that is unknown.
        max_seconds: A sample that keeps more than this is a bad one. Its file may be longer.

    Example:
        transform, collator = [T.DecodeAudio(sample_rate=16_000)], {"audio": collate.Padded()}
    """

    _random = "sounds"
    _makes_images = False

    def __init__(
        self,
        field: FieldNames = "audio",
        sample_rate: int | None = None,
        mono: bool = True,
        seconds: float | str | None = None,
        *,
        start: str | float | None = None,
        allow_negative: bool = False,
        max_seconds: float = media.MAX_AUDIO_SECONDS,
    ) -> None:
        media.require_pyav("DecodeAudio")
        self.field = Fields(field)
        self.sample_rate = arguments.optional_integer("sample_rate", sample_rate, 1)
        self.mono = arguments.flag("mono", mono)
        self._limits = media.Limits(seconds=arguments.number("max_seconds", max_seconds, 0))
        self.seconds = None if seconds is None else Seconds(seconds, self._limits.seconds)
        self.start = Start("start", 0 if start is None else start, "seconds", allow_negative)
        if self.start.needs_length and seconds is None:
            raise ArgumentError(f"start={start!r} needs seconds, the length of the part to keep.")
        self._follows_clips = seconds is not None and start in (None, "random")

    @property
    def _keeps_a_part(self) -> bool:
        return self.seconds is not None or not self.start.is_zero

    def _check(self, fields: Schema) -> Schema:
        def decoded(_: Path, part: Tree) -> Tree:
            if is_no_images(part):  # An empty list, of sounds in this case.
                return part
            if tree.is_branch(part) and isinstance(part, list):
                return tree.rebuild(part, [decoded(_, each) for each in part])
            if not is_decoded(part):
                require_a_file(encoded.unwrapped(part))
            return schema.Array("float32", (None,) if self.mono else (None, None))

        self.start.check(fields)
        if self.seconds is not None:
            self.seconds.check(fields)
        return self.field.replace(fields, decoded)

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        return decode_each(partial(self._decode_all, context=context), samples, self.field, context)

    def _decode_all(self, sample: Sample, key: int, context: TransformContext) -> Sample:
        def decoded(path: Path, part: Tree) -> Tree:
            if isinstance(part, list) and (tree.is_branch(part) or not part):
                return tree.rebuild(part, [decoded(path, each) for each in part])
            seconds = None if self.seconds is None else self.seconds.given(sample)
            draws = Draws(key, context.number, "sound")
            samples, rate = self._part_of(part, sample, seconds, draws)
            if self.sample_rate is None:
                _require_one_rate(context, path, rate)
            return self._converted(samples, rate, seconds)

        return self.field.replace(sample, decoded)

    def _part_of(
        self, value: object, sample: Sample, seconds: float | None, draws: Draws
    ) -> tuple[np.ndarray, int]:
        """Returns the part to keep, as (channels, samples), and its rate."""
        if seconds is None:
            start = self.start.given(sample)
            with self._open(value, start, math.inf) as sound:
                return sound.part(_sample_at(start, sound), sound.length), sound.rate

        clip_start = _start_of_clip(value, sample) if self._follows_clips else None
        if clip_start is not None:
            start = max(clip_start, 0)
        elif self.start.needs_length:
            start = math.inf
        else:
            start = self.start.given(sample)

        with self._open(value, start, start + seconds) as sound:
            count = round(seconds * sound.rate)
            if clip_start is not None:
                first = round(clip_start * sound.rate)
            elif self.start.needs_length:
                first = self.start.chosen(sound.length - count, draws)
            else:
                first = _sample_at(start, sound)
            if first >= 0:
                return sound.part(first, first + count), sound.rate
            delay = min(-first, count)  # The sound track begins after the clip does.
            return np.pad(sound.part(0, count - delay), ((0, 0), (delay, 0))), sound.rate

    def _open(
        self, value: Any, start: float, stop: float
    ) -> contextlib.AbstractContextManager[Sound]:
        from raydl.media import audio

        if start < 0:  # Where that is depends on the sound's length.
            start = stop = math.inf
        if hasattr(value, "get_all_samples"):  # torchcodec's decoder, as Hugging Face gives it.
            found = value.get_all_samples()
            samples = sound_arrays.as_floats(np.asarray(found.data))
            rate = found.sample_rate
        elif is_decoded(value):
            rate = arguments.integer("sampling_rate", value["sampling_rate"], 1)
            samples = sound_arrays.from_array(value["array"])
        else:
            content = content_of(encoded.unwrapped(value))
            return audio.open_sound(content, self._limits, audio.Needed(start, stop))
        return contextlib.nullcontext(audio.Sound.of_samples(samples, rate))

    def _converted(self, samples: np.ndarray, rate: int, seconds: float | None) -> np.ndarray:
        from raydl.media import audio

        new_rate = self.sample_rate or rate
        is_whole = seconds is not None and samples.shape[1] == round(seconds * rate)
        if self.mono and len(samples) > 1:
            samples = samples.mean(axis=0, keepdims=True)
        samples = audio.resampled(samples, rate, new_rate)
        if self.mono:
            samples = samples[0]
        real_length = None
        if seconds is not None:
            length = round(seconds * new_rate)
            if samples.shape[-1] < length and not is_whole:  # Rounding may cost a sample or two.
                real_length = samples.shape[-1]
            samples = sound_marks.padded(samples, length)
        return sound_marks.marked(samples, sound_marks.Mark(new_rate, real_length))


def keeps_a_rate(transform: BuiltInTransform) -> bool:
    """Returns whether it is, or holds, a `DecodeAudio` that does not resample."""
    steps = (transform, *step_of(transform).inner)
    return any(isinstance(step, DecodeAudio) and step.sample_rate is None for step in steps)


def require_clips_before_their_sounds(transforms: Sequence[BuiltInTransform]) -> None:
    """Refuses steps that would put a sound out of step with the clip from the same file.

    A sound can start with its clip only while the clip is cut, but not yet decoded.
    """
    renames = [each for each in transforms if isinstance(each, Rename)]
    copies = [names for rename in renames for names in rename.names.values()]
    for sound_place, sound in enumerate(transforms):
        if not (isinstance(sound, DecodeAudio) and sound._follows_clips):  # noqa: SLF001
            continue
        same_file = [name for names in copies if _takes_any(sound.field, names) for name in names]
        for clip_place, clip in enumerate(transforms):
            if not (isinstance(clip, DecodeVideo) and _takes_any(clip.field, same_file)):
                continue
            if sound.start.is_zero and clip.start.is_zero:
                continue
            has_pixels = any(isinstance(each, Map) for each in transforms[clip_place:sound_place])
            if clip_place > sound_place or has_pixels:
                raise ArgumentError(
                    "The sound would be out of step with the clip from the same file. Put "
                    "DecodeAudio straight after DecodeVideo, or give it a start in seconds."
                )


def _takes_any(field: Fields, names: Sequence[str]) -> bool:
    return any(field.matching((name,)) for name in names)


def _sample_at(seconds: float, sound: Sound) -> int:
    number = round(seconds * sound.rate)
    if seconds < 0:
        return max(sound.length + min(number, -1), 0)
    if number >= max(sound.length, 1):
        raise BadMedia(f"it ends at {sound.length / sound.rate:.2f} s, before start={seconds:g}")
    return number


def _start_of_clip(value: Any, sample: Sample) -> float | None:
    """If the sample has a clip from this file, returns when that begins in the sound track."""
    from raydl.media.video import Clip

    for _, leaf in tree.leaves(sample):
        if isinstance(leaf, LazyImage) and isinstance(leaf.origin, Clip) and not is_decoded(value):
            video = leaf.origin.video
            if video.content == encoded.unwrapped(value):
                return leaf.origin.start_time - video.index.track.sound_delay
    return None


def _require_one_rate(context: TransformContext, path: Path, rate: int) -> None:
    if context.sample_rates is None:
        return
    field = tree.dotted(tuple(part for part in path if isinstance(part, str)) or path[:1])
    usual = context.sample_rates.setdefault((context.name, field), rate)
    if rate != usual:
        raise NeedsArgument(
            f"has a sound of {rate:,} Hz in field {field!r}, but the source's first has "
            f"{usual:,} Hz. Give DecodeAudio a sample_rate, such as "
            f"sample_rate={max(rate, usual)}, and it resamples them all"
        )
