"""A sampler as the engine sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

IDLE = -1  # As `began`, for a position that has no sequence left and holds a filler.


@dataclass(frozen=True)
class Epoch:
    """What a sampler knows: the epoch's `number`, the source's `size`, and the loader's global
    `batch_size` and `seed`.

    Example:
        samplers.Shuffled().batch(samplers.Epoch(number=0, size=100, batch_size=8, seed=0), step=0)
    """

    number: int
    size: int
    batch_size: int
    seed: int


class GlobalBatch(NamedTuple):
    indices: np.ndarray
    began: np.ndarray | None = None  # For each position, the step where its sequence began.

    def real(self) -> np.ndarray:
        """A copy of the indices, without fillers."""
        return self.indices.copy() if self.began is None else self.indices[self.began != IDLE]


class Schedule(NamedTuple):
    """Built-in samplers, users' own and those of other loaders each give one."""

    name: str
    fingerprint: Callable[[], str]
    num_steps: Callable[[Epoch], int | None]
    # The batches of a range of steps, or as many of them as the epoch has.
    batches: Callable[[Epoch, int, int], list[GlobalBatch]]
    slicing: str = "contiguous"
    lanes: int = 0
    window_steps: int | None = None  # A chunk that is not touched for this long is done with.
    replays: bool = False  # Whether even its length is found by running it.
    # Given the batch size and the ranks, it warns if those would defeat the sampler's purpose.
    check_world: Callable[[int, int], None] | None = None
    # For showing: the name of the class or domain that each index is drawn from.
    groups_of: Callable[[np.ndarray], np.ndarray | None] | None = None
    # Whether a budget sets each batch's rows. Then none is a short one, to be dropped or padded.
    has_budget: bool = False
    is_quick: bool = False  # Whether any step is found at once, and by no code of a user's.
    shuffles: bool = True
    # Given another batch size, the schedule that the same sampler would have, if that differs.
    resized: Callable[[int], Schedule] | None = None
    why_no_rebatch: Callable[[], str | None] | None = None  # If its batches mean something.

    def for_batch_size(self, size: int) -> Schedule:
        return self.resized(size) if self.resized else self
