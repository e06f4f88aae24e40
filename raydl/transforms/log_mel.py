"""`LogMel`, and the checks that a sound has the sample rate that it expects."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raydl.core import arguments, schema, sound_marks, tree
from raydl.core.failure import NeedsArgument
from raydl.core.schema import Leaf, Schema
from raydl.core.sound_marks import Mark, mark_of
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, ArgumentTypeError, BadMedia
from raydl.imaging.labels.bound_field import prefixed
from raydl.imaging.lazy_image import is_no_images
from raydl.media import mel, sound_arrays
from raydl.transforms.base import BuiltInTransform, FieldNames
from raydl.transforms.decode_audio import DecodeAudio
from raydl.transforms.map import Map
from raydl.transforms.rename import Rename

_WHISPER_DECADES = 8  # How far below the loudest value Whisper's features reach.
_USUAL_RATES = (8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)


class LogMel(BuiltInTransform):
    """Sounds to float32 log-mel spectrograms of shape (n_mels, frames), after any channel axis.

    The arguments up to `mel_scale` are those of torchaudio's `MelSpectrogram`, with its defaults.
    A sound that is shorter than a window is padded with silence, and has at least one frame.
    `collate.Padded` pads the frames, and its mask is False at those of appended silence.

    It takes the result of `DecodeAudio`, an array, or a dict of "array" and "sampling_rate". A
    sound that is known to have another rate than `sample_rate` is an error.

    Args:
        log: "natural" is ln(max(mel, floor)). "db" gives decibels, as torchaudio's `AmplitudeToDB`.
            "whisper" is Whisper's clamped and scaled log10. `None` takes no logarithm.
        floor: The least value that the logarithm is taken of.
        top_db: With "db", nothing stays more than this below the sound's loudest value.
        seconds: A shorter sound is padded with silence to this length. A longer one is a bad
            sample, since its transcript would no longer fit it.
        truncation: Cut a longer one to `seconds` instead.
        last_frame: False leaves out the last frame, as Whisper does.

    Example:
        [T.DecodeAudio(sample_rate=16_000), T.LogMel(hop_length=160, n_mels=80, log="db")]
        [T.DecodeAudio(sample_rate=16_000), T.LogMel.whisper()]
    """

    _makes_images = False

    def __init__(
        self,
        sample_rate: int = 16_000,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        n_mels: int = 128,
        window_fn: Callable[..., Any] | None = None,
        power: float = 2.0,
        normalized: bool | str = False,
        wkwargs: Mapping[str, object] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        *,
        norm: str | None = None,
        mel_scale: str = "htk",
        log: str | None = "natural",
        floor: float = 1e-10,
        top_db: float | None = None,
        seconds: float | None = None,
        truncation: bool = False,
        last_frame: bool = True,
        field: FieldNames = "audio",
    ) -> None:
        self.field = Fields(field)
        self.sample_rate = arguments.integer("sample_rate", sample_rate, 2)
        self.n_fft = arguments.integer("n_fft", n_fft, 2)
        self.win_length = arguments.optional_integer("win_length", win_length, 2) or self.n_fft
        if self.win_length > self.n_fft:
            raise ArgumentError(f"win_length is {win_length}, more than n_fft={n_fft}.")
        hop_length = arguments.optional_integer("hop_length", hop_length, 1)
        self.hop_length = hop_length or self.win_length // 2
        self.n_mels = arguments.integer("n_mels", n_mels, 1)
        self.power = arguments.number("power", power, 0.01, 4)
        self.log = arguments.choice("log", log, ("natural", "db", "whisper", None))
        self._floor = arguments.number("floor", floor, 1e-37, 1e37)  # What float32 can hold.
        self._top_db = None if top_db is None else arguments.number("top_db", top_db, 0)
        if top_db is not None and log != "db":
            raise ArgumentError(f'top_db needs log="db", not log={log!r}.')
        self.seconds = None if seconds is None else arguments.number("seconds", seconds, 1e-3, 1e5)
        self._truncation = arguments.flag("truncation", truncation)
        if truncation and seconds is None:
            raise ArgumentError("truncation needs seconds, the length to cut to.")
        self._last_frame = arguments.flag("last_frame", last_frame)
        arguments.choice("pad_mode", pad_mode, mel.PAD_MODES)
        self._spectrogram = mel.MelSpectrogram(
            window=self._window(window_fn, wkwargs, normalized),
            hop=self.hop_length,
            power=self.power,
            bands=self._bands(f_min, f_max, norm, mel_scale),
            zeros=arguments.integer("pad", pad),
            pad_mode=pad_mode if arguments.flag("center", center) else None,
        )

    @classmethod
    def whisper(
        cls,
        n_mels: int = 80,
        *,
        seconds: float | None = 30,
        truncation: bool = False,
        field: FieldNames = "audio",
    ) -> LogMel:
        """Returns the step that gives Whisper's `input_features`, of shape (n_mels, 3000).

        `large-v3` and `turbo` take `n_mels=128`. With `seconds=None`, nothing is padded.
        """
        return cls(
            hop_length=160,
            n_mels=n_mels,
            norm="slaney",
            mel_scale="slaney",
            log="whisper",
            seconds=seconds,
            truncation=truncation,
            last_frame=False,
            field=field,
        )

    def _window(
        self,
        function: Callable[..., Any] | None,
        options: Mapping[str, object] | None,
        normalized: bool | str,
    ) -> np.ndarray:
        """Only the function's values are kept, so that readers need not import torch."""
        if function is None:
            if options:
                raise ArgumentError("wkwargs needs a window_fn, such as torch.hann_window.")
            window = np.hanning(self.win_length + 1)[:-1]
        elif callable(function):
            window = arguments.vector(
                "window_fn's result", function(self.win_length, **options or {})
            )
        else:
            raise ArgumentTypeError(f"window_fn must be like torch.hann_window, not {function!r}.")
        if len(window) != self.win_length:
            raise ArgumentError(f"window_fn gave {len(window)} values, not {self.win_length}.")

        window = window.astype(np.float64)
        arguments.choice("normalized", normalized, (False, True, "window", "frame_length"))
        if normalized == "frame_length":
            window /= math.sqrt(self.n_fft)
        elif normalized:
            window /= math.sqrt(np.square(window).sum())
        spare = self.n_fft - self.win_length
        return np.pad(window, (spare // 2, spare - spare // 2))

    def _bands(
        self, f_min: float, f_max: float | None, norm: str | None, mel_scale: str
    ) -> list[mel.Band]:
        highest = self.sample_rate // 2
        low = arguments.number("f_min", f_min, 0)
        high = highest if f_max is None else arguments.number("f_max", f_max, 0, self.sample_rate)
        if low >= high:
            raise ArgumentError(f"f_min is {low:g}, but must lie below f_max, which is {high:g}.")
        return mel.bands_between(
            low,
            high,
            self.n_mels,
            bin_hertz=np.linspace(0, highest, self.n_fft // 2 + 1),
            scale=arguments.choice("mel_scale", mel_scale, ("htk", "slaney")),
            equal_areas=arguments.choice("norm", norm, (None, "slaney")) is not None,
        )

    def _check(self, fields: Schema) -> Schema:
        def after(_: Path, sound: Tree) -> Leaf:
            kind = sound["array"] if sound_arrays.is_decoded(sound) else sound
            if is_no_images(kind) or kind == schema.UNKNOWN or tree.is_branch(kind):
                return schema.UNKNOWN
            if not isinstance(kind, schema.Array) or len(kind.shape) not in (1, 2):
                raise ArgumentError(f"it holds {kind}, not a sound. DecodeAudio reads files.")
            channels = (None,) * (len(kind.shape) - 1)
            return schema.Spectrogram("float32", (*channels, self.n_mels, None))

        return _for_each_sound(self.field, fields, after)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        def features(path: Path, sound: Tree) -> np.ndarray:
            rate = _stated_rate(sample, path)
            if rate not in (None, self.sample_rate):
                raise NeedsArgument(
                    f"has a sound of {rate:,} Hz in field {tree.dotted(path)!r}, but LogMel "
                    f"expects {self.sample_rate:,} Hz. DecodeAudio(sample_rate={self.sample_rate}) "
                    "resamples it. A function of yours that resamples must say so, by returning "
                    "{'array': ..., 'sampling_rate': ...}"
                )
            return self._features(sound["array"] if sound_arrays.is_decoded(sound) else sound)

        return _for_each_sound(self.field, sample, features)

    def _features(self, sound: Any) -> np.ndarray:
        samples = _samples_of(sound)
        channels = np.atleast_2d(samples)
        real = mark_of(sound).real_length
        if real is None:
            real = channels.shape[1]
        if self.seconds is not None:
            length = round(self.seconds * self.sample_rate)
            if real > length and not self._truncation:
                raise BadMedia(
                    f"it lasts {real / self.sample_rate:.2f} s, but LogMel takes "
                    f"{self.seconds:g} s. To cut such sounds, pass truncation=True"
                )
            channels = sound_marks.padded(channels, length)
            real = min(real, length)

        frames = self._spectrogram.frames_of(channels.shape[1])
        if not self._last_frame:
            frames = max(frames - 1, 1)
        # A function may have added an offset to the silence.
        sounding = channels.shape[1] if channels[:, real:].any() else real
        with np.errstate(over="ignore", invalid="ignore"):
            planes = [self._spectrogram(channel, frames, sounding) for channel in channels]
        mels = planes[0] if samples.ndim == 1 else np.stack(planes)
        if not np.isfinite(mels.max()):
            raise BadMedia("its sound holds NaN, or values that are far too large")
        self._take_logarithm(mels)

        real_frames = self._real_frames(real)
        mark = Mark(real_length=real_frames if real_frames < frames else None, is_spectrogram=True)
        return sound_marks.marked(mels, mark)

    def _real_frames(self, samples: int) -> int:
        """Returns how many frames the sound would have without its padding."""
        if not samples:
            return 0
        if self._last_frame:
            return self._spectrogram.frames_of(samples)
        return self._spectrogram.frames_of(samples - 1)  # Whisper: those centred on a real sample.

    def _take_logarithm(self, mels: np.ndarray) -> None:
        if self.log is None:
            return
        np.maximum(mels, self._floor, out=mels)
        np.log(mels, out=mels)  # It is several times as fast as log10.
        if self.log == "db":
            mels *= 20 / self.power / math.log(10)
            if self._top_db is not None:
                np.maximum(mels, mels.max() - self._top_db, out=mels)
        elif self.log == "whisper":
            mels *= 1 / math.log(10)
            np.maximum(mels, mels.max(axis=(-2, -1), keepdims=True) - _WHISPER_DECADES, out=mels)
            mels += 4
            mels *= 1 / 4


def require_matching_rates(transforms: Sequence[BuiltInTransform]) -> None:
    """Refuses, before any sample is read, a `DecodeAudio` and a `LogMel` that state two rates."""
    rates: dict[str, int | None] = {}
    for step in transforms:
        if isinstance(step, Map | Rename):
            rates.clear()
        elif isinstance(step, DecodeAudio):
            rates.update(dict.fromkeys(step.field.names, step.sample_rate))
        elif isinstance(step, LogMel):
            for rate in map(rates.get, step.field.names):
                if rate not in (None, step.sample_rate):
                    raise ArgumentError(
                        f"DecodeAudio gives {rate:,} Hz, but LogMel expects {step.sample_rate:,} "
                        "Hz. Give both the same sample_rate."
                    )


def _for_each_sound(fields: Fields, sample: Tree, change: Callable[[Path, Tree], Tree]) -> Tree:
    """A named part is a sound, or holds several. An empty list holds none."""

    def visit(path: Path, part: Tree) -> Tree:
        if isinstance(part, list) and not part:
            return part
        if tree.is_branch(part) and not sound_arrays.is_decoded(part):
            changed = [visit((*path, name), child) for name, child in tree.children(part)]
            return tree.rebuild(part, changed)
        try:
            return change(path, part)
        except ArgumentError as error:
            raise prefixed(f"field {tree.dotted(path)!r}", error) from None

    return fields.replace(sample, visit)


def _stated_rate(sample: Sample, path: Path) -> int | None:
    """Returns the rate that the sound itself, or else a value beside it, says that it has."""
    sound = tree.get(sample, path)
    if sound_arrays.is_decoded(sound):
        return _as_rate(sound["sampling_rate"])
    if rate := mark_of(sound).rate:
        return rate
    parent = tree.get(sample, path[:-1])
    if isinstance(parent, dict):
        return _as_rate(parent.get("sampling_rate", parent.get("sample_rate")))
    # torchaudio's datasets give (waveform, sample_rate, ...), with an axis of channels.
    is_like_torchaudio = path == (0,) and schema.is_tensor(sound) and sound.ndim == 2
    rate = _as_rate(parent[1]) if is_like_torchaudio and len(parent) > 1 else None
    return rate if rate in _USUAL_RATES else None


def _as_rate(value: Any) -> int | None:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    return round(float(value)) if is_number else None


def _samples_of(sound: Any) -> np.ndarray:
    """Returns float32 samples as (length,), or as (channels, length) if the sound has two axes."""
    mark = mark_of(sound)
    if sound is None:
        raise BadMedia("the sound is missing (null)")
    if mark.is_spectrogram:
        raise ArgumentError("it holds a spectrogram already.")
    if schema.is_tensor(sound):
        sound = (sound.float() if sound.is_floating_point() else sound).numpy(force=True)
    if not isinstance(sound, np.ndarray | list):
        raise ArgumentError(f"it holds {sound!r:.60}, not a sound. DecodeAudio reads files.")
    values = np.asarray(sound)
    # `DecodeAudio` puts the channels first, however short the sound.
    has_few_rows = values.ndim == 2 and len(values) <= sound_arrays.MOST_CHANNELS
    if values.dtype == np.float32 and (values.ndim == 1 or (mark.rate and has_few_rows)):
        return values
    channels = sound_arrays.from_array(values)
    return channels[0] if values.ndim == 1 else channels
