"""Which rows of a global batch a rank gets. Pure functions of integers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.order.lane_layout import lane_widths

SLICINGS = ("contiguous", "strided")
LAST_BATCH_POLICIES = ("partial", "pad", "drop")


class Rebatched(NamedTuple):
    """An epoch that keeps the order of the `batch_size` with which it began.

    Each of a stream's lanes has a shift. Indexed data counts as one lane.
    """

    epoch: int
    batch_size: int
    shifts: tuple[int, ...]

    def rows(self, step: int, size: int) -> list[int]:
        """Those of each lane that come before a step, when steps have `size` rows."""
        widths = lane_widths(size, len(self.shifts))
        return [step * width - shift for width, shift in zip(widths, self.shifts, strict=True)]

    def moved(self, step: int, size: int, new_size: int) -> tuple[int, "Rebatched"]:
        """The step that goes on at the same rows, with batches of another size."""
        rows, widths = self.rows(step, size), lane_widths(new_size, len(self.shifts))
        step = -(-sum(rows) // new_size)
        shifts = tuple(step * width - row for width, row in zip(widths, rows, strict=True))
        return step, self._replace(shifts=shifts)


@dataclass(frozen=True)
class Slice:
    """Part `number` of `count` of each global batch.

    10 samples, global batch 4, 2 parts; a dot is a filler:

        "partial"  [0 1] [4 5] [8]      "pad"  [0 1] [4 5] [8 9]      "drop"  [0 1] [4 5]
                   [2 3] [6 7] [9]             [2 3] [6 7] [. .]              [2 3] [6 7]
    """

    number: int
    count: int
    batch_size: int
    slicing: str
    last_batch: str
    lanes: int = 0
    group: int = 1  # Transforms mix this many neighbours, so all of them must be read.
    rebatched: Rebatched | None = None

    @property
    def size(self) -> int:
        return len(self.positions(self.batch_size))

    def positions(self, rows: int) -> np.ndarray:
        """This part's places in a global batch of `rows` real rows."""
        return self._full if rows == self.batch_size else self._positions(rows)

    def rows(self, rows: int) -> np.ndarray:
        """For each of those places, the real row that it holds or, as a filler, repeats."""
        positions = self.positions(rows)
        if rows == self.batch_size:
            return positions
        # With lanes, fillers that repeated many rows would have a rank read the lanes of all.
        return np.minimum(positions, rows - 1) if self.lanes else positions % rows

    def groups_of(self, positions: np.ndarray) -> np.ndarray:
        """For each position, all those of its group."""
        return (positions - positions % self.group)[:, None] + np.arange(self.group)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_full"}

    @cached_property
    def _full(self) -> np.ndarray:
        """One array for every full step."""
        return self._positions(self.batch_size)

    def _positions(self, rows: int) -> np.ndarray:
        total = self.batch_size if self.last_batch == "pad" else max(rows, self.count)
        if self.slicing == "strided":
            return np.arange(self.number, total, self.count, dtype=np.int32)
        share, extra = divmod(total, self.count)
        start = self.number * share + min(self.number, extra)
        return np.arange(start, start + share + (self.number < extra), dtype=np.int32)
