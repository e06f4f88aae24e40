"""Keypoints that follow their image."""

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


class Keypoints(Coordinates):
    """Holds points of shape (..., 2 or more). Columns after x and y, such as a visibility, stay."""

    def bind(self, value: object) -> Self:
        if tv_tensors.kind_of(value) and formats.is_normalized(self.keypoint_format):
            # Their type says that they are in pixels, so they are bound as a plain array.
            value = as_floats(value)
        self._require_matching_canvas(value)
        bound = super().bind(value)
        points = as_floats(value)[..., :2]
        self._require_format("keypoints", points, self.keypoint_format, "keypoint_format")
        return bound

    def with_value(self, value: object) -> Self:
        points, dtype = self._parse(value, self.keypoint_format)
        if points.shape == (0,):
            points = points.reshape(0, 2)
        if not points.ndim or points.shape[-1] < 2:
            raise ArgumentError(f"keypoints must have shape (..., 2 or more), not {points.shape}.")
        self._require_the_points_of_flip_pairs(points)
        if tv_tensors.kind_of(value) == "KeyPoints":
            points = self._with_extra_columns(points + tv_tensors.HALF_A_PIXEL)
        elif formats.is_normalized(self.keypoint_format):
            points[..., :2] *= self.size[::-1]
        return self.copy_with(value=points, dtype=dtype)

    def user_value(self) -> np.ndarray | torch.Tensor:
        points = self.value.copy()
        if self.typed_original is not None:
            points -= tv_tensors.HALF_A_PIXEL
        elif formats.is_normalized(self.keypoint_format):
            points[..., :2] /= self.size[::-1]
        return self._in_user_type(points)

    def swap_pairs(self, points: np.ndarray) -> np.ndarray:
        """Swaps the points of each flip pair: in a mirror, the left eye becomes the right one."""
        if not (self.flip_pairs and points.size):
            return points
        order = np.arange(points.shape[-2])
        order[np.ravel(self.flip_pairs)] = np.fliplr(self.flip_pairs).ravel()
        return points[..., order, :]

    def _moved_value(self, op: ops.Geometric) -> np.ndarray:
        matrix = op.matrix(self.size)
        points = self.value.copy()
        points[..., :2] = project(points[..., :2], matrix)
        is_mirror = matrix[0, 0] * matrix[1, 1] < matrix[0, 1] * matrix[1, 0]
        if is_mirror:
            return self.swap_pairs(points)
        return points

    def _require_the_points_of_flip_pairs(self, points: np.ndarray) -> None:
        if not (self.flip_pairs and points.size):
            return
        highest = max(map(max, self.flip_pairs))
        if points.ndim < 2 or highest >= points.shape[-2]:
            raise LostBinding(f"flip_pairs names point {highest}, but the shape is {points.shape}.")

    def _with_extra_columns(self, points: np.ndarray) -> np.ndarray:
        """Puts back the columns that torchvision was not given, since it takes only x and y."""
        if self.value is None or self.value.shape[-1] == 2:
            return points
        extra = self.value[..., 2:]
        extra = extra.reshape(*points.shape[:-1], extra.shape[-1])
        return np.concatenate([points, extra], axis=-1)
