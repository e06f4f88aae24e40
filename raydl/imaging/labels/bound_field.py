"""Boxes, keypoints, masks and camera matrices, which follow their image's geometry."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import Self

from raydl.core import schema, tree, tv_tensors
from raydl.core.tree import Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.encoded import mask_pixels, unwrapped
from raydl.imaging.labels import coordinates
from raydl.imaging.lazy_image import MASK, MASKS, LazyImage, Pixels

PALETTE_PHOTOS = (
    "A palette image beside a photo counts as a mask, unless Decode(field=[...]) names it first."
)
_UNKNOWN = "unknown"  # As a leader.
Moves = dict[Hashable, list[ops.Geometric]]  # By the `image_id` of the image that made them.


class LostBinding(ArgumentError):
    """The steps would part a label from its pixels. That is no fault of any one sample."""


def prefixed(where: str, error: ArgumentError) -> ArgumentError:
    return (LostBinding if isinstance(error, LostBinding) else ArgumentError)(f"{where}: {error}")


def named_as_an_image() -> LostBinding:
    """The error for an image step whose `field` names a label."""
    return LostBinding(
        f"it is bound to an image and follows that. Name only the image. {PALETTE_PHOTOS}"
    )


@dataclass(frozen=True)
class BoundField:
    """A field that is bound to an image. This kind never moves: it has an entry for each box."""

    value: Any
    image_id: Hashable
    size: ops.Size  # The image's, as it is now.
    per_box: bool = False
    box_format: str = "xyxy"
    keypoint_format: str = "xy"
    mask_fill: float = 0
    flip_pairs: tuple[tuple[int, int], ...] = ()
    is_entry: bool = False  # Of a field that has one for each image of a list.
    others: tuple[tuple[Hashable, ops.Size], ...] = ()  # More images that it serves, as bound.
    was: tuple[tree.Path, type] | None = None  # For `Lost`.
    model: Any = None  # The typed tensor that it came as. It is delivered as one like that.
    dtype: np.dtype | None = None  # What coordinates are delivered in.
    doubt: str | None = None  # Why it can be delivered, but no longer moved.

    def copy_with(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, which is too slow for each step on each sample."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy

    def starting_with(self, value: object) -> BoundField:
        """Binds a value as it was stored, and refuses one that contradicts what was declared."""
        is_typed = type(self) is not BoundField and tv_tensors.canvas_of(value)
        return self.copy_with(model=value if is_typed else None).holding(value)

    def returned_as(self, value: object) -> BoundField:
        """Binds what a user's function has made of the value."""
        is_typed = self.model is not None and tv_tensors.canvas_of(value)
        return self.copy_with(model=value if is_typed else None).holding(value)

    def holding(self, value: object) -> BoundField:
        """The same binding for a value in the user's form."""
        return self.copy_with(value=value)

    def result(self) -> Any:
        """The value in the user's form; a mask is still an image."""
        return self.value

    def changed(self, change: Callable[[Any], Any]) -> BoundField:
        """The same binding for `change(value)`, which keeps each number in its place."""
        return self.holding(change(self.result()))

    def after(self, op: ops.Geometric) -> BoundField:
        self.require_certainty()
        return self.copy_with(value=self._moved(op), size=op.output_size(self.size))

    def require_certainty(self) -> None:
        if self.doubt:
            raise LostBinding(self.doubt)

    def keeping(self, kept: np.ndarray) -> BoundField:
        """Only the entries of some boxes."""
        self.require_certainty()
        self._check_count(len(self.value), len(kept))
        if isinstance(self.value, list | tuple):
            rest = [item for item, keep in zip(self.value, kept, strict=True) if keep]
            numbers = isinstance(schema.kind_of(self.value), schema.Array) and len(self.value)
            return self.copy_with(value=np.asarray(self.value)[kept] if numbers else rest)
        return self.copy_with(value=self.value[kept])

    def _moved(self, op: ops.Geometric) -> Any:
        return self.value

    @staticmethod
    def _check_count(entries: int, boxes: int) -> None:
        if entries != boxes:
            raise ArgumentError(f"a per_box field has {entries} entries for {boxes} boxes.")


class _Coordinates(BoundField):
    """Held as floats in pixels, whatever format and dtype they are delivered in."""

    def changed(self, change: Callable[[Any], Any]) -> BoundField:
        value = change(self.result())
        model = None if self.model is None else value
        return self.copy_with(model=model).holding(value).copy_with(dtype=np.asarray(value).dtype)

    def _numbers(self, value: Any, format: str) -> tuple[np.ndarray, np.dtype]:
        """Returns them with the dtype to deliver them in."""
        numbers = _floats(value)
        is_typed = self.model is not None
        dtype = _numpy_dtype(self.model) if is_typed else numbers.dtype
        if is_typed or coordinates.is_normalized(format):  # The way back must not round them.
            numbers = numbers.astype(np.float64)
        return numbers, dtype

    def _delivered(self, values: np.ndarray) -> Any:
        dtype = self.dtype or values.dtype
        rounded = values if dtype.kind == "f" else np.rint(values)
        return tv_tensors.like(self.model, rounded.astype(dtype, copy=False), self.size)

    def _require_its_canvas(self, value: object) -> None:
        canvas = tv_tensors.canvas_of(value)
        if canvas and canvas != self.size:
            raise ArgumentError(
                f"its canvas_size is {canvas}, but its image is {self.size[0]}x{self.size[1]}."
            )

    def _require_format(self, what: str, values: np.ndarray, format: str, argument: str) -> None:
        problem = coordinates.contradiction(what, values, format, argument)
        if problem and max(self.size) > 1:
            raise LostBinding(f"{problem} That is an argument of Decode({what}=...).")


class Boxes(_Coordinates):
    """Held as corners. Each step clips them to the image, as torchvision does."""

    def starting_with(self, value: object) -> BoundField:
        if tv_tensors.kind_of(value) == "BoundingBoxes":
            stated = _stated_order(value)
            if coordinates.order_of(self.box_format) not in ("xyxy", stated):
                raise LostBinding(
                    f"box_format is {self.box_format!r}, but the boxes say that they are "
                    f"{stated!r}. Leave out box_format."
                )
            if coordinates.is_normalized(self.box_format):  # Their type cannot say that.
                plain = self.copy_with(box_format=coordinates.NORMALIZED + stated)
                return plain.starting_with(_floats(value))
            self._require_its_canvas(value)
        bound = super().starting_with(value)
        # The dataset's own crop may have left a sliver. Its type or its emptiness shows that.
        has_area = (bound.value[..., 2:] > bound.value[..., :2]).all(axis=-1).any()
        may_be_slivers = bound.model is not None or not has_area
        if not (may_be_slivers and _start_at_the_corner(bound.value)):
            self._require_format("boxes", _floats(value), bound.box_format, "box_format")
        return bound

    def returned_as(self, value: object) -> BoundField:
        bound = super().returned_as(value)
        if tv_tensors.kind_of(value):
            return bound
        numbers = _floats(value)
        has_other_units = coordinates.contradiction("boxes", numbers, self.box_format, "")
        doubt = None
        if has_other_units and not _start_at_the_corner(bound.value):
            doubt = (
                f"a Map has changed the units of boxes that are bound as {self.box_format!r}. Put "
                "it after the geometric steps, or before Decode."
            )
        return replace(bound, doubt=doubt)

    def holding(self, value: object) -> BoundField:
        given = delivered = self.box_format
        if tv_tensors.kind_of(value) == "BoundingBoxes":
            given = _stated_order(value)
            # torchvision has no "yxyx", and gets such boxes as "xyxy".
            if (coordinates.order_of(delivered), given) != ("yxyx", "xyxy"):
                delivered = delivered.replace(coordinates.order_of(delivered), given)
        boxes, dtype = self._numbers(value, delivered)
        if boxes.size and boxes.shape[-1:] != (4,):
            raise ArgumentError(f"boxes must have shape (N, 4), not {boxes.shape}.")
        corners = coordinates.to_corners(
            boxes if boxes.size else boxes.reshape(0, 4), given, self.size
        )
        return self.copy_with(value=corners, box_format=delivered, dtype=dtype)

    def result(self) -> Any:
        return self._delivered(coordinates.from_corners(self.value, self.box_format, self.size))

    def _moved(self, op: ops.Geometric) -> np.ndarray:
        corners = _project(self.value[..., [[0, 1], [2, 1], [0, 3], [2, 3]]], op.matrix(self.size))
        around = np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)
        if getattr(self.model, "clamping_mode", "soft") is not None:
            height, width = op.output_size(self.size)
            around = around.clip(0, [width, height, width, height])
        return around.astype(self.value.dtype)


class Keypoints(_Coordinates):
    """Any shape that ends in (x, y). Further columns, such as a visibility, stay as they are."""

    def starting_with(self, value: object) -> BoundField:
        if tv_tensors.kind_of(value) and coordinates.is_normalized(self.keypoint_format):
            value = _floats(value)  # Their type cannot say that.
        self._require_its_canvas(value)
        bound = super().starting_with(value)
        points = _floats(value)[..., :2]
        self._require_format("keypoints", points, self.keypoint_format, "keypoint_format")
        return bound

    def holding(self, value: object) -> BoundField:
        points, dtype = self._numbers(value, self.keypoint_format)
        points = points.reshape(0, 2) if points.shape == (0,) else points
        if not points.ndim or points.shape[-1] < 2:
            raise ArgumentError(f"keypoints must have shape (..., 2 or more), not {points.shape}.")
        needed = max(map(max, self.flip_pairs), default=-1)
        if points.size and needed >= (points.shape[-2] if points.ndim > 1 else 0):
            raise LostBinding(f"flip_pairs names point {needed}, but the shape is {points.shape}.")
        if tv_tensors.kind_of(value) == "KeyPoints":
            points = self._with_other_columns(points + tv_tensors.HALF_A_PIXEL)
        elif coordinates.is_normalized(self.keypoint_format):
            points[..., :2] *= self.size[::-1]
        return self.copy_with(value=points, dtype=dtype)

    def result(self) -> Any:
        points = self.value.copy()
        if self.model is not None:
            points -= tv_tensors.HALF_A_PIXEL
        elif coordinates.is_normalized(self.keypoint_format):
            points[..., :2] /= self.size[::-1]
        return self._delivered(points)

    def _with_other_columns(self, points: np.ndarray) -> np.ndarray:
        """torchvision takes only x and y."""
        if self.value is None or self.value.shape[-1] == 2:
            return points
        others = self.value[..., 2:].reshape(*points.shape[:-1], self.value.shape[-1] - 2)
        return np.concatenate([points, others], axis=-1)

    def _moved(self, op: ops.Geometric) -> np.ndarray:
        points = self.value.copy()
        matrix = op.matrix(self.size)
        points[..., :2] = _project(points[..., :2], matrix)
        is_mirror = matrix[0, 0] * matrix[1, 1] < matrix[0, 1] * matrix[1, 0]
        return self.swapped(points) if is_mirror else points

    def swapped(self, points: np.ndarray) -> np.ndarray:
        """In a mirror, what was the left eye is the right one."""
        if not (self.flip_pairs and points.size):
            return points
        order = np.arange(points.shape[-2])
        order[np.ravel(self.flip_pairs)] = np.fliplr(self.flip_pairs).ravel()
        return points[..., order, :]


class Intrinsics(_Coordinates):
    """Any matrix whose first three rows give homogeneous pixel coordinates."""

    def starting_with(self, value: object) -> BoundField:
        bound = self.holding(value)
        centres = bound.value[..., :2, 2]
        is_camera = bound.value.shape[-1] == 3 and not bound.value[..., 1:, 0].any()
        if is_camera and centres.size and (np.abs(centres - 0.5) < 0.25).all():
            raise LostBinding(
                "the principal point lies between 0 and 1, but intrinsics must be in pixels. "
                "Multiply the first row by the image's width, and the second by its height."
            )
        return bound

    def holding(self, value: object) -> BoundField:
        matrix = _floats(value)
        if matrix.shape[-2:] not in ((3, 3), (3, 4), (4, 4)):
            raise ArgumentError(f"intrinsics must be 3x3, 3x4 or 4x4, not {matrix.shape}.")
        return self.copy_with(value=matrix, dtype=matrix.dtype)

    def result(self) -> Any:
        return self._delivered(self.value)

    def _moved(self, op: ops.Geometric) -> np.ndarray:
        matrix = self.value.copy()
        matrix[..., :3, :] = op.matrix(self.size) @ matrix[..., :3, :]
        return matrix


class Masks(BoundField):
    """(H, W) or (N, H, W), of any dtype, or an image file whose pixel values are labels."""

    def holding(self, value: object) -> BoundField:
        value = unwrapped(value)
        if isinstance(value, bytes) or schema.is_pillow_image(value):
            value = mask_pixels(value)
        masks = np.asarray(value)
        masks = masks.astype(np.uint8).reshape(0, *self.size) if masks.shape == (0,) else masks
        if masks.ndim not in (2, 3) or masks.shape[-2:] != self.size:
            raise ArgumentError(
                f"masks of {masks.shape} do not fit an image of {self.size[0]}x{self.size[1]}."
            )
        if self.value is None:  # Later, a `Cast` may be the last step, and then nothing is filled.
            self._require_room_for_the_fill(masks.dtype)
        return self.copy_with(value=_mask_image(masks))

    @property
    def count(self) -> int | None:
        """The N of (N, H, W)."""
        return self.value.origin.shape[2] if self.value.origin_mode == MASKS else None

    def finished(self, pixels: Pixels) -> Any:
        """The value in the user's form, given the rendered `result`."""
        return pixels if self.model is None else tv_tensors.like(self.model, pixels.chw())

    def changed(self, change: Callable[[Any], Any]) -> BoundField:
        """The mask must have been rendered, so that the pixels which steps added change too."""
        assert not self.value.recorded
        planes = self.value.origin.transpose(2, 0, 1)
        return self.holding(change(planes if self.value.origin_mode == MASKS else planes[0]))

    def keeping(self, kept: np.ndarray) -> BoundField:
        self._check_count(self.value.origin.shape[2], len(kept))
        return self.copy_with(
            value=replace(
                self.value, origin=self.value.origin.transpose(2, 0, 1)[kept].transpose(1, 2, 0)
            ),
        )

    def _moved(self, op: ops.Geometric) -> LazyImage:
        if isinstance(op, ops.Pad | ops.Affine):
            self._require_room_for_the_fill(self.value.origin.dtype)
        return self.value.then(op.for_masks(self.mask_fill))

    def _require_room_for_the_fill(self, dtype: np.dtype) -> None:
        if dtype.kind != "f" and np.array(self.mask_fill).astype(dtype) != self.mask_fill:
            raise ArgumentError(f"mask_fill={self.mask_fill:g} does not fit masks of {dtype}.")


def _mask_image(masks: np.ndarray) -> LazyImage:
    pixels = masks[..., None] if masks.ndim == 2 else masks.transpose(1, 2, 0)
    kind = schema.Image(pixels.shape[2], pixels.dtype.name)
    mode = MASK if masks.ndim == 2 else MASKS
    return LazyImage(pixels, mode, (pixels.shape[0], pixels.shape[1]), kind)


class Stray(BoundField):
    """An image that a user's function has put in another field. It stays as that function made it
    until an image step takes it up. Without a `image_id`, nobody knows which labels are its own."""


class Lost(BoundField):
    """A new field that may be a bound one, but whose values a user's function has changed."""

    def keeping(self, kept: np.ndarray) -> BoundField:
        raise self._error()

    def _moved(self, op: ops.Geometric) -> Any:
        if self.was and self.was[1] is not BoundField:
            raise self._error()
        return self.value

    def _error(self) -> LostBinding:
        assert self.was
        return LostBinding(
            f"a Map seems to have changed {tree.dotted(self.was[0])!r} and given it another name, "
            "so it cannot follow its image. Put that Map after the geometric steps, or use Rename."
        )


def is_label(value: object) -> bool:
    return isinstance(value, BoundField) and not isinstance(value, Stray)


def as_lazy_image(value: object) -> LazyImage:
    if isinstance(value, Stray):
        image = LazyImage.of(value.value)
        is_known = value.image_id and image.size == value.size
        return replace(image, image_id=value.image_id if is_known else _UNKNOWN)
    if isinstance(value, BoundField):
        raise named_as_an_image()
    return LazyImage.of(value)


def move(sample: Tree, moves: Moves) -> Tree:
    if moves.get(_UNKNOWN):
        raise LostBinding(
            "a Map has put the image in another field, and it is unclear which labels belong to "
            "it. Use Rename or Views, or put that Map after the geometric steps."
        )

    def follow(path: tree.Path, leaf: object) -> Any:
        if not isinstance(leaf, BoundField):
            return leaf
        own = moves.get(leaf.image_id, [])
        for other, size in leaf.others:
            theirs = moves.get(other, [])
            if repr(theirs) != repr(own) or (own and size != leaf.size):
                raise LostBinding(
                    f"{tree.dotted(path)!r} serves several images, which differ in size or move "
                    "differently. Give it one entry for each image."
                )
        for op in own:
            leaf = leaf.after(op)
        if own and leaf.others:
            leaf = replace(leaf, others=tuple((other, leaf.size) for other, _ in leaf.others))
        return leaf

    return tree.map_leaves(sample, follow)


def are_entries(node: object) -> bool:
    return isinstance(node, list) and bool(node) and getattr(node[0], "is_entry", False)


def restacked(entries: list[Any]) -> Any:
    """One array again, if the entries are arrays of one shape."""
    first, is_even = entries[0], len({np.shape(getattr(e, "array", e)) for e in entries}) == 1
    if is_even and isinstance(first, Pixels) and first.mode == MASK:
        return Pixels(np.concatenate([each.array for each in entries], axis=2), mode=MASKS)
    return np.stack(entries) if is_even and isinstance(first, np.ndarray) else entries


def _floats(value: Any) -> np.ndarray:
    """float64 arrays stay so; lists and integers become float32."""
    if schema.is_tensor(value) and "bfloat16" in str(value.dtype):
        value = value.float()
    try:
        array = np.asarray([] if value is None else value)
        is_double = array.dtype == np.float64 and hasattr(value, "dtype")
        return array.astype(np.float64 if is_double else np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"expected an array of numbers, not {value!r:.60}.") from None


def _start_at_the_corner(corners: np.ndarray) -> bool:
    """A crop can leave less than a pixel of a box, but then the box starts at the corner."""
    return not (corners[..., :2] > 1e-3).any()


def _numpy_dtype(tensor: Any) -> np.dtype:
    name = schema.dtype_name(tensor.dtype)
    return np.dtype(np.float32 if name == "bfloat16" else name)


def _stated_order(boxes: Any) -> str:
    order: str = boxes.format.name.lower()
    if order not in coordinates.BOX_ORDERS:
        raise LostBinding(
            f"raydl's transforms cannot move rotated boxes ({boxes.format.name}). Use "
            "torchvision's, in a Map over the whole sample."
        )
    return order


def _project(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]
