"""The bound fields of a 3D scene. Their type tells later steps what an earlier one has declared.

The scene is right-handed, with z up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
from typing_extensions import Self

from raydl.core import tree
from raydl.core.tree import Axis, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.bound_field import BoundField, PerBoxValues
from raydl.imaging.labels.coordinates import as_floats
from raydl.imaging.scene import clouds
from raydl.imaging.scene.extent import Extent

BOX_WIDTHS = (7, 9)
BOX_SHAPE = "(N, 7) for x, y, z, length, width, height and yaw, or (N, 9) with vx and vy"
MATRIX_SHAPES = ((4, 4), (3, 4))
_MOST_FRAMES = 64  # A longer first axis is rather the height of a depth camera's points.


class Move:
    """Holds a 4x4 matrix that mirrors x or y, turns about z, scales evenly and shifts."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix
        self._inverse = np.linalg.inv(matrix)

    def undone_before(self, matrices: np.ndarray) -> np.ndarray:
        """Changes matrices that take the scene's points, so that moved ones give the same."""
        return (matrices @ self._inverse).astype(matrices.dtype)


@dataclass(frozen=True)
class RowsId:
    """Stands in the place of an image's id, for a scene's field and those with its rows."""

    path: Path


@dataclass(frozen=True)
class SceneField(BoundField):
    """Holds an array, or a list of arrays with one for each frame or camera."""

    is_in_3d = True
    rank: int = 0  # Its place among the names of its argument.

    def with_value(self, value: object) -> Self:
        return self.copy_with(value=_as_arrays(value))

    def rebind(self, value: object) -> Self:
        """A function may turn the field into anything, so long as no 3D step follows."""
        try:
            return self.with_value(value).copy_with(doubt=None)
        except ArgumentError as error:
            return self.copy_with(value=value, doubt=f"after a Map, {error} Put that Map last.")

    def map_value(self, change: Callable[[Tree], Tree]) -> Self:
        return self.copy_with(value=_each(self.value, change))

    def moved_with_scene(self, move: Move) -> Self:
        return self.copy_with(value=self._moved_value_with(self.value, move))

    def _moved_value_with(self, value: Tree, move: Move) -> Tree:
        if isinstance(value, list):
            return as_frames(value, [self._moved_value_with(item, move) for item in value])
        if not value.size:
            return value
        return self._moved_array(value, move)

    def _moved_array(self, array: np.ndarray, move: Move) -> np.ndarray:
        """Returns a new array of floats."""
        raise NotImplementedError


@dataclass(frozen=True)
class Rows(SceneField):
    """Holds boxes or points: an (N, columns) array, or one for each frame of a window."""

    extent: Extent | None = None  # All rows lie within it, if a step has seen to that.

    @property
    def has_frames(self) -> bool:
        return isinstance(self.value, list) or self.value.ndim > 2

    @property
    def frames(self) -> list[np.ndarray]:
        """The rows of each frame. Without frames, the list has one item."""
        frames = list(self.value) if self.has_frames else [self.value]
        for frame in frames:
            if frame.ndim > 2:
                raise ArgumentError(f"a frame must have two axes, not the shape {frame.shape}.")
        return frames

    def with_value(self, value: object) -> Self:
        """A window is one array or a list, as its frames are even or not. Both become an axis."""
        rows = _as_arrays(value)
        if not isinstance(rows, list) and _is_a_window(rows):
            rows = list(rows)
        if isinstance(rows, list):
            return self.copy_with(value=Axis(map(self._checked, rows)))
        return self.copy_with(value=self._checked(rows))

    def _checked(self, rows: Tree) -> np.ndarray:
        if isinstance(rows, list):
            raise ArgumentError("it has lists of frames within lists. Give each a field.")
        if rows.shape == (0,):  # An empty list tells neither its columns nor its dtype.
            return np.empty(0, np.float32)
        self.require_shape(rows.shape)
        return rows

    @staticmethod
    def require_shape(shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def moved_with_scene(self, move: Move) -> Self:
        return super().moved_with_scene(move).copy_with(extent=None)

    def centres(self, rows: np.ndarray) -> np.ndarray:
        """Returns an array whose first three columns say where each row of a frame is."""
        return rows


@dataclass(frozen=True)
class Boxes3D(Rows):
    origin: str = "center"  # What z is the height of.

    @staticmethod
    def require_shape(shape: tuple[int, ...]) -> None:
        if len(shape) < 2 or shape[-1] not in BOX_WIDTHS:
            raise ArgumentError(f"3D boxes must have the shape {BOX_SHAPE}, not {shape}.")

    def centres(self, rows: np.ndarray) -> np.ndarray:
        if self.origin == "center":
            return rows
        centres = as_floats(rows[:, :3])
        centres[:, 2] += rows[:, 5] / 2
        return centres

    def _moved_array(self, array: np.ndarray, move: Move) -> np.ndarray:
        (xx, xy, _), (yx, yy, _), (_, _, scale) = move.matrix[:3, :3].tolist()
        array = as_floats(array)
        boxes = array.astype(np.float64)
        boxes[..., :3] = boxes[..., :3] @ move.matrix[:3, :3].T + move.matrix[:3, 3]
        boxes[..., 3:6] *= scale

        is_mirrored = xx * yy < xy * yx
        yaw = -boxes[..., 6] if is_mirrored else boxes[..., 6]
        yaw = yaw + math.atan2(yx, xx)
        boxes[..., 6] = yaw - math.tau * np.rint(yaw / math.tau)
        if boxes.shape[-1] == 9:
            boxes[..., 7:] = boxes[..., 7:] @ move.matrix[:2, :2].T
        return boxes.astype(array.dtype)


class Points(Rows):
    @staticmethod
    def require_shape(shape: tuple[int, ...]) -> None:
        if len(shape) < 2 or shape[-1] < 3:
            raise ArgumentError(f"points must have the shape (N, 3) or more columns, not {shape}.")
        if 3 <= shape[-2] <= 8 and shape[-1] > 512:
            raise ArgumentError(f"points must have a row each, but have {shape}. Transpose them.")

    def _moved_array(self, array: np.ndarray, move: Move) -> np.ndarray:
        return clouds.moved(array, move.matrix)


@dataclass(frozen=True)
class Extrinsics(SceneField):
    """Holds 4x4 or 3x4 matrices with any leading axes."""

    to_scene: bool = False  # Whether they lead from the camera to the scene, and not back.

    def with_value(self, value: object) -> Self:
        bound = super().with_value(value)
        try:
            shape = np.shape(bound.value)
        except ValueError:
            raise ArgumentError("extrinsics must all have one shape.") from None
        if shape[-2:] not in MATRIX_SHAPES and shape != (0,):
            raise ArgumentError(f"extrinsics must be 4x4 or 3x4, not {shape}.")
        return bound

    @property
    def scene_to_camera(self) -> np.ndarray:
        """The matrices as (..., 4, 4). Those of a missing camera, which are zeros, stay so."""
        given = np.asarray(self.value, np.float64)
        if given.shape[-2] == 4 and not self.to_scene:
            return given
        matrices = np.zeros((*given.shape[:-2], 4, 4))
        matrices[..., :3, :] = given[..., :3, :]
        matrices[..., 3, 3] = 1
        is_camera = np.isfinite(given).all(axis=(-2, -1)) & given[..., :3, :3].any(axis=(-2, -1))
        matrices[~is_camera] = 0
        if self.to_scene:
            matrices[is_camera] = np.linalg.inv(matrices[is_camera])
        return matrices

    def _moved_array(self, array: np.ndarray, move: Move) -> np.ndarray:
        array = as_floats(array)
        if not self.to_scene:
            return move.undone_before(array)
        matrices = move.matrix[:3, :3] @ array[..., :3, :]
        has_camera = array[..., :3, :3].any(axis=(-2, -1))
        matrices[..., 3] += move.matrix[:3, 3] * np.expand_dims(has_camera, -1)
        array[..., :3, :] = matrices
        return array


class DrawnMove(SceneField):
    """Holds the 4x4 matrix from the stored scene to the moved one."""

    def _moved_array(self, array: np.ndarray, move: Move) -> np.ndarray:
        return (move.matrix @ array).astype(array.dtype)


@dataclass(frozen=True)
class PerRowValues(PerBoxValues):
    """Holds a value for each box or point of the field that has its `image_id`."""

    is_in_3d = True
    has_frames: bool = False

    def map_value(self, change: Callable[[Tree], Tree]) -> Self:
        if self.has_frames:
            return self.with_value(as_frames(self.value, list(map(change, self.value))))
        return super().map_value(change)


@dataclass(frozen=True)
class Heat(BoundField):
    """Holds a (classes, height, width) heatmap. Its `doubt` stops steps that would outdate it."""

    stride: float = 1
    extent: Extent | None = None  # For the bird's-eye view.


def is_of_scene(leaf: object) -> TypeGuard[BoundField]:
    """Returns whether a 3D step has bound a field, or the one that a `Map` has made it from."""
    if not isinstance(leaf, BoundField):
        return False
    if leaf.is_in_3d:
        return True
    original: Hashable = leaf.image_id
    while isinstance(original, tuple):  # As `as_copy` makes them.
        original = original[0]
    return isinstance(original, RowsId)


def as_frames(like: Tree, frames: Sequence[Tree]) -> Tree:
    """Returns the frames as a list if `like` is a list of arrays, and otherwise as an axis."""
    if type(like) is list and tree.is_branch(like):
        return list(frames)
    return Axis(frames)


def _is_a_window(rows: np.ndarray) -> bool:
    is_all_empty = rows.shape[1:] == (0,)
    return is_all_empty or (rows.ndim == 3 and 0 < len(rows) <= _MOST_FRAMES)


def _each(value: Tree, change: Callable[[Tree], Tree]) -> Tree:
    if isinstance(value, list):
        return as_frames(value, [_each(item, change) for item in value])
    return change(value)


def _as_arrays(value: Tree) -> Tree:
    """Makes one array of a value. A list of arrays, or of frames that differ in size, stays one."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return value
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value)
    if isinstance(value, list | tuple) and _has_uneven_or_whole_items(value):
        return as_frames(value, list(map(_as_arrays, value)))
    return as_floats(value)


def _has_uneven_or_whole_items(items: Sequence[Tree]) -> bool:
    if not all(hasattr(item, "__len__") and not isinstance(item, str | dict) for item in items):
        return False
    if any(not len(item) for item in items):
        return True
    if not items or not hasattr(items[0][0], "__len__"):  # Each item is a single row.
        return False
    return tree.is_branch(items) or len(set(map(len, items))) > 1
