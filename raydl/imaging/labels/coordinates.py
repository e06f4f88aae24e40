"""What boxes, keypoints and camera matrices share: all are held as floats in pixels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from raydl.core import schema, tv_tensors
from raydl.core.tree import Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels import formats
from raydl.imaging.labels.bound_field import BoundField, LostBinding

if TYPE_CHECKING:
    import torch


class Coordinates(BoundField):
    """Holds floats in pixels, whatever format and dtype they are delivered in."""

    value: np.ndarray

    def map_value(self, change: Callable[[Tree], Tree]) -> Self:
        value = change(self.user_value())
        field = self
        if self.typed_original is not None:
            field = self.copy_with(typed_original=value)
        return field.with_value(value).copy_with(dtype=np.asarray(value).dtype)

    def _parse(self, value: object, format: str) -> tuple[np.ndarray, np.dtype]:
        """Returns the value as floats, and the dtype to deliver it in."""
        numbers = as_floats(value)
        dtype = numbers.dtype
        if self.typed_original is not None:
            dtype = _numpy_dtype(self.typed_original)
        # Converting back to the user's format must not round them.
        if self.typed_original is not None or formats.is_normalized(format):
            numbers = numbers.astype(np.float64)
        return numbers, dtype

    def _in_user_type(self, values: np.ndarray) -> np.ndarray | torch.Tensor:
        dtype = self.dtype or values.dtype
        if dtype.kind != "f":
            values = np.rint(values)
        return tv_tensors.like(self.typed_original, values.astype(dtype, copy=False), self.size)

    def _require_matching_canvas(self, value: object) -> None:
        canvas = tv_tensors.canvas_of(value)
        if canvas and canvas != self.size:
            raise ArgumentError(
                f"its canvas_size is {canvas}, but its image is {self.size[0]}x{self.size[1]}."
            )

    def _require_format(self, what: str, values: np.ndarray, format: str, argument: str) -> None:
        if max(self.size) > 1 and formats.contradicts(values, format):
            problem = formats.describe_contradiction(what, values, format, argument)
            raise LostBinding(f"{problem} That is an argument of Decode({what}=...).")


def as_floats(value: Tree) -> np.ndarray:
    """Returns a float array. float64 arrays stay so, and lists and integers become float32."""
    if value is None:
        return np.empty(0, np.float32)
    if schema.is_tensor(value) and "bfloat16" in str(value.dtype):
        value = value.float()
    try:
        array = np.asarray(value)
        if array.dtype == np.float64 and hasattr(value, "dtype"):
            return array.copy(order="K")
        return array.astype(np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"expected an array of numbers, not {value!r:.60}.") from None


def project(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies an affine 3x3 matrix to points of shape (..., 2)."""
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def _numpy_dtype(tensor: torch.Tensor) -> np.dtype:
    name = schema.dtype_name(tensor.dtype)
    if name == "bfloat16":
        return np.dtype(np.float32)
    return np.dtype(name)
