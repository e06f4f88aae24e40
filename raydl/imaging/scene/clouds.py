"""Work on (N, columns) points. NumPy needs a pass for each column, so there are compiled twins."""

from collections.abc import Sequence

import numpy as np

from raydl.core import compiled
from raydl.imaging.labels.coordinates import as_floats


def moved(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Applies a 4x4 matrix that keeps z apart from x and y. The points may have leading axes."""
    if _suits_the_kernels(points):
        from raydl import _native

        result = np.empty_like(points)
        _native.move_points(points, matrix[:3].ravel().tolist(), result)
        return result

    # A matrix product of this size might round differently with another number of threads.
    (xx, xy, _, shift_x), (yx, yy, _, shift_y), (_, _, scale, shift_z), _ = matrix.tolist()
    result = as_floats(points)
    x, y, z = (result[..., axis].copy() for axis in range(3))
    result[..., 0] = xx * x + xy * y + shift_x
    result[..., 1] = yx * x + yy * y + shift_y
    result[..., 2] = scale * z + shift_z
    return result


def are_inside(points: np.ndarray, low: Sequence[float], high: Sequence[float]) -> np.ndarray:
    """Tells for each row whether its first two or three columns lie within the limits."""
    is_inside = np.ones(len(points), bool)
    if _suits_the_kernels(points):
        from raydl import _native

        _native.find_inside(points, low, high, is_inside)
        return is_inside

    for axis, (least, limit) in enumerate(zip(low, high, strict=True)):
        column = np.ascontiguousarray(points[:, axis])
        is_inside &= column >= least
        is_inside &= column < limit
    return is_inside


def kept(rows: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    if not _suits_the_kernels(rows):
        return rows.compress(is_kept, axis=0)
    from raydl import _native

    result = np.empty((np.count_nonzero(is_kept), rows.shape[1]), np.float32)
    _native.keep_points(rows, is_kept, result)
    return result


def _suits_the_kernels(rows: np.ndarray) -> bool:
    is_dense = rows.flags.c_contiguous and rows.flags.aligned
    is_a_cloud = rows.ndim == 2 and rows.shape[1] >= 3 and rows.dtype == np.float32
    return compiled.IS_BUILT and is_dense and is_a_cloud
