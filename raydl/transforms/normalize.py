"""The step that standardizes the channels of images, or the components of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments, schema, sound_marks, tree, tv_tensors
from raydl.core.columns import Columns, Jagged, PerSample, rows_of
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Path, Sample, Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops, options, recognizing
from raydl.imaging.labels.bound_field import BoundField
from raydl.imaging.labels.moving import as_lazy_image, unstacked_image
from raydl.imaging.lazy_image import LazyImage, channels_first, is_no_images
from raydl.transforms.base import FieldNames, for_each_leaf, image_schema
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.to_float import ToFloat

_LARGEST_STD = 10  # A larger one would leave nothing of values between 0 and 1.
_NO_DRAWS = Draws(0, 0)


class Normalize(ToFloat):
    """Compute `(value - mean) / std` as float32, for each channel or for each component.

    An image's uint8 is first scaled to between 0 and 1. Vectors, such as (D,) or (T, D), keep their
    shape, and `mean` and `std` are for their last axis, or for the bands of what `LogMel` gives. A
    constant component, whose `std` is 0, only has its mean subtracted.

    Args:
        vectors: Whether plain arrays are vectors and not images, where neither the field's name
            nor the length of `mean` tells.

    Example:
        T.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
        T.Normalize(mean=[0.1, -2.0], std=[0.5, 3.0], field="action")
    """

    def __init__(
        self,
        mean: float | Sequence[float] | ArrayLike,
        std: float | Sequence[float] | ArrayLike,
        inplace: bool = False,  # torchvision's; here there is never a copy to save.
        *,
        field: FieldNames = "image",
        vectors: bool | None = None,
    ) -> None:
        super().__init__(field=field)
        self.mean = options.per_channel("mean", _flat(mean))
        self.std = options.per_channel("std", _flat(std))
        self._vectors = None if vectors is None else arguments.flag("vectors", vectors)
        self._components = max(len(self.mean), len(self.std))
        if min(len(self.mean), len(self.std)) not in (1, self._components):
            raise ArgumentError(f"mean has {len(self.mean)} values, but std has {len(self.std)}.")
        if field == "image" and not vectors:
            self._require_a_spread()
        self._mean = np.array(self.mean)
        self._narrow_divisor = self._divisor_for(np.float32)
        self._wide_divisor = self._divisor_for(np.float64)

    def _divisor_for(self, dtype: type[np.floating]) -> np.ndarray:
        """A `std` that values of this type could not show is only the rounding of a constant."""
        is_constant = np.abs(self.std) <= np.finfo(dtype).eps * np.abs(self._mean)
        return np.where(is_constant, 1.0, self.std)

    def _require_a_spread(self) -> None:
        if 0 in self.std:
            raise ArgumentError(f"std must not be zero for an image, but is {self.std}.")

    def _check(self, fields: Schema) -> Schema:
        def after(path: Path, leaf: Leaf) -> Tree:
            if is_no_images(leaf):
                return leaf
            if isinstance(leaf, schema.Array) and self._are_vectors(path, leaf):
                return replace(leaf, dtype="float32")
            return tree.map_leaves(unstacked_image(leaf), lambda _, k: image_schema(k, self._kind))

        return for_each_leaf(self._fields, fields, after)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        return for_each_leaf(self._fields, sample, self._normalized)

    def _normalized(self, path: Path, value: Tree) -> Tree:
        if isinstance(value, LazyImage):
            return self._record(value, _NO_DRAWS)
        if isinstance(value, BoundField) and value.is_in_3d:
            doubt = "its units are no longer the scene's. Put Normalize after the 3D steps."
            return value.map_value(partial(self._normalized, path)).copy_with(doubt=doubt)
        if is_no_images(value):
            return value
        kind = sound_marks.kind_of(value)
        is_plain = not tv_tensors.kind_of(value)
        if is_plain and isinstance(kind, schema.Array) and self._are_vectors(path, kind):
            values = _as_array(value)
            mark = sound_marks.mark_of(value)
            if not mark.is_spectrogram:
                return self._standardized(values)
            frames = self._standardized(np.moveaxis(values, mark.time_axis, -2))
            return sound_marks.marked(np.moveaxis(frames, -2, mark.time_axis), mark)

        def record(_: Path, image: Tree) -> LazyImage:
            return self._record(as_lazy_image(image), _NO_DRAWS)

        return tree.map_leaves(unstacked_image(value), record)

    def _standardized(self, vectors: np.ndarray) -> np.ndarray:
        is_narrow = vectors.dtype in (np.float16, np.float32)
        divisor = self._narrow_divisor if is_narrow else self._wide_divisor
        values = np.asarray(vectors, np.float64)
        result = (values - self._mean) / divisor
        return result.astype(np.float32).reshape(values.shape)[()]

    def _takes_columns(self, columns: Columns) -> bool:
        if not columns.is_flat:
            return False
        found: list[bool] = []
        try:
            for_each_leaf(self._fields, columns.fields, lambda *at: found.append(self._fits(*at)))
        except ArgumentError:  # Going row by row reports it.
            return False
        return all(found)

    def _fits(self, path: Path, column: Tree) -> bool:
        """Returns whether all rows of a column are vectors, which can be changed at once."""
        if isinstance(column, np.ndarray):
            shapes = [column.shape[1:]]
        elif isinstance(column, Jagged):
            lengths = np.unique(column.lengths).tolist()
            shapes = [(length, *column.values.shape[1:]) for length in lengths]
            column = column.values
        else:
            return False
        if column.dtype.kind not in "biuf" or (0,) in shapes:
            return False
        return all(self._are_vectors(path, schema.Array(column.dtype, each)) for each in shapes)

    def _standardized_column(self, _: Path, column: np.ndarray | Jagged) -> np.ndarray | Jagged:
        if isinstance(column, np.ndarray):
            return self._standardized(column)
        vectors = column.values.reshape(-1, self._components)
        return Jagged(self._standardized(vectors).reshape(column.values.shape), column.offsets)

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        fields = for_each_leaf(self._fields, columns.fields, self._standardized_column)
        return Columns(fields, len(columns))

    def _record_on_columns(self, columns: Columns, context: TransformContext) -> Columns:
        def record(path: Path, column: Tree) -> Tree:
            if self._fits(path, column):
                return self._standardized_column(path, column)
            values = [self._normalized(path, each) for each in rows_of(column, len(columns))]
            if any(isinstance(value, list) for value in values):
                raise ArgumentError("stacked images go row by row.")
            return PerSample(values)

        return Columns(for_each_leaf(self._fields, columns.fields, record), len(columns))

    def _are_vectors(self, path: Path, kind: schema.Array) -> bool:
        """Decides how to read a plain array. Raises `ArgumentError` if it cannot, or none fits."""
        has_bands = isinstance(kind, schema.Spectrogram)
        axis = -2 if isinstance(kind, schema.Spectrogram) and kind.time_axis == -1 else -1
        side = kind.shape[axis] if kind.shape else 1
        fits_vectors = self._components == 1 or side in (None, self._components)
        are_vectors = self._vectors
        if are_vectors is None and has_bands:
            are_vectors = True
        if are_vectors is None:
            are_vectors = self._inferred(path, kind, fits_vectors)
        if are_vectors and not fits_vectors:
            what = "bands" if has_bands else "components along the last axis"
            raise ArgumentError(
                f"it holds {kind}, but mean and std are for {self._components} {what}."
            )
        return are_vectors

    def _inferred(self, path: Path, kind: schema.Array, fits_vectors: bool) -> bool:
        name = "image" if path == (0,) and "image" in self._fields.names else tree.dotted(path)
        by_name = recognizing.named_as_vectors(name)
        as_image = recognizing.channels_and_sides(kind)
        fits_an_image = as_image and (
            self._components == 1 or as_image[0] in (None, self._components)
        )
        if not fits_an_image:
            return by_name is not False or (fits_vectors and self._components > 1)
        if not fits_vectors or by_name is False:
            return False
        if by_name and (kind.dtype.startswith("float") or len(kind.shape) == 2):
            return True
        # One number does the same to planes of floats, whichever way they are read.
        is_the_same = self._components == 1 and channels_first(kind.shape[-3:])
        if is_the_same or recognizing.has_the_looks_of_an_image(kind):
            return False
        if kind.shape[1:] == (1,):  # Such as a window of rewards.
            return True
        raise ArgumentError(
            f"it holds {kind}, which may be vectors or a small image. Give Normalize vectors=True "
            "or vectors=False."
        )

    def _kind(self, before: schema.Image) -> schema.Image:
        self._require_a_spread()
        is_for_integers = max(self.mean) > 1 or min(self.std) > _LARGEST_STD
        if is_for_integers and super()._kind(before).is_scaled:
            raise ArgumentError(
                f"pixels are scaled to between 0 and 1 first, but mean is {self.mean} and std is "
                f"{self.std}. If those are for values up to 255, divide both by 255. To normalize "
                'unscaled values, put Cast("float32") first.'
            )
        options.for_channels("mean", self.mean, before.channels)
        options.for_channels("std", self.std, before.channels)
        return schema.Image(before.channels, "float32")

    def _levels(self, before: schema.Image) -> ops.Levels:
        mean = options.for_channels("mean", self.mean, before.channels)
        std = options.for_channels("std", self.std, before.channels)
        gain = tuple(1 / s for s in std)
        bias = tuple(-m * g for m, g in zip(mean, gain, strict=True))
        normalizing = ops.Levels(gain, bias)
        to_float = super()._levels(before)
        return to_float.then(normalizing) if to_float else normalizing


def _as_array(value: Tree) -> np.ndarray:
    if schema.is_tensor(value):
        value = value.detach()
        if value.is_floating_point() and value.element_size() < 4:  # NumPy has no bfloat16.
            value = value.float()
    return np.asarray(value)


def _flat(values: Tree) -> object:
    """LeRobot keeps an image's statistics in the shape (C, 1, 1)."""
    if getattr(values, "ndim", 0) == 3 and tuple(values.shape[1:]) == (1, 1):
        return values.reshape(-1)
    return values
