"""Deals a stream's files to its lanes, as a pure function of their sizes and a seed."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydl.core.randomness import derive, key
from raydl.order.lane_layout import default_lanes
from raydl.streams.base import divisors

_MOST_IMBALANCE = 1.25  # The bytes of the fullest group of lanes, over those of an average one.
_FILES_WITH_OVERLAP = 256  # Any number of lanes can overlap, as if there were plenty of files.


@dataclass(frozen=True, eq=False)
class Dealer:
    """With `overlap`, every lane gets all the files."""

    sizes: np.ndarray
    shuffles: bool
    overlap: bool

    def default_lanes(self, batch_size: int) -> int:
        if self.overlap:
            return default_lanes(batch_size, _FILES_WITH_OVERLAP)
        lanes = default_lanes(batch_size, len(self.sizes))
        while self.sizes.max() * lanes > max(self.sizes.sum(), 1):  # One file exceeds a share.
            lanes //= 2
        return lanes

    def fits(self, lanes: int) -> bool:
        """Returns whether each of so many lanes can have files of its own, and about as much."""
        if self.overlap or lanes <= self.default_lanes(lanes):
            return True
        return lanes <= len(self.sizes) and self._divides_evenly(lanes)

    def groups(self, lanes: int) -> int:
        """Returns how many groups of lanes the files divide evenly among.

        The lanes of a group read the same files, and divide their rows.
        """
        if self.fits(lanes):
            return lanes
        return next(filter(self._divides_evenly, divisors(lanes, len(self.sizes))))

    def deal(self, widths: Sequence[int], seed: int) -> list[list[int]]:
        """Returns each lane's files for one pass, in the order to read them."""
        count = len(self.sizes)
        lanes = range(len(widths))
        if self.overlap:
            return [self._order(count, key(seed, "overlap", lane)).tolist() for lane in lanes]
        owners = self._owners(widths, seed)
        files = self._order(count, key(seed, "play"))
        by_lane = files[np.argsort(owners[files], kind="stable")].tolist()
        bounds = np.append(0, np.cumsum(np.bincount(owners, minlength=len(widths)))).tolist()
        return [by_lane[bounds[lane] : bounds[lane + 1]] for lane in lanes]

    def _owners(self, widths: Sequence[int], seed: int) -> np.ndarray:
        """Gives each file, the largest first, to the lane that has the least for its width."""
        sizes = self.sizes + 1
        # Files within a factor of two count as equal, so that they meet in new company.
        _, magnitudes = np.frexp(sizes)
        files = self._order(len(sizes), key(seed, "deal"))
        files = files[np.argsort(-magnitudes[files], kind="stable")]

        lanes = self._order(len(widths), key(seed, "lanes")).tolist()
        loads = [(0.0, tie_break, lane) for tie_break, lane in enumerate(lanes)]
        owners = np.empty(len(sizes), np.int64)
        for file, size in zip(files.tolist(), sizes[files].tolist(), strict=True):
            load, tie_break, lane = loads[0]
            heapq.heapreplace(loads, (load + size / widths[lane], tie_break, lane))
            owners[file] = lane
        return owners

    def _divides_evenly(self, groups: int) -> bool:
        fullest = max(self.sizes[files].sum() for files in self.deal([1] * groups, seed=0))
        return bool(fullest * groups <= _MOST_IMBALANCE * self.sizes.sum())

    def _order(self, count: int, seed: int) -> np.ndarray:
        if not self.shuffles:
            return np.arange(count)
        return np.argsort(derive(seed, np.arange(count)))
