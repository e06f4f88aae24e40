"""Decides what the lanes of a stream read: whole files, or stretches of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from raydl.formats.base import Stretch
from raydl.sources.stream.dealing import Dealer

# These decide the order, so they never change.
SMALL_SOURCE_BYTES = 4 << 20  # Its files stay whole, and lanes that share them parse them once.
_STRETCHES_A_LANE = 4
_LARGEST_STRETCH = 256 << 20  # A lane that resumes in a text scans its stretch from the start.


@dataclass(frozen=True, eq=False)
class Layout:
    """The stretches that `dealer` deals. The arrays have a value for each.

    Attributes:
        files: As in `Stretch`, and so are `places`.
        starts: Its first grain.
        stops: The grain after its last.
        are_whole: Whether it is a whole file.
    """

    dealer: Dealer
    files: np.ndarray
    places: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    are_whole: np.ndarray

    @classmethod
    def of_files(cls, dealer: Dealer, grains: np.ndarray) -> Layout:
        numbers = np.arange(len(grains))
        return cls(dealer, numbers, numbers, np.zeros_like(grains), grains, numbers >= 0)

    @property
    def total_bytes(self) -> int:
        return int(self.dealer.sizes.sum())

    def take(self, numbers: np.ndarray) -> Layout:
        dealer = replace(self.dealer, sizes=self.dealer.sizes[numbers])
        arrays = (self.files, self.places, self.starts, self.stops, self.are_whole)
        return Layout(dealer, *(array[numbers] for array in arrays))

    def alone(self, files: np.ndarray) -> Layout:
        """Returns the layout of a stream that has only these of the files."""
        return replace(self.take(files), places=np.arange(len(files)))

    def for_lanes(self, lanes: int) -> Layout:
        """Returns the layout of a whole source."""
        return self if self.total_bytes < SMALL_SOURCE_BYTES else self.cut_for(lanes)

    def cut_for(self, lanes: int) -> Layout:
        """Cuts the stretches if they do not divide evenly among the lanes, and have the grains."""
        if not self.total_bytes or self.dealer.fits(lanes):
            return self
        wanted = min(self.total_bytes / (lanes * _STRETCHES_A_LANE), _LARGEST_STRETCH)
        counts = np.ceil(self.dealer.sizes / wanted).astype(np.int64)
        counts = np.clip(counts, 1, self.stops - self.starts)

        owners = np.repeat(np.arange(len(counts)), counts)
        numbers = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        uncut = self.take(owners)
        grains = uncut.stops - uncut.starts
        starts = uncut.starts + numbers * grains // counts[owners]
        stops = uncut.starts + (numbers + 1) * grains // counts[owners]
        sizes = (uncut.dealer.sizes * ((stops - starts) / grains)).astype(np.int64)
        are_whole = uncut.are_whole & (counts[owners] == 1)
        dealer = replace(self.dealer, sizes=sizes)
        return Layout(dealer, uncut.files, uncut.places, starts, stops, are_whole)

    def stretch(self, number: int) -> Stretch:
        grains = None if self.are_whole[number] else range(self.starts[number], self.stops[number])
        return Stretch(int(self.files[number]), int(self.places[number]), grains)
