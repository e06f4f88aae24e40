import copy
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from raydl.batching.arrays import as_arrays, as_jagged, is_empty_list
from raydl.batching.collation import FieldCollator, FieldInfo
from raydl.batching.filler_labels import IGNORED
from raydl.batching.mismatch import Mismatch, require_alike
from raydl.batching.results import PaddedBatch
from raydl.collate.base import BuiltInCollator
from raydl.core import arguments, schema, sound_marks, tree, tv_tensors
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Jagged, PerSample, rows_of, vectors_in
from raydl.errors import ArgumentError
from raydl.imaging.labels.unbound import ClassNumbers
from raydl.imaging.lazy_image import Pixels, channels_first

_LONG_ROW = 2048  # From this many values on, copying row by row is quicker.
_IMAGE_NAMES = {"image", "images", "img", "pixel", "pixels", "photo", "jpg", "png"}
_POINT_NAMES = {"keypoints", "kpts", "points", "boxes", "joints", "landmarks", "pose", "poses"}
_OTHER_OF_A_PAIR: dict[str | int, str] = {"chosen": "rejected", "rejected": "chosen"}


class Padded(BuiltInCollator):
    """Pads a field to its longest row, and adds `<field>_mask`, which is True at real values.

    Sequences, such as tokens and boxes, are padded along their first axis; images along their
    height and width; the spectrograms of `LogMel` along time. Outside a dict, the result is the
    pair `(values, mask)`.

    The `chosen` and `rejected` of a preference pair, as `Chat` gives them, get one width.

    Args:
        side: Where the padding goes, "right" or "left".
        max_length: Longer rows are cut to this.
        keep: Which end of a cut row stays, "start" or "end".
        value: What to pad with, by default 0. `labels` with a value for each of the `input_ids`
            get -100, unless a value is given for that very field.
        multiple: The padded length is rounded up to a multiple of this.
        mask: A name for the mask, such as "attention_mask". False leaves it out.
        dims: The axes of a sample to pad, where neither the schema nor the field's role tells.
            -1 is the last.

    Example:
        collate={"history": collate.Padded(side="left", max_length=200, keep="end")}
    """

    def __init__(
        self,
        side: str = "right",
        max_length: int | None = None,
        keep: str = "start",
        value: float | None = None,
        multiple: int = 1,
        mask: bool | str = True,
        dims: Sequence[int] | None = None,
    ) -> None:
        self.side = arguments.choice("side", side, ("right", "left"))
        self.max_length = arguments.optional_integer("max_length", max_length, 1)
        self.keep = arguments.choice("keep", keep, ("start", "end"))
        if value == value and not isinstance(value, bool | None):  # NaN and False are fine too.
            arguments.number("value", value)
        self.value = 0 if value is None else value
        self._states_value = value is not None
        self._least_length = 0
        self.multiple = arguments.integer("multiple", multiple, 1)
        self.mask = mask if mask and isinstance(mask, str) else arguments.flag("mask", mask)
        self.dims = None if dims is None else sorted(arguments.integers("dims", dims).tolist())

    def _for_engine(self) -> FieldCollator:
        name = self.mask if isinstance(self.mask, str) else None
        return super()._for_engine()._replace(mask_name=name, pads=True)

    def _collate(
        self, column: Column, field: FieldInfo, pool: BufferPool
    ) -> PaddedBatch | np.ndarray:
        return self._suited_to(field)._pad(column, field, pool)  # noqa: SLF001

    def _suited_to(self, field: FieldInfo) -> "Padded":
        """Returns a copy with the settings that the field's neighbours call for, if any do."""
        if not field.path or self.dims not in (None, [0]):
            return self
        *parents, name = field.path
        changes = {}
        if name == "labels" and not (field.is_named and self._states_value):
            lengths = _token_counts(field, (*parents, "input_ids"))
            if lengths and lengths == _token_counts(field, field.path):
                changes["value"] = IGNORED
        if parents and parents[-1] in _OTHER_OF_A_PAIR:
            lengths = _token_counts(field, (*parents[:-1], _OTHER_OF_A_PAIR[parents[-1]], name))
            longest = max(lengths, default=0)
            changes["_least_length"] = min(longest, self.max_length or longest)
        if not changes:
            return self
        suited = copy.copy(self)
        vars(suited).update(changes)
        return suited

    def _pad(self, column: Column, field: FieldInfo, pool: BufferPool) -> PaddedBatch | np.ndarray:
        if isinstance(column, Jagged) and self.dims in (None, [0]):
            padded = self._pad_rows(column, pool)
        elif self.dims in (None, [0]) and (vectors := vectors_in(column)):
            lengths = list(map(len, vectors))
            if sum(lengths) > _LONG_ROW * len(lengths):
                padded = self._pad_long_rows(vectors, pool)
            else:
                padded = self._pad_rows(Jagged.of(np.concatenate(vectors), lengths), pool)
        else:
            values = rows_of(column, len(column))
            arrays = as_arrays(values)
            if self.dims:
                dims = _counted_from_the_start(self.dims, arrays[0].shape)
                arrays = list(map(partial(_empty_along, dims), values, arrays))
            elif time_axis := _time_axis_of(values):
                dims = [arrays[0].ndim + time_axis]
                _require_same_bands(values, dims[0])
                arrays = list(map(partial(_empty_along, dims), values, arrays))
            else:
                dims = _axes_to_pad(field, values[0], arrays)
            if dims == [0]:
                padded = self._pad_rows(as_jagged(arrays), pool)
            else:
                padded = self._pad_boxes(arrays, dims, pool)
            self._mask_out_silence(values, dims, padded.mask)
        return padded if self.mask else padded.values

    def _mask_out_silence(self, sounds: Sequence[Any], dims: list[int], mask: np.ndarray) -> None:
        """What `DecodeAudio(seconds=...)` or `LogMel` has appended is padding too."""
        for sound, row in zip(sounds, mask, strict=True):
            mark = sound_marks.mark_of(sound)
            if mark.real_length is None or sound.ndim + mark.time_axis not in dims:
                continue
            is_real = (np.arange(sound.shape[mark.time_axis]) < mark.real_length)[self._kept]
            place = slice(len(is_real)) if self.side == "right" else slice(-len(is_real), None)
            time_last = np.moveaxis(row, dims.index(sound.ndim + mark.time_axis), -1)
            time_last[..., place] &= is_real

    def _pad_rows(self, rows: Jagged, pool: BufferPool) -> PaddedBatch:
        lengths = np.minimum(rows.lengths, self.max_length or len(rows.values))
        if (lengths < rows.lengths).any():
            rows = rows.parts(
                rows.offsets[:-1] if self.keep == "start" else rows.offsets[1:] - lengths, lengths
            )
        places = np.arange(self._rounded(lengths.max()))
        mask = (places if self.side == "right" else places[::-1]) < lengths[:, None]
        padded = self._filled((*mask.shape, *rows.values.shape[1:]), rows.values.dtype, pool)
        padded[mask] = rows.values
        return PaddedBatch(padded, mask)

    def _pad_long_rows(self, rows: list[np.ndarray], pool: BufferPool) -> PaddedBatch:
        """Each value is written once, as sound is too large for the processor's cache."""
        rows = [row[self._kept] for row in rows]
        width, value = self._rounded(max(map(len, rows))), self._value_as(rows[0].dtype)
        padded = pool.empty((len(rows), width), rows[0].dtype)
        mask = pool.empty(padded.shape, bool)
        for row, out, is_real in zip(rows, padded, mask, strict=True):
            edge = len(row) if self.side == "right" else width - len(row)
            real, rest = (slice(edge), slice(edge, None))[:: 1 if self.side == "right" else -1]
            out[real], out[rest], is_real[real], is_real[rest] = row, value, True, False
        return PaddedBatch(padded, mask)

    def _pad_boxes(
        self, arrays: list[np.ndarray], dims: list[int], pool: BufferPool
    ) -> PaddedBatch:
        """Other axes grow too where they must, such as the count of instance masks."""
        require_alike(arrays, lambda array: array.ndim, "a number of axes of", "")
        cut, axes = self._kept, range(arrays[0].ndim)
        arrays = [array[tuple(cut if a in dims else slice(None) for a in axes)] for array in arrays]
        largest = np.max([array.shape for array in arrays], axis=0).tolist()
        shape = [self._rounded(n) if axis in dims else n for axis, n in enumerate(largest)]
        padded = self._filled((len(arrays), *shape), arrays[0].dtype, pool)
        mask = np.zeros((len(arrays), *(shape[dim] for dim in dims)), bool)
        for row, array in enumerate(arrays):
            place = [
                slice(shape[axis] - n, None) if self.side == "left" and axis in dims else slice(n)
                for axis, n in enumerate(array.shape)
            ]
            padded[row][tuple(place)] = array
            mask[row][tuple(place[dim] for dim in dims)] = True
        return PaddedBatch(padded, mask)

    @property
    def _kept(self) -> slice:
        return (
            slice(self.max_length) if self.keep == "start" else slice(-(self.max_length or 0), None)
        )

    def _rounded(self, length: int) -> int:
        return -(-max(int(length), self._least_length) // self.multiple) * self.multiple

    def _filled(self, shape: tuple[int, ...], dtype: np.dtype, pool: BufferPool) -> np.ndarray:
        padded = pool.empty(shape, dtype)
        padded.fill(self._value_as(dtype))
        return padded

    def _value_as(self, dtype: np.dtype) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            value = np.array(self.value).astype(dtype)
        if dtype.kind in "biu" and value != self.value:
            raise ArgumentError(
                f"Padded(value={self.value}) does not fit in {dtype}. Cast the field."
            )
        return value


def _token_counts(field: FieldInfo, path: tree.Path) -> list[int]:
    """Returns each sample's length at `path`, or nothing unless all have signed integers there."""
    if field.samples is None:
        return []
    column = field.samples.fields
    for name in path:
        nodes = column.values if isinstance(column, PerSample) else [column]
        if not all(tree.has(node, (name,)) for node in nodes):
            return []
        parts = [node[name] for node in nodes]
        column = PerSample(parts) if isinstance(column, PerSample) else parts[0]
    lengths = []
    for kind in map(schema.kind_of, rows_of(column, len(field.samples))):
        if not isinstance(kind, schema.Array) or len(kind.shape) != 1:
            return []
        if kind.shape[0] and not kind.dtype.startswith("int"):
            return []
        lengths.append(kind.shape[0] or 0)
    return lengths


def _counted_from_the_start(dims: list[int], shape: tuple[int, ...]) -> list[int]:
    if not all(-len(shape) <= dim < len(shape) for dim in dims):
        raise ArgumentError(f"dims={dims} does not fit the shape {shape}.")
    return sorted({dim % len(shape) for dim in dims})


def _empty_along(dims: list[int], value: object, array: np.ndarray) -> np.ndarray:
    """A null or an empty list has no real values along any padded axis."""
    if value is not None and not is_empty_list(value):
        return array
    return array.reshape([0 if axis in dims else side for axis, side in enumerate(array.shape)])


def _time_axis_of(values: Sequence[object]) -> int | None:
    """Returns it as counted from the end, if all values but the nulls are spectrograms."""
    marks = [sound_marks.mark_of(value) for value in values if value is not None]
    axes = {mark.time_axis if mark.is_spectrogram else None for mark in marks}
    return axes.pop() if len(axes) == 1 else None


def _require_same_bands(spectrograms: Sequence[Any], time_axis: int) -> None:
    """A mask of frames could not show that a channel was added."""
    some = next(each for each in spectrograms if each is not None)

    def shape_of_a_frame(spectrogram: Any) -> tuple[int, ...]:
        shape = tuple((some if spectrogram is None else spectrogram).shape)
        return shape[:time_axis] + shape[time_axis + 1 :]

    fix = "Only time may differ. DecodeAudio(mono=True) mixes the channels."
    require_alike(spectrograms, shape_of_a_frame, "frames of shape", fix)


def _axes_to_pad(field: FieldInfo, value: object, arrays: list[np.ndarray]) -> list[int]:
    """By the field's role or its schema, so that they are the same in every batch."""
    count = arrays[0].ndim
    if isinstance(value, Pixels) or schema.is_pillow_image(value) or _is_typed_as_planes(value):
        return [count - 2, count - 1]
    stated = field.kind.shape if isinstance(field.kind, schema.Array) else ()
    varying = [axis for axis, side in enumerate(stated) if side is None]
    if len(stated) == count and 0 < len(varying) < 3:
        return varying
    names = [part for part in field.path if isinstance(part, str)]
    words = set(re.split("[^a-z]+", names[-1].lower())) if names else set()
    if count != 3 or words & _POINT_NAMES:
        return [0]

    is_stated = len(stated) == 3 and not varying
    shape = stated if is_stated else arrays[0].shape
    if words & _IMAGE_NAMES:
        return [1, 2] if channels_first(shape) else [0, 1]
    # Points end in a few coordinates, and images that nothing else marks are wider than that.
    if shape[0] in (1, 3, 4) and shape[2] not in range(5):
        odd = [item for item, array in enumerate(arrays) if len(array) != shape[0]]
        if odd and is_stated:
            raise Mismatch(
                odd[0],
                f"has shape {arrays[odd[0]].shape}, but the source's first looks like a CHW image "
                f"of shape {shape}. Name the axes to pad, as in Padded(dims=[0]).",
            )
        return [0] if odd else [1, 2]
    return [0, 1] if arrays[0].dtype == np.uint8 and shape[2] in (1, 3, 4) else [0]


def _is_typed_as_planes(value: object) -> bool:
    is_typed = tv_tensors.kind_of(value) in ("Image", "Mask", "Video")
    return is_typed or isinstance(value, ClassNumbers)
