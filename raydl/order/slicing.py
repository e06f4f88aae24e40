"""Says which rows of a global batch a rank gets. All of it is pure functions of numbers."""

import heapq
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.order.lane_layout import lane_widths

SLICINGS = ("contiguous", "strided", "balanced")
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

    "balanced" takes these positions from the order that `balanced` gives, so a part has as many
    rows and fillers as a contiguous one.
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
        return self.rows_at(self.positions(rows), rows)

    def rows_at(self, positions: np.ndarray, rows: int) -> np.ndarray:
        """Does the same for any positions."""
        if rows == self.batch_size:
            return positions
        if self.lanes:  # Fillers that repeated many rows would have a rank read the lanes of all.
            return np.minimum(positions, rows - 1)
        return positions % rows

    def balanced(self, lengths: np.ndarray) -> np.ndarray:
        """Orders the positions of a global batch so that all parts get about the same length.

        `lengths` has one for each real row. Fillers stay where they are, and each part's positions
        ascend. The result is the same whichever part is asked.
        """
        rows = len(lengths)
        total = self._total(rows)
        sizes = np.full(self.count, total // self.count)
        sizes[: total % self.count] += 1
        real_sizes = np.diff(np.minimum(np.cumsum(sizes), rows), prepend=0)
        # Every place costs at least the shortest length. Counting that from the start sends the
        # long rows to the parts that have fewer places.
        shortest = lengths.min()
        owners = _deal(lengths - shortest, loads=sizes * shortest, room=real_sizes)
        by_part = np.argsort(owners, kind="stable")
        return np.append(by_part, np.arange(rows, total)).astype(np.int32)

    def groups_of(self, positions: np.ndarray) -> np.ndarray:
        """Returns a row for each position, with all the positions of its group."""
        group_starts = positions - positions % self.group
        return group_starts[:, None] + np.arange(self.group)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_full_positions"}

    @cached_property
    def _full_positions(self) -> np.ndarray:
        return self._positions(self.batch_size)

    def _total(self, rows: int) -> int:
        # Without padding, there are only so many fillers that every part has a row.
        return self.batch_size if self.last_batch == "pad" else max(rows, self.count)

    def _positions(self, rows: int) -> np.ndarray:
        total = self._total(rows)
        if self.slicing == "strided":
            return np.arange(self.number, total, self.count, dtype=np.int32)
        length, longer_parts = divmod(total, self.count)
        start = self.number * length + min(self.number, longer_parts)
        if self.number < longer_parts:
            length += 1
        return np.arange(start, start + length, dtype=np.int32)


def _deal(weights: np.ndarray, loads: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Returns each row's part. Heaviest first, each goes to the lightest part that has room."""
    places_left = room.tolist()
    open_parts = [(load, part) for part, load in enumerate(loads.tolist()) if places_left[part]]
    heapq.heapify(open_parts)
    heaviest_first = np.argsort(-weights, kind="stable")
    chosen = []
    for weight in weights[heaviest_first].tolist():
        load, part = open_parts[0]
        chosen.append(part)
        places_left[part] -= 1
        if places_left[part]:
            heapq.heapreplace(open_parts, (load + weight, part))
        else:
            heapq.heappop(open_parts)
    owners = np.empty(len(weights), np.int32)
    owners[heaviest_first] = chosen
    return owners
