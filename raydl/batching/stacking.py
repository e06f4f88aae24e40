"""The default way to collate one field: numbers and images are stacked, and the rest is listed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydl.batching.arrays import (
    NUMBERS,
    each_numeric,
    in_one_dtype,
    is_empty_list,
    rounded_by_neighbours,
)
from raydl.batching.image_stacking import as_pixels, copy_image, is_interleaved_rgb, stack_images
from raydl.batching.mismatch import Mismatch, require_alike
from raydl.batching.results import ImageBatch
from raydl.core import exact, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Jagged, PerSample
from raydl.imaging.labels.bound_field import PALETTE_PHOTOS
from raydl.imaging.labels.unbound import ClassNumbers
from raydl.imaging.lazy_image import MASK, Pixels

if TYPE_CHECKING:
    import torch

    Stacked = Column | ImageBatch | torch.Tensor

_FIX_UNEVEN = "Collate this field with collate.Padded(), collate.Ragged() or collate.List()."


def stack(column: Column | ImageBatch, pool: BufferPool, per_sample: int = 1) -> Stacked:
    if isinstance(column, np.ndarray):
        return _widen_integers(column)
    if isinstance(column, PerSample):
        if column.values and column.is_plain:
            return column
        return _stack_values(column.values, pool, per_sample)
    if not isinstance(column, Jagged):
        return column  # A reader has stacked it already.
    lengths = column.lengths
    if (lengths != lengths[0]).any():
        require_alike(lengths.tolist(), int, "length", _FIX_UNEVEN)
    return column.values.reshape(len(column), lengths[0], *column.values.shape[1:])


def _stack_values(values: list[Any], pool: BufferPool, per_sample: int) -> Stacked:
    if all(isinstance(value, NUMBERS) for value in values):
        return _stack_numbers(values)
    if all(map(_is_photo, values)):
        return stack_images(list(map(as_pixels, values)), "NCHW", pool, per_sample)
    if _is_photo(values[0]) or _is_mask(values[0]):
        _refuse_photos_among_masks(values)
    if all(map(is_empty_list, values)):
        return PerSample([[] for _ in values])

    arrays = each_numeric(values)
    not_numeric = [item for item, array in enumerate(arrays) if array is None]
    if not not_numeric:
        return _stack_arrays(arrays, values, pool)
    if not any(map(_is_surely_numeric, values, arrays)):
        return PerSample([list(value) if isinstance(value, list) else value for value in values])
    item = not_numeric[0]
    raise Mismatch(
        item,
        f"is {values[item]!r:.60}, but others are numbers. Give it a number, as fill_null= "
        "does, or keep the values in a list with collate={name: collate.List()}.",
    )


def _stack_numbers(values: list[Any]) -> np.ndarray:
    try:
        return _widen_integers(exact.as_array(values))
    except exact.Rounded as error:
        numbers = [np.asarray(value).item() for value in values]
        raise rounded_by_neighbours(numbers.index(error.value), error) from None


def _stack_arrays(
    arrays: list[Any], values: Sequence[object], pool: BufferPool
) -> np.ndarray | torch.Tensor:
    require_alike(arrays, lambda array: tuple(array.shape), "shape", _FIX_UNEVEN)
    if schema.is_tensor(arrays[0]):  # NumPy lacks their dtype.
        import torch

        return torch.stack(arrays)
    arrays = in_one_dtype(arrays, values)
    stacked = pool.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    if not is_interleaved_rgb(arrays[0]):
        return _widen_integers(np.stack(arrays, out=stacked))
    for array, row in zip(arrays, stacked, strict=True):
        copy_image(array, row)
    return stacked


def _widen_integers(column: np.ndarray) -> np.ndarray:
    """Makes int64 of integer scalars, as losses and embeddings expect. uint64 would not fit."""
    if column.ndim == 1 and column.dtype.kind in "iu" and column.dtype != np.uint64:
        return column.astype(np.int64, copy=False)
    return column


def _is_surely_numeric(value: object, array: object) -> bool:
    """An empty list may just as well be one of strings."""
    return array is not None and not is_empty_list(value)


def _is_photo(value: object) -> bool:
    if isinstance(value, Pixels):
        return value.is_photo
    return schema.is_pillow_image(value)


def _is_mask(value: object) -> bool:
    if isinstance(value, Pixels):
        return value.mode == MASK
    return isinstance(value, ClassNumbers)


def _refuse_photos_among_masks(values: Sequence[object]) -> None:
    masks = [item for item, value in enumerate(values) if _is_mask(value)]
    if masks and any(map(_is_photo, values)):
        raise Mismatch(masks[0], f"is a mask, but others are photos. {PALETTE_PHOTOS}")
