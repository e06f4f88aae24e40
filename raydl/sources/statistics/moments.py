"""The count, mean, spread and range of each component, in a form that can be merged."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """Each array has an entry for each component. No large sums are subtracted from each other."""

    number: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # The sum of the squared distances from the mean.
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> Moments:
        """Both have the shape (components, values). A value of weight 0 may be NaN."""
        is_present = weights > 0
        number = weights.sum(axis=1)
        low = values.min(axis=1, initial=np.inf, where=is_present)
        high = values.max(axis=1, initial=-np.inf, where=is_present)
        # Counting from the lowest value makes the result exact for a constant.
        start = np.where(number > 0, low, 0)
        distances = np.where(is_present, values - start[:, None], 0)
        shift = (distances * weights).sum(axis=1) / np.maximum(number, 1)
        distances -= shift[:, None]
        squares = (distances * distances * weights).sum(axis=1)
        return cls(number, start + shift, squares, low, high)

    def merged(self, other: Moments) -> Moments:
        """Returns those of both sets of values, by the formula of Chan, Golub and LeVeque."""
        number = self.number + other.number
        share = other.number / np.maximum(number, 1)
        gap = other.mean - self.mean
        return Moments(
            number,
            self.mean + gap * share,
            self.squares + other.squares + gap * gap * self.number * share,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )
