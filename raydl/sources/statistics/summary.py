"""Sums up the values of one field. How they were cut into reads changes no bit of the result."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from raydl.errors import DataError
from raydl.sources.statistics.moments import Moments
from raydl.sources.statistics.quantiles import Sketch, quantiles_of

Statistics = dict[str, np.ndarray]

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_VALUES_A_LEVEL = 1 << 21  # Of a sketch, over all components.
_LEAST_CAPACITY = 256
_MOST_CAPACITY = 1 << 16


class Histogram(NamedTuple):
    """Counts an image's integer pixels, in the shape (channels, 256) or (channels, 65536)."""

    counts: np.ndarray


Values = Histogram | np.ndarray  # An array has the shape (values, components).


class Summary:
    def __init__(self, number: int = 0) -> None:
        """`number` tells it from the others that it will be merged with."""
        self._number = number
        self._form: tuple[int, bool] | None = None  # The components, and whether they are pixels.
        self._histograms: dict[int, np.ndarray] = {}  # By their number of levels.
        self._waiting: list[np.ndarray] = []
        self._waiting_count = 0
        self._moments: Moments | None = None
        self._sketch = Sketch(0, number)
        self._capacity = 0

    def add(self, values: Values) -> None:
        if isinstance(values, Histogram):
            components, levels = values.counts.shape
            self._require_form(components, are_pixels=True)
            self._histograms[levels] = values.counts + self._histograms.get(levels, 0)
            return
        self._require_form(values.shape[1], are_pixels=False)
        self._waiting.append(values)
        self._waiting_count += len(values)
        if self._waiting_count >= self._capacity:
            self._take_in(self._waiting_count - self._waiting_count % self._capacity)

    def flush(self) -> None:
        """Takes in the values that did not fill a piece."""
        if self._waiting_count:
            self._take_in(self._waiting_count)

    def merge(self, other: Summary) -> None:
        """Adds a flushed summary of later values."""
        for counts in other._histograms.values():
            self.add(Histogram(counts))
        if other._moments is not None:
            self._require_form(len(other._moments.mean), are_pixels=False)
            self._add_moments(other._moments)
            self._sketch.merge(other._sketch)

    def result(self) -> Statistics | None:
        """Returns `None` if there were no values."""
        if self._histograms:
            values, weights = self._scaled_levels()
            moments = Moments.of(values, weights)
        elif self._moments is not None:
            values, weights = self._sketch.weighted()
            moments = self._moments
        else:
            return None
        shares = np.array(list(_QUANTILES.values()))
        pairs = zip(values, weights, strict=True)
        quantiles = np.array([quantiles_of(*pair, shares) for pair in pairs])
        # A sketch may have dropped all of a component's few numbers.
        quantiles = np.where(np.isnan(quantiles), moments.mean[:, None], quantiles)
        found = {
            "mean": moments.mean,
            "std": np.sqrt(moments.squares / np.maximum(moments.number, 1)),
            "min": moments.low,
            "max": moments.high,
            **dict(zip(_QUANTILES, quantiles.T, strict=True)),
        }
        found = {name: np.where(moments.number > 0, own, np.nan) for name, own in found.items()}
        return {**found, "count": moments.number.astype(np.int64)}

    def _require_form(self, components: int, are_pixels: bool) -> None:
        form = (components, are_pixels)
        if self._form is None:
            self._form = form
            self._capacity = min(
                max(_VALUES_A_LEVEL // components, _LEAST_CAPACITY), _MOST_CAPACITY
            )
            self._sketch = Sketch(self._capacity, self._number)
        if form != self._form:
            raise DataError(
                f"it has {_described(*form)}, but earlier values have {_described(*self._form)}. "
                "Name a field whose values are all alike"
            )

    def _take_in(self, count: int) -> None:
        """Works in pieces of one size, so that the same values are always rounded together."""
        waiting = np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
        for start in range(0, count, self._capacity):
            stop = min(start + self._capacity, count)
            piece = np.array(waiting[start:stop].T, np.float64, order="C")
            is_finite = np.isfinite(piece)
            piece[~is_finite] = np.nan
            self._add_moments(Moments.of(piece, is_finite))
            self._sketch.add(piece)
        self._waiting_count -= count
        self._waiting = [waiting[count:].copy()] if self._waiting_count else []

    def _add_moments(self, moments: Moments) -> None:
        self._moments = moments if self._moments is None else self._moments.merged(moments)

    def _scaled_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each channel's levels between 0 and 1, and how many pixels have each."""
        levels = max(self._histograms)
        channels = len(self._histograms[levels])
        weights = np.zeros((channels, levels), np.int64)
        for own_levels, counts in self._histograms.items():
            weights[:, :: (levels - 1) // (own_levels - 1)] += counts
        return np.tile(np.arange(levels) / (levels - 1), (channels, 1)), weights


def _described(components: int, are_pixels: bool) -> str:
    if are_pixels:
        return f"integer pixels in {components} channels"
    return f"{components} components"
