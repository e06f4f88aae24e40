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
from raydl.imaging.picture import MASK, MASKS, Picture

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
Moves = dict[Hashable, list[ops.Geometric]]  # By the `leader` of the picture that made them.


@dataclass(frozen=True)
class Follower:
    """A field that is bound to an image. This kind never moves: it has an entry for each box."""

    value: Any
    leader: Hashable
    size: ops.Size  # The image's, as it is now.
    per_box: bool = False
    box_format: str = "xyxy"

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
        return replace(self, value=points)

    def _moved(self, op: ops.Geometric) -> np.ndarray:
        points = self.value.copy()
        points[..., :2] = _project(points[..., :2], op.matrix(self.size))
        return points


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
        pixels = masks[..., None] if masks.ndim == 2 else masks.transpose(1, 2, 0)
        kind = schema.Image(pixels.shape[2], pixels.dtype.name)
        mode = MASK if masks.ndim == 2 else MASKS
        return replace(self, value=Picture(pixels, mode, self.size, kind))

    def keeping(self, kept: np.ndarray) -> Follower:
        self._check_count(self.value.origin.shape[2], len(kept))
        return replace(self, value=replace(self.value, origin=self.value.origin[..., kept]))

    def _moved(self, op: ops.Geometric) -> Picture:
        return self.value.then(op.for_masks())


def move(sample: Tree, moves: Moves) -> Tree:
    def follow(_: tree.Path, leaf: object) -> Any:
        if isinstance(leaf, Follower):
            for op in moves.get(leaf.leader, ()):
                leaf = leaf.after(op)
        return leaf

    return tree.map_leaves(sample, follow)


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
