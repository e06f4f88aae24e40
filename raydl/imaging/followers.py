"""Boxes, keypoints, masks and camera matrices, which follow their image's geometry."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydl.core import schema, tree
from raydl.core.tree import Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.encoded import mask_pixels, unwrapped
from raydl.imaging.picture import MASK, MASKS, Picture, Pixels

_UNKNOWN = "unknown"  # As a leader.
BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
Moves = dict[Hashable, list[ops.Geometric]]  # By the `leader` of the picture that made them.


class LostBinding(ArgumentError):
    """The steps would part a label from its pixels. That is no fault of any one sample."""


def prefixed(where: str, error: ArgumentError) -> ArgumentError:
    return (LostBinding if isinstance(error, LostBinding) else ArgumentError)(f"{where}: {error}")


@dataclass(frozen=True)
class Follower:
    """A field that is bound to an image. This kind never moves: it has an entry for each box."""

    value: Any
    leader: Hashable
    size: ops.Size  # The image's, as it is now.
    per_box: bool = False
    box_format: str = "xyxy"
    mask_fill: float = 0
    flip_pairs: tuple[tuple[int, int], ...] = ()
    is_entry: bool = False  # Of a field that has one for each image of a list.
    others: tuple[tuple[Hashable, ops.Size], ...] = ()  # More images that it serves, as bound.
    was: tuple[tree.Path, type] | None = None  # For `Lost`.

    def holding(self, value: object) -> Follower:
        """The same binding for a value in the user's form."""
        return replace(self, value=value)

    def result(self) -> Any:
        """The value in the user's form; a mask is still a picture."""
        return self.value

    def after(self, op: ops.Geometric) -> Follower:
        return replace(self, value=self._moved(op), size=op.output_size(self.size))

    def keeping(self, kept: np.ndarray) -> Follower:
        """Only the entries of some boxes."""
        self._check_count(len(self.value), len(kept))
        if isinstance(self.value, list | tuple):
            rest = [item for item, keep in zip(self.value, kept, strict=True) if keep]
            numbers = isinstance(schema.kind_of(self.value), schema.Array) and len(self.value)
            return replace(self, value=np.asarray(self.value)[kept] if numbers else rest)
        return replace(self, value=self.value[kept])

    def _moved(self, op: ops.Geometric) -> Any:
        return self.value

    @staticmethod
    def _check_count(entries: int, boxes: int) -> None:
        if entries != boxes:
            raise ArgumentError(f"a per_box field has {entries} entries for {boxes} boxes.")


class Boxes(Follower):
    """Held as corners. Each step clips them to the image, as torchvision does."""

    def holding(self, value: object) -> Follower:
        boxes = _floats(value)
        if boxes.size and boxes.shape[-1:] != (4,):
            raise ArgumentError(f"boxes must have shape (N, 4), not {boxes.shape}.")
        start, extent = np.split(boxes if boxes.size else boxes.reshape(0, 4), 2, axis=-1)
        if self.box_format == "cxcywh":
            start = start - extent / 2
        end = extent if self.box_format == "xyxy" else start + extent
        return replace(self, value=np.concatenate([start, end], axis=-1))

    def result(self) -> np.ndarray:
        if self.box_format == "xyxy":
            return self.value
        start, end = self.value[..., :2], self.value[..., 2:]
        anchor = start if self.box_format == "xywh" else (start + end) / 2
        return np.concatenate([anchor, end - start], axis=-1)

    def _moved(self, op: ops.Geometric) -> np.ndarray:
        corners = _project(self.value[..., [[0, 1], [2, 1], [0, 3], [2, 3]]], op.matrix(self.size))
        height, width = op.output_size(self.size)
        around = np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1)
        return around.clip(0, [width, height, width, height]).astype(self.value.dtype)


class Keypoints(Follower):
    """Any shape that ends in (x, y). Further columns, such as a visibility, stay as they are."""

    def holding(self, value: object) -> Follower:
        points = _floats(value)
        points = points.reshape(0, 2) if points.shape == (0,) else points
        if not points.ndim or points.shape[-1] < 2:
            raise ArgumentError(f"keypoints must have shape (..., 2 or more), not {points.shape}.")
        needed = max(map(max, self.flip_pairs), default=-1)
        if points.size and needed >= (points.shape[-2] if points.ndim > 1 else 0):
            raise LostBinding(f"flip_pairs names point {needed}, but the shape is {points.shape}.")
        return replace(self, value=points)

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


class Intrinsics(Follower):
    """Any matrix whose first three rows give homogeneous pixel coordinates."""

    def holding(self, value: object) -> Follower:
        matrix = _floats(value)
        if matrix.shape[-2:] not in ((3, 3), (3, 4), (4, 4)):
            raise ArgumentError(f"intrinsics must be 3x3, 3x4 or 4x4, not {matrix.shape}.")
        return replace(self, value=matrix)

    def _moved(self, op: ops.Geometric) -> np.ndarray:
        matrix = self.value.copy()
        matrix[..., :3, :] = op.matrix(self.size) @ matrix[..., :3, :]
        return matrix


class Masks(Follower):
    """(H, W) or (N, H, W), of any dtype, or an image file whose pixel values are labels."""

    def holding(self, value: object) -> Follower:
        value = unwrapped(value)
        if isinstance(value, bytes) or schema.is_pillow_image(value):
            value = mask_pixels(value)
        masks = np.asarray(value)
        masks = masks.astype(np.uint8).reshape(0, *self.size) if masks.shape == (0,) else masks
        if masks.ndim not in (2, 3) or masks.shape[-2:] != self.size:
            raise ArgumentError(
                f"masks of {masks.shape} do not fit an image of {self.size[0]}x{self.size[1]}."
            )
        if (
            self.mask_fill
            and masks.dtype.kind != "f"
            and np.array(self.mask_fill).astype(masks.dtype) != self.mask_fill
        ):
            raise ArgumentError(f"mask_fill={self.mask_fill} does not fit masks of {masks.dtype}.")
        pixels = masks[..., None] if masks.ndim == 2 else masks.transpose(1, 2, 0)
        kind = schema.Image(pixels.shape[2], pixels.dtype.name)
        mode = MASK if masks.ndim == 2 else MASKS
        return replace(self, value=Picture(pixels, mode, self.size, kind))

    def keeping(self, kept: np.ndarray) -> Follower:
        self._check_count(self.value.origin.shape[2], len(kept))
        return replace(
            self,
            value=replace(
                self.value, origin=self.value.origin.transpose(2, 0, 1)[kept].transpose(1, 2, 0)
            ),
        )

    def _moved(self, op: ops.Geometric) -> Picture:
        return self.value.then(op.for_masks(self.mask_fill))


class Stray(Follower):
    """An image that a user's function has put in another field. It stays as that function made it
    until an image step takes it up. Without a `leader`, nobody knows which labels are its own."""


class Lost(Follower):
    """A new field that may be a bound one, but whose values a user's function has changed."""

    def keeping(self, kept: np.ndarray) -> Follower:
        raise self._error()

    def _moved(self, op: ops.Geometric) -> Any:
        if self.was and self.was[1] is not Follower:
            raise self._error()
        return self.value

    def _error(self) -> LostBinding:
        assert self.was
        return LostBinding(
            f"a Map seems to have changed {tree.dotted(self.was[0])!r} and given it another name, "
            "so it cannot follow its image. Put that Map after the geometric steps, or use Rename."
        )


def as_picture(value: object) -> Picture:
    if isinstance(value, Stray):
        picture = Picture.of(value.value)
        is_known = value.leader and picture.size == value.size
        return replace(picture, leader=value.leader if is_known else _UNKNOWN)
    if isinstance(value, Follower):
        raise ArgumentError("it is bound to an image and follows that. Name only the image.")
    return Picture.of(value)


def move(sample: Tree, moves: Moves) -> Tree:
    if moves.get(_UNKNOWN):
        raise LostBinding(
            "a Map has put the image in another field, and it is unclear which labels belong to "
            "it. Use Rename or Views, or put that Map after the geometric steps."
        )

    def follow(path: tree.Path, leaf: object) -> Any:
        if not isinstance(leaf, Follower):
            return leaf
        own = moves.get(leaf.leader, [])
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


def _floats(value: object) -> np.ndarray:
    """float64 arrays stay so; lists and integers become float32."""
    try:
        array = np.asarray([] if value is None else value)
        is_double = array.dtype == np.float64 and hasattr(value, "dtype")
        return array.astype(np.float64 if is_double else np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"expected an array of numbers, not {value!r:.60}.") from None


def _project(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]
