"""Camera matrices that follow their image."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels.bound_field import LostBinding
from raydl.imaging.labels.coordinates import Coordinates, as_floats

if TYPE_CHECKING:
    import torch


class Intrinsics(Coordinates):
    """Holds matrices whose first three rows give homogeneous pixel coordinates."""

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
