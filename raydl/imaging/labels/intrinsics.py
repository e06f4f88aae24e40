"""Camera matrices that follow their image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels import outlines
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.coordinates import Coordinates, as_floats

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Intrinsics(Coordinates):
    """Holds matrices whose first three rows give homogeneous pixel coordinates."""

    starts_in_scene: bool = False  # Whether a 3D step has declared that they take its points.
    # The image's size before the first step that added pixels, and the steps from that one on.
    size_before_filling: ops.Size | None = None
    moves_since: tuple[ops.Geometric, ...] = ()

    def outline(self) -> outlines.Outline:
        """Returns the part of the image that shows what the camera saw."""
        size = self.size_before_filling or self.size
        outline = outlines.whole(size)
        for op in self.moves_since:
            matrix = op.matrix(size)
            size = op.output_size(size)
            outline = outlines.moved(outline, matrix, size)
        return outline

    def bind(self, value: object) -> Self:
        bound = self.with_value(value)
        if _look_normalized(bound.value):
            raise LostBinding(
                "the principal point lies between 0 and 1, but intrinsics must be in pixels. "
                "Multiply the first row by the image's width, and the second by its height."
            )
        return bound

    def with_value(self, value: object) -> Self:
        matrices = as_floats(value)
        if matrices.shape[-2:] not in ((3, 3), (3, 4), (4, 4)):
            raise ArgumentError(f"intrinsics must be 3x3, 3x4 or 4x4, not {matrices.shape}.")
        return self.copy_with(value=matrices, dtype=matrices.dtype)

    def rebind(self, value: object) -> Self:
        bound = super().rebind(value)
        if np.array_equal(bound.value, self.value):
            return bound
        return bound.copy_with(size_before_filling=None, moves_since=())

    def moved_by(self, op: ops.Geometric) -> Self:
        moved = super().moved_by(op)
        if not (self.moves_since or isinstance(op, ops.Pad | ops.Affine)):
            return moved
        size = self.size_before_filling or self.size
        return moved.copy_with(size_before_filling=size, moves_since=(*self.moves_since, op))

    def user_value(self) -> np.ndarray | torch.Tensor:
        return self._in_user_type(self.value)

    def _moved_value(self, op: ops.Geometric) -> np.ndarray:
        matrices = self.value.copy()
        matrices[..., :3, :] = op.matrix(self.size) @ matrices[..., :3, :]
        return matrices


def _look_normalized(matrices: np.ndarray) -> bool:
    """Returns whether they are camera matrices whose principal point lies near (0.5, 0.5)."""
    is_camera = matrices.shape[-1] == 3 and not matrices[..., 1:, 0].any()
    principal_points = matrices[..., :2, 2]
    if not (is_camera and principal_points.size):
        return False
    return bool((np.abs(principal_points - 0.5) < 0.25).all())
