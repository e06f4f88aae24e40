"""Bounding boxes that follow their image."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from raydl.core import tv_tensors
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels import formats
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.coordinates import Coordinates, as_floats, project

if TYPE_CHECKING:
    import torch
    from torchvision.tv_tensors import BoundingBoxes

_FOUR_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]  # As columns of (left, top, right, bottom).


class Boxes(Coordinates):
    """Holds boxes as corners. Each step clips them to the image, as torchvision does."""

    def bind(self, value: object) -> Self:
        if _is_typed(value):
            order = self._require_matching_order(value)
            if formats.is_normalized(self.box_format):
                # Their type says that they are in pixels, so they are bound as a plain array.
                return self.copy_with(box_format=formats.NORMALIZED + order).bind(as_floats(value))
            self._require_matching_canvas(value)
        bound = super().bind(value)
        if not _may_be_slivers(bound):
            self._require_format("boxes", as_floats(value), bound.box_format, "box_format")
        return bound

    def rebind(self, value: object) -> Self:
        bound = super().rebind(value)
        if tv_tensors.kind_of(value):
            return bound
        has_other_units = formats.contradicts(as_floats(value), self.box_format)
        if not has_other_units or _start_at_the_corner(bound.value):
            return bound.copy_with(doubt=None)
        return bound.copy_with(
            doubt=f"a Map has changed the units of boxes that are bound as {self.box_format!r}. "
            "Put it after the geometric steps, or before Decode."
        )

    def with_value(self, value: object) -> Self:
        given_format = self.box_format
        delivered_format = self.box_format
        if _is_typed(value):
            given_format = _order_of_typed(value)
            old_order = formats.order_of(self.box_format)
            # torchvision has no "yxyx", and gets such boxes as "xyxy". That is no change of format.
            if (old_order, given_format) != ("yxyx", "xyxy"):
                delivered_format = self.box_format.replace(old_order, given_format)
        boxes, dtype = self._parse(value, delivered_format)
        if not boxes.size:
            boxes = boxes.reshape(0, 4)
        if boxes.shape[-1:] != (4,):
            raise ArgumentError(f"boxes must have shape (N, 4), not {boxes.shape}.")
        corners = formats.to_corners(boxes, given_format, self.size)
        return self.copy_with(value=corners, box_format=delivered_format, dtype=dtype)

    def user_value(self) -> np.ndarray | torch.Tensor:
        return self._in_user_type(formats.from_corners(self.value, self.box_format, self.size))

    def clipped(self) -> np.ndarray:
        """Returns the corners of what lies inside the image."""
        return self.value.clip(0, formats.corner_limits(self.size))

    def _moved_value(self, op: ops.Geometric) -> np.ndarray:
        points = project(self.value[..., _FOUR_CORNERS], op.matrix(self.size))
        corners = np.concatenate([points.min(axis=-2), points.max(axis=-2)], axis=-1)
        if getattr(self.typed_original, "clamping_mode", "soft") is not None:
            corners = corners.clip(0, formats.corner_limits(op.output_size(self.size)))
        return corners.astype(self.value.dtype)

    def _require_matching_order(self, typed: BoundingBoxes) -> str:
        """Returns the order that typed boxes state, unless `Decode` was given another."""
        order = _order_of_typed(typed)
        if formats.order_of(self.box_format) not in ("xyxy", order):
            raise LostBinding(
                f"box_format is {self.box_format!r}, but the boxes say that they are "
                f"{order!r}. Leave out box_format."
            )
        return order


def _may_be_slivers(boxes: Boxes) -> bool:
    """Returns whether the dataset's own crop may have left less than a pixel of each box."""
    has_area = (boxes.value[..., 2:] > boxes.value[..., :2]).all(axis=-1).any()
    if has_area and boxes.typed_original is None:
        return False
    return _start_at_the_corner(boxes.value)


def _start_at_the_corner(corners: np.ndarray) -> bool:
    """A crop can leave less than a pixel of a box, but then the box starts at the corner."""
    return not (corners[..., :2] > 1e-3).any()


def _is_typed(value: object) -> bool:
    return tv_tensors.kind_of(value) == "BoundingBoxes"


def _order_of_typed(boxes: BoundingBoxes) -> str:
    order: str = boxes.format.name.lower()
    if order not in formats.BOX_ORDERS:
        raise LostBinding(
            f"raydl's transforms cannot move rotated boxes ({boxes.format.name}). Use "
            "torchvision's, in a Map over the whole sample."
        )
    return order
