"""`SpecAugment` hides random runs of frames and of bands in a spectrogram."""

from typing import Any

import numpy as np

from raydl.core import arguments, schema, sound_marks, tree
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample
from raydl.errors import ArgumentError
from raydl.imaging.lazy_image import is_no_images
from raydl.transforms.base import BuiltInTransform, FieldNames, Step, for_each_leaf

_MOST_USUAL_CHANNELS = 8
_NEEDS_A_SPECTROGRAM = "not a spectrogram of floats. Put LogMel before it."


class SpecAugment(BuiltInTransform):
    """Fill random runs of frames and of bands in a spectrogram of shape (..., bands, frames).

    The arguments are those of torchaudio's `SpecAugment`. Only the real frames count: masks fall
    within them, the fill is their mean, and those of appended silence stay as they are. Each
    spectrogram of a sample has draws of its own.

    Args:
        time_mask_param: A mask's width is drawn evenly from 0 up to, but excluding, this.
        freq_mask_param: The same, in bands.
        iid_masks: Each channel gets masks of its own.
        p: No mask is wider than this share of the real frames, or of the bands. It is no
            probability; for that, use `RandomApply`.
        zero_masking: Fill with 0, and not with the mean.

    Example:
        [T.LogMel(n_mels=80), T.SpecAugment(2, 100, 2, 27, p=0.2)]
    """

    _random = "spectrograms"
    _makes_images = False

    def __init__(
        self,
        n_time_masks: int,
        time_mask_param: int,
        n_freq_masks: int,
        freq_mask_param: int,
        iid_masks: bool = True,
        p: float = 1.0,
        zero_masking: bool = False,
        *,
        field: FieldNames = "audio",
    ) -> None:
        self.n_time_masks = arguments.integer("n_time_masks", n_time_masks)
        self.time_mask_param = arguments.integer("time_mask_param", time_mask_param)
        self.n_freq_masks = arguments.integer("n_freq_masks", n_freq_masks)
        self.freq_mask_param = arguments.integer("freq_mask_param", freq_mask_param)
        self.iid_masks = arguments.flag("iid_masks", iid_masks)
        self.p = arguments.number("p", p, 0, 1)
        self.zero_masking = arguments.flag("zero_masking", zero_masking)
        self.field = Fields(field)

    def _step(self) -> Step:
        return super()._step()._replace(is_shared=False)

    def _check(self, fields: Schema) -> Schema:
        def checked(_: Path, kind: Leaf) -> Leaf:
            if not (kind == schema.UNKNOWN or is_no_images(kind) or _may_be_spectrogram(kind)):
                raise ArgumentError(f"it holds {kind}, {_NEEDS_A_SPECTROGRAM}")
            return kind

        return for_each_leaf(self.field, fields, checked)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        def masked(path: Path, value: object) -> object:
            if isinstance(value, list) and not value:
                return value
            return self._masked(value, Draws(key, number, f"masks of {tree.dotted(path)}"))

        return for_each_leaf(self.field, sample, masked)

    def _masked(self, value: Any, draws: Draws) -> np.ndarray:
        mark = sound_marks.mark_of(value)
        kind = schema.kind_of(value)
        if not _may_be_spectrogram(kind):
            raise ArgumentError(f"it holds {kind}, {_NEEDS_A_SPECTROGRAM}")
        result = np.array(value.numpy(force=True) if schema.is_tensor(value) else value)
        if mark.rate and result.shape[-2] <= _MOST_USUAL_CHANNELS:
            raise ArgumentError(f"it holds the channels of a sound, {_NEEDS_A_SPECTROGRAM}")

        real = np.moveaxis(result, mark.time_axis, -1)[..., : mark.real_length]
        if real.size:
            fill = 0.0 if self.zero_masking else real.mean(dtype=np.float64)
            channels = np.ndindex(real.shape[:-2]) if self.iid_masks else [()]
            for channel in channels:
                self._fill_runs(real[channel], fill, draws)
        return sound_marks.marked(result, mark)

    def _fill_runs(self, spectrogram: np.ndarray, fill: float, draws: Draws) -> None:
        bands, frames = spectrogram.shape[-2:]
        for _ in range(self.n_time_masks):
            spectrogram[..., self._run_within(frames, self.time_mask_param, draws)] = fill
        for _ in range(self.n_freq_masks):
            spectrogram[..., self._run_within(bands, self.freq_mask_param, draws), :] = fill

    def _run_within(self, length: int, widest: int, draws: Draws) -> slice:
        if self.p < 1:
            widest = min(widest, int(length * self.p))
        width = min(draws.uniform(0, widest), length)
        start = int(draws.uniform(0, length - width))
        return slice(start, start + int(width))


def _may_be_spectrogram(kind: Leaf) -> bool:
    return isinstance(kind, schema.Array) and len(kind.shape) > 1 and kind.dtype.startswith("float")
