"""The base class of labels that are bound to an image, and the errors that all kinds share.

A label is wrapped in a `BoundField` from the step that binds it until the sample is materialized.
The wrapper names its image by an id, so the label follows that image wherever either field moves.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeGuard

import numpy as np
from typing_extensions import Self

from raydl.core import schema, tv_tensors
from raydl.core.tree import Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops

if TYPE_CHECKING:
    import torch

PALETTE_PHOTOS = (
    "A palette image beside a photo counts as a mask, unless Decode(field=[...]) names it first."
)


class LostBinding(ArgumentError):
    """The steps would part a label from its pixels. That is no fault of any one sample."""


def prefixed(where: str, error: ArgumentError) -> ArgumentError:
    """Returns the error with `where` in front of its message. A `LostBinding` stays one."""
    if isinstance(error, LostBinding):
        return LostBinding(f"{where}: {error}")
    return ArgumentError(f"{where}: {error}")


def named_as_an_image() -> LostBinding:
    """Returns the error for an image step whose `field` names a label."""
    return LostBinding(
        f"it is bound to an image and follows that. Name only the image. {PALETTE_PHOTOS}"
    )


class ImageRef(NamedTuple):
    """Describes an image that labels can be bound to."""

    image_id: Hashable
    size: ops.Size
    # The operations that its EXIF orientation is about to cause.
    to_upright: tuple[ops.Geometric, ...] = ()


@dataclass(frozen=True)
class BoundField:
    """Holds a field's value with the image that it follows. Subclasses say how the value moves.

    One without a value is a template, which holds the arguments of `Decode` until `bind` is called.
    """

    is_in_3d: ClassVar[bool] = False  # Whether it is of a 3D scene, and follows no image.

    value: Tree = None
    image_id: Hashable = None
    size: ops.Size = (0, 0)  # The image's current size.
    per_box: bool = False
    box_format: str = "xyxy"
    keypoint_format: str = "xy"
    mask_fill: float = 0
    states_its_fill: bool = False  # Another library's own fill stands in for an unstated 0.
    flip_pairs: tuple[tuple[int, int], ...] = ()
    is_entry: bool = False  # Whether its field has an entry for each image or frame.
    other_images: tuple[ImageRef, ...] = ()  # It serves these too, so they must move alike.
    typed_original: torch.Tensor | None = None  # It is delivered with this one's type and format.
    dtype: np.dtype | None = None  # Coordinates are delivered in this dtype.
    doubt: str | None = None  # Why the value can still be delivered, but no longer be moved.

    def copy_with(self, **changes: object) -> Self:
        """Works as `dataclasses.replace`, which is too slow for each step on each sample."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def bind(self, value: object) -> Self:
        """Binds a value as it was stored, and refuses one that contradicts what was declared."""
        return self.copy_with(typed_original=_if_typed(value)).with_value(value)

    def rebind(self, value: object) -> Self:
        """Binds what a user's function has made of the value."""
        if self.typed_original is None:
            return self.with_value(value)
        return self.copy_with(typed_original=_if_typed(value)).with_value(value)

    def with_value(self, value: object) -> Self:
        """Returns the same binding for another value, which is in the user's format."""
        return self.copy_with(value=value)

    def user_value(self) -> Tree:
        """Returns the value in the user's format. A mask is still a `LazyImage`."""
        return self.value

    def map_value(self, change: Callable[[Tree], Tree]) -> Self:
        """Applies a function that changes each number by itself, as a cast does."""
        return self.with_value(change(self.user_value()))

    def moved_by(self, op: ops.Geometric) -> Self:
        """Returns the field as it is after its image has been through `op`."""
        self.require_movable()
        return self.copy_with(value=self._moved_value(op), size=op.output_size(self.size))

    def require_movable(self) -> None:
        if self.doubt:
            raise LostBinding(self.doubt)

    def keep_boxes(self, is_kept: np.ndarray) -> Self:
        """Drops the entries of the boxes that are not kept."""
        self._require_an_entry_for_each_box(len(self.value), len(is_kept))
        if not isinstance(self.value, list | tuple):
            return self.copy_with(value=self.value[is_kept])
        if self.value and isinstance(schema.kind_of(self.value), schema.Array):
            return self.copy_with(value=np.asarray(self.value)[is_kept])
        entries = [entry for entry, keep in zip(self.value, is_kept, strict=True) if keep]
        return self.copy_with(value=entries)

    def _moved_value(self, op: ops.Geometric) -> Tree:
        return self.value

    def _require_an_entry_for_each_box(self, entries: int, boxes: int) -> None:
        if self.doubt:
            raise LostBinding(self.doubt)
        if entries != boxes:
            raise ArgumentError(f"a per_box field has {entries} entries for {boxes} boxes.")


class PerBoxValues(BoundField):
    """Holds a value for each box, such as its class. Only dropping boxes changes it."""

    def bind(self, value: object) -> Self:
        return self.with_value(value)

    def require_movable(self) -> None:
        """No doubt stands in the way of a move, which leaves the values as they are."""


class ReturnedImage(BoundField):
    """Holds an image that a user's function returned in another field or in an unusual form.

    It is delivered as the function made it, unless a later image step takes it up. Without an
    `image_id`, nobody knows which labels are its own.
    """


def is_label(value: object) -> TypeGuard[BoundField]:
    return isinstance(value, BoundField) and not isinstance(value, ReturnedImage)


def are_entries(node: object) -> TypeGuard[list[BoundField]]:
    """Returns whether a field is bound as a list, with an entry for each image or frame."""
    return isinstance(node, list) and bool(node) and getattr(node[0], "is_entry", False)


def _if_typed(value: object) -> object | None:
    return value if tv_tensors.canvas_of(value) else None
