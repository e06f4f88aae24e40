"""Draws the Gaussian peaks of a centre heatmap."""

from functools import lru_cache

import numpy as np

from raydl.imaging.ops import Size

_LARGEST_KEPT = 64


def radii(sizes: np.ndarray, min_overlap: float) -> np.ndarray:
    """Returns the radius of each peak, in cells, given (N, 2) sizes in cells.

    CenterNet, CenterPoint and mmdetection3d take the least of three roots, and divide each by 2
    where the quadratic formula has 2a. Their models were tuned with that, so it is kept. The least
    is always this one: it never exceeds the mean of the sides, and the others are never below it.
    """
    sides = min_overlap * (sizes[:, 0] + sizes[:, 1])
    area = sizes[:, 0] * sizes[:, 1]
    root = np.sqrt(sides**2 + 4 * min_overlap * (1 - min_overlap) * area) - sides
    return root.astype(np.int64)


def draw(
    classes: int, size: Size, labels: np.ndarray, cells: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Returns (classes, height, width). Where peaks overlap, the higher value counts."""
    height, width = size
    heat = np.zeros((classes, height, width), np.float32)
    for label, (x, y), radius in zip(labels.tolist(), cells.tolist(), radii.tolist(), strict=True):
        left = min(x, radius)
        top = min(y, radius)
        right = min(width - x, radius + 1)
        bottom = min(height - y, radius + 1)
        if radius <= _LARGEST_KEPT:
            peak = _whole_peak(radius)[
                radius - top : radius + bottom, radius - left : radius + right
            ]
        else:
            peak = _peak(radius, np.arange(-left, right), np.arange(-top, bottom))
        window = heat[label, y - top : y + bottom, x - left : x + right]
        np.maximum(window, peak, out=window)
    return heat


@lru_cache(maxsize=_LARGEST_KEPT + 1)
def _whole_peak(radius: int) -> np.ndarray:
    steps = np.arange(-radius, radius + 1)
    return _peak(radius, steps, steps)


def _peak(radius: int, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    sigma = (2 * radius + 1) / 6
    return np.exp(-(x**2 + y[:, None] ** 2) / (2 * sigma**2)).astype(np.float32)
