"""Says which rows of a global batch a rank gets. All of it is pure functions of integers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.order.lane_layout import lane_widths

SLICINGS = ("contiguous", "strided")
LAST_BATCH_POLICIES = ("partial", "pad", "drop")


class Rebatched(NamedTuple):
    """An epoch that keeps the order of the `batch_size` with which it began.

    After a change of size, the rows that are used up need not fill a whole number of steps. A
    lane's shift is how many it lacks. If 3 steps of 10 rows go on in steps of 8, the next is step
    4 and the shift is 2. Each of a stream's lanes has a shift, and indexed data counts as one lane.
    """

    epoch: int
    batch_size: int
    shifts: tuple[int, ...]

    def rows(self, step: int, size: int) -> list[int]:
        """Returns how many rows of each lane come before a step, when steps have `size` rows."""
        widths = lane_widths(size, len(self.shifts))
        return [step * width - shift for width, shift in zip(widths, self.shifts, strict=True)]

    def moved(self, step: int, size: int, new_size: int) -> tuple[int, "Rebatched"]:
        """Returns the step and the shifts that go on at the same rows, with another batch size."""
        used = self.rows(step, size)
        new_step = -(-sum(used) // new_size)
        new_widths = lane_widths(new_size, len(self.shifts))
        shifts = [new_step * width - rows for width, rows in zip(new_widths, used, strict=True)]
        return new_step, self._replace(shifts=tuple(shifts))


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
        """The rows that this part has of a full batch."""
        return len(self._full_positions)

    def positions(self, rows: int) -> np.ndarray:
        """Returns this part's positions in a global batch of `rows` real rows.

        A position from `rows` on holds a filler.
        """
        if rows == self.batch_size:
            return self._full_positions
        return self._positions(rows)

    def rows(self, rows: int) -> np.ndarray:
        """Returns the real row that each of those positions holds or, as a filler, repeats."""
        positions = self.positions(rows)
        if rows == self.batch_size:
            return positions
        if self.lanes:  # Fillers that repeated many rows would have a rank read the lanes of all.
            return np.minimum(positions, rows - 1)
        return positions % rows

    def groups_of(self, positions: np.ndarray) -> np.ndarray:
        """Returns a row for each position, with all the positions of its group."""
        group_starts = positions - positions % self.group
        return group_starts[:, None] + np.arange(self.group)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_full_positions"}

    @cached_property
    def _full_positions(self) -> np.ndarray:
        return self._positions(self.batch_size)

    def _positions(self, rows: int) -> np.ndarray:
        # Without padding, there are only so many fillers that every part has a row.
        total = self.batch_size if self.last_batch == "pad" else max(rows, self.count)
        if self.slicing == "strided":
            return np.arange(self.number, total, self.count, dtype=np.int32)
        length, longer_parts = divmod(total, self.count)
        start = self.number * length + min(self.number, longer_parts)
        if self.number < longer_parts:
            length += 1
        return np.arange(start, start + length, dtype=np.int32)
