"""Which rows of a global batch a rank gets. Pure functions of integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from raydl.order.plan import Position

SLICINGS = ("contiguous", "strided")
LAST_BATCH_POLICIES = ("partial", "pad", "drop")


class Ticket(NamedTuple):
    """One rank's rows of one step: all that a reader needs in order to produce them."""

    at: Position
    after: Position  # Where the run goes on.
    indices: np.ndarray
    positions: np.ndarray  # In the global batch. Those from `global_size` on are fillers.
    began: np.ndarray | None
    global_size: int | None  # Unknown where it would need a wait.
    real: np.ndarray | None = None  # The valid rows, where reading has decided that.

    @property
    def valid(self) -> np.ndarray:
        return self.positions < (self.global_size or 0) if self.real is None else self.real

    def rows(self, start: int, stop: int) -> "Ticket":
        began = None if self.began is None else self.began[start:stop]
        indices, positions = self.indices[start:stop], self.positions[start:stop]
        return self._replace(indices=indices, positions=positions, began=began)

    @property
    def first(self) -> np.ndarray:
        if self.began is None:
            return np.zeros(len(self.indices), bool)
        return self.began == self.at.step


def indices_of(tickets: Sequence[Ticket]) -> np.ndarray:
    return np.concatenate([ticket.indices for ticket in tickets] or [np.empty(0, np.int64)])


def pack(tickets: Sequence[Ticket]) -> tuple[Any, ...]:
    """One array of indices pickles far faster than one for each of a hundred small steps."""
    return indices_of(tickets), [(*t.at, *t.after, *t[3:]) for t in tickets]


def unpack(packed: tuple[Any, ...]) -> list[Ticket]:
    indices, tickets, row = packed[0], [], 0
    for epoch, step, next_epoch, next_step, positions, *rest in packed[1]:
        own = indices[row : (row := row + len(positions))]
        at, after = Position(epoch, step), Position(next_epoch, next_step)
        tickets.append(Ticket(at, after, own, positions, *rest))
    return tickets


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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_full"}

    @cached_property
    def _full(self) -> np.ndarray:
        """One array for all the tickets of a call, so that it is sent once."""
        return self._positions(self.batch_size)

    def _positions(self, rows: int) -> np.ndarray:
        total = self.batch_size if self.last_batch == "pad" else max(rows, self.count)
        if self.slicing == "strided":
            return np.arange(self.number, total, self.count)
        share, extra = divmod(total, self.count)
        start = self.number * share + min(self.number, extra)
        return np.arange(start, start + share + (self.number < extra))
