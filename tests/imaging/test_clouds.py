"""The compiled kernels for point clouds give the bytes of their NumPy twins."""

import numpy as np
import pytest

from raydl.core import compiled
from raydl.imaging.scene import clouds

pytestmark = pytest.mark.skipif(not compiled.IS_BUILT, reason="needs the compiled kernels")


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (1000, 3), (999, 5)])
@pytest.mark.parametrize("limits", [(-0.3, -np.inf, 0.7, 0.1), (-1.1, -2, -0.3, 1, 2, 0.7)])
def test_both_give_the_same_bytes(shape, limits, monkeypatch):
    chance = np.random.default_rng(0)
    points = chance.normal(size=shape).round(1).astype(np.float32)  # Some lie on the limits.
    points[chance.random(shape) < 0.02] = np.nan
    points.flags.writeable = False
    matrix = chance.normal(size=(4, 4))
    low, high = limits[: len(limits) // 2], limits[len(limits) // 2 :]

    def results():
        is_inside = clouds.are_inside(points, low, high)
        arrays = [clouds.moved(points, matrix), is_inside, clouds.kept(points, is_inside)]
        return [(array.shape, array.dtype, array.tobytes()) for array in arrays]

    native = results()
    monkeypatch.setattr(compiled, "IS_BUILT", False)
    assert results() == native
