"""Turns the values of one field into arrays of one dtype, with no number changed on the way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from raydl.batching.image_stacking import as_pixels
from raydl.batching.mismatch import Mismatch, require_alike
from raydl.core import exact, schema
from raydl.core.columns import Jagged, PerSample, WithNulls
from raydl.core.tree import Tree
from raydl.imaging.lazy_image import Pixels

if TYPE_CHECKING:
    import torch

NUMBERS = (int, float, np.number, np.bool_)
_NUMBERS_AND_ARRAYS = (*NUMBERS, list, np.ndarray)
_FIX_ROUNDING = (
    "Give fill_null= a value for its nulls, state its type in columns=, or keep it with "
    "collate.List()."
)
_FIX_NULLS = "Give fill_null= a value for them, or keep them with collate.List()."


def numeric(value: Any) -> np.ndarray | torch.Tensor | None:
    """Returns an array, a tensor if NumPy lacks the dtype, or `None` for what is no number."""
    if isinstance(value, Pixels) or schema.is_pillow_image(value):
        return as_pixels(value).chw()
    if schema.is_tensor(value):
        try:
            return value.numpy(force=True)
        except TypeError:
            return value
    if not isinstance(value, _NUMBERS_AND_ARRAYS):
        return None
    try:
        array = exact.as_array(value)
    except ValueError:  # It is ragged.
        return None
    return array if array.dtype.kind in "biufc" else None


def each_numeric(values: Sequence[object]) -> list[Any]:
    """Returns `numeric` of each value. It refuses integers that nulls or floats would change."""
    arrays = []
    for item, value in enumerate(values):
        if _holds_nulls(value):
            raise Mismatch(item, f"is {value!r:.60}, with nulls among integers. {_FIX_NULLS}")
        try:
            arrays.append(numeric(value))
        except exact.Rounded as error:
            raise Mismatch(item, f"has floats or nulls too, and {error}. {_FIX_ROUNDING}") from None
    return arrays


def _holds_nulls(value: object) -> bool:
    if not isinstance(value, list):
        return False
    if isinstance(value, WithNulls):
        return True
    is_nested = bool(value) and isinstance(value[0], list | np.ndarray)
    return is_nested and any(map(_holds_nulls, value))


def in_one_dtype(arrays: list[np.ndarray], values: Sequence[object]) -> list[np.ndarray]:
    """Casts the arrays that were made of `values` to the dtype that holds them all."""
    # An empty list says nothing about its type, so its neighbours decide.
    typed = [
        array
        for array, value in zip(arrays, values, strict=True)
        if array.size or not isinstance(value, list)
    ]
    dtype = exact.common_dtype(typed) if typed else np.dtype(np.int64)
    alike = []
    for item, array in enumerate(arrays):
        try:
            alike.append(array if array.dtype == dtype else exact.astype(array, dtype))
        except exact.Rounded as error:
            raise rounded_by_neighbours(item, error) from None
    return alike


def rounded_by_neighbours(item: int, error: exact.Rounded) -> Mismatch:
    return Mismatch(item, f"is beside floats or nulls, and {error}. {_FIX_ROUNDING}")


def as_arrays(values: Sequence[object]) -> list[np.ndarray]:
    """Returns sequences or images as arrays of one dtype. A null is an empty sequence."""
    values = [[] if value is None else value for value in values]
    arrays = each_numeric(values)
    for item, array in enumerate(arrays):
        if not isinstance(array, np.ndarray) or not array.ndim:
            raise _no_array(item, values[item])
    arrays = in_one_dtype(arrays, values)
    # An empty list gets the further axes of its neighbours.
    row_shape = next((array.shape[1:] for array in arrays if array.shape != (0,)), ())
    return [array.reshape(0, *row_shape) if array.shape == (0,) else array for array in arrays]


def _no_array(item: int, value: object) -> Mismatch:
    kind = schema.kind_of(value[0] if isinstance(value, list) else value)
    if kind == schema.BYTES:
        fix = "Decode() it"
    elif kind == schema.TEXT:
        fix = "Lookup() turns strings into numbers"
    else:
        fix = "collate.List() takes anything"
    return Mismatch(item, f"is {value!r:.60}, not an array of numbers. {fix}.")


def as_jagged(arrays: list[np.ndarray]) -> Jagged:
    require_alike(
        arrays,
        aspect=lambda array: array.shape[1:],
        what="rows of shape",
        fix="Only the first axis may differ, except with collate.List() or "
        "collate.Padded(dims=...).",
    )
    return Jagged.of(np.concatenate(arrays), [len(array) for array in arrays])


def is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def typed_empties(values: Sequence[object], kind: schema.Leaf | None) -> Sequence[object]:
    """Gives each empty list the dtype that the schema has for its field, if that knows one."""
    if not isinstance(kind, schema.Array) or kind.shape in ((), (0,)) or kind.dtype == "bfloat16":
        return values
    return [np.empty(0, kind.dtype) if is_empty_list(value) else value for value in values]


def nulls_as_nan(values: list[Any], is_numeric: bool) -> list[Any]:
    """Makes NaN of the nulls among numbers. `is_numeric` decides where there are only nulls."""
    types = set(map(type, values))
    if list in types:
        return [nulls_as_nan(each, is_numeric) if type(each) is list else each for each in values]
    if type(None) not in types:
        return values
    if others := types - {type(None)}:
        is_numeric = all(issubclass(each, NUMBERS) for each in others)
    if not is_numeric:
        return values
    return [math.nan if value is None else value for value in values]


def integers_as_floats(column: Tree) -> Tree:
    if isinstance(column, PerSample | Jagged):
        return replace(column, values=exact.as_floats(column.values))
    return exact.as_floats(column)
