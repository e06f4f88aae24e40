"""Quantiles of any number of values, from a bounded number of them and with no randomness."""

from __future__ import annotations

import numpy as np


class Sketch:
    """Keeps values in levels. One in level `n` stands for `2**n` of those that were added.

    A level that outgrows the capacity is sorted, and every second value moves up. That shifts a
    rank by at most the level's weight. So of N values, a rank is off by less than
    `N * log2(2 * N / capacity) / capacity`, and by nothing while N is within the capacity.
    """

    def __init__(self, capacity: int, first_choice: int) -> None:
        self._capacity = capacity
        self._levels: list[list[np.ndarray]] = []  # Each array is (components, values).
        # Odd and even values take turns, so that most shifts cancel.
        self._first_choice = first_choice
        self._halvings: list[int] = []

    def add(self, values: np.ndarray, level: int = 0) -> None:
        while len(self._levels) <= level:
            self._levels.append([])
            self._halvings.append(self._first_choice)
        parts = self._levels[level]
        parts.append(values)
        count = sum(part.shape[1] for part in parts)
        if count <= self._capacity:
            return
        ordered = np.concatenate(parts, axis=1)
        paired = count - count % 2
        self._levels[level] = [ordered[:, paired:].copy()]
        ordered = np.sort(ordered[:, :paired], axis=1)
        choice = self._halvings[level] % 2
        self._halvings[level] += 1
        self.add(ordered[:, choice::2].copy(), level + 1)

    def merge(self, other: Sketch) -> None:
        for level, parts in enumerate(other._levels):
            if parts:
                self.add(np.concatenate(parts, axis=1), level)

    def weighted(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each component's values in order, and their weights. NaN has none."""
        parts = [(part, 1 << level) for level, own in enumerate(self._levels) for part in own]
        values = np.concatenate([part for part, _ in parts], axis=1)
        weights = np.concatenate([np.full(part.shape[1], weight) for part, weight in parts])
        order = np.argsort(values, axis=1, kind="stable")
        values = np.take_along_axis(values, order, axis=1)
        return values, np.where(np.isnan(values), 0, weights[order])


def quantiles_of(values: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Interpolates among one component's ordered values, as `numpy.quantile` would among all."""
    ends = np.cumsum(weights)
    if not ends[-1]:
        return np.full(len(shares), np.nan)
    ranks = shares * (ends[-1] - 1)
    below = values[np.searchsorted(ends, np.floor(ranks), side="right")]
    above = values[np.searchsorted(ends, np.ceil(ranks), side="right")]
    return np.asarray(below + (above - below) * (ranks % 1))
