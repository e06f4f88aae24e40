"""The sampler that draws with replacement, by weight."""

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.core.randomness import key, uniforms
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler, check_covers


class Weighted(FlatSampler):
    """Draws samples in proportion to their weights, with replacement.

    An epoch has `num_samples`, by default `len(weights)`.

    Example:
        samplers.Weighted(1 / numpy.bincount(photos.labels)[photos.labels])
    """

    _takes_any_places = True

    def __init__(self, weights: ArrayLike, num_samples: int | None = None) -> None:
        given = arguments.vector("weights", weights)
        try:
            values = given.astype(np.float64, copy=False)
        except (TypeError, ValueError) as error:
            raise ArgumentTypeError(f"weights must all be numbers: {error}") from None
        unusable = np.flatnonzero(~np.isfinite(values) | (values < 0))
        if unusable.size:
            raise ArgumentError(
                f"Weight {unusable[0]} is {values[unusable[0]]}, and {unusable.size} of "
                f"{len(values)} are NaN, infinite or negative. Use 0 to leave a sample out."
            )
        if not values.any():
            raise ArgumentError(f"None of the {len(values)} weights is above 0; one must be.")
        # Each sample owns a stretch of [0, 1), which ends at its bound. A draw is a point there.
        values /= values.max()
        self._bounds = np.cumsum(values, out=values)
        self._bounds /= self._bounds[-1]
        # How many bounds lie before each bucket. A search of all would mostly miss the CPU's cache.
        self._buckets = len(values) // 4 + 1
        in_bucket = np.bincount(self._bucket_of(self._bounds) + 1)
        self._before = np.cumsum(in_bucket, out=in_bucket)
        self._num_samples = arguments.optional_integer("num_samples", num_samples, 1) or len(values)

    def _parameters(self) -> dict[str, object]:
        return {"weights": self._bounds, "num_samples": self._num_samples}

    def _check(self, size: int, batch_size: int) -> None:
        check_covers("Weighted has {} weights", len(self._bounds), size)

    def _length(self, epoch: Epoch) -> int:
        return self._num_samples

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        points = uniforms(key("weighted", epoch.seed, epoch.number), places)
        buckets = self._bucket_of(points)
        # A binary search among the bounds in each point's bucket, for all points at once.
        low = self._before[buckets]
        high = self._before[buckets + 1]
        unsettled = np.flatnonzero(low < high)
        while unsettled.size:
            middle = (low[unsettled] + high[unsettled]) >> 1
            beyond = self._bounds[middle] <= points[unsettled]
            low[unsettled] = np.where(beyond, middle + 1, low[unsettled])
            high[unsettled] = np.where(beyond, high[unsettled], middle)
            unsettled = unsettled[low[unsettled] < high[unsettled]]
        return low

    def _bucket_of(self, points: np.ndarray) -> np.ndarray:
        return (points * self._buckets).astype(np.int64)
