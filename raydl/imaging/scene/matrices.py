"""Tells from the numbers of a matrix what it can be. So few numbers are quicker without NumPy."""

import math

import numpy as np

from raydl.errors import ArgumentError

Matrix = list[list[float]]  # Of 3 or 4 rows.

_TOLERANCE = 0.05  # Calibration files are rounded, and a projection is off by hundreds.
_UPRIGHT = 0.7  # The cosine of the largest tilt that still counts as upright.
_TIPPED_OVER = 0.5


def present(matrices: np.ndarray) -> list[Matrix]:
    """Lists the matrices along any leading axes, without the zeros or NaNs of missing cameras."""
    listed = matrices.reshape(-1, *matrices.shape[-2:]).tolist() if matrices.size else []
    return [matrix for matrix in listed if 0 < _scale(matrix) < math.inf]


def is_rotation(matrix: Matrix) -> bool:
    """Returns whether its 3x3 part keeps angles. It may mirror, and scale evenly."""
    a, b, c = matrix[0][:3]
    d, e, f = matrix[1][:3]
    g, h, i = matrix[2][:3]
    square = a * a + b * b + c * c
    errors = (
        d * d + e * e + f * f - square,
        g * g + h * h + i * i - square,
        a * d + b * e + c * f,
        a * g + b * h + c * i,
        d * g + e * h + f * i,
    )
    return math.hypot(*errors) <= _TOLERANCE * square


def is_affine(matrix: Matrix) -> bool:
    return len(matrix) == 3 or math.dist(matrix[3], (0, 0, 0, 1)) < _TOLERANCE


def starts_at_the_camera(matrix: Matrix) -> bool:
    """Returns whether a projection takes z for the depth, as one from a camera's own frame does."""
    x, y, z = matrix[2][:3]
    return math.hypot(x, y) <= _TOLERANCE * z


def is_pose_or_projection(matrix: Matrix) -> bool:
    has_true_depths = abs(math.hypot(*matrix[2][:3]) - 1) < 1e-3
    is_projection = has_true_depths and not starts_at_the_camera(matrix)
    return is_affine(matrix) and (is_rotation(matrix) or is_projection)


def is_lens(matrix: Matrix) -> bool:
    return matrix[1][0] == 0 and matrix[2][:3] == [0, 0, 1]


def require_poses(matrices: list[Matrix], name: str) -> None:
    if not all(map(is_affine, matrices)):
        raise ArgumentError(
            "extrinsics act on columns, so their last row must be (0, 0, 0, 1). Transpose them."
        )
    if not all(map(is_rotation, matrices)):
        raise ArgumentError(
            "it is no rotation with a shift. If it leads to pixels, it must follow the image too: "
            f"put Decode(intrinsics={name!r}) before this step."
        )


def require_direction(matrices: list[Matrix], to_scene: bool) -> None:
    """Refuses a rig whose cameras are upright only if the matrices are read the other way round."""
    if not all(_uprightness(matrix, not to_scene) > _UPRIGHT for matrix in matrices):
        return
    if any(_uprightness(matrix, to_scene) < _TIPPED_OVER for matrix in matrices):
        direction = "the scene to the camera" if to_scene else "the camera to the scene"
        raise ArgumentError(
            f"the cameras are upright only if these matrices lead from {direction}. If they do, "
            f"pass camera_to_scene={not to_scene}. If the cameras lie on their side, pass "
            "upright=False."
        )


def _uprightness(matrix: Matrix, to_scene: bool) -> float:
    """Returns the cosine between the scene's -z and a camera's y, which is down in its image."""
    along_z = matrix[2][1] if to_scene else matrix[1][2]
    return -along_z / _scale(matrix)


def _scale(matrix: Matrix) -> float:
    return math.hypot(*matrix[0][:3])
