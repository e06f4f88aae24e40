"""The one form in which the engine sees built-in samplers, users' own and other libraries'."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

IDLE = -1  # In `began`, for a position that has no sequence left and holds a filler.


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
    """The indices of one step, for all ranks."""

    indices: np.ndarray
    began: np.ndarray | None = None  # For each position, the step where its sequence began.

    def real(self) -> np.ndarray:
        """Returns a copy of the indices, without fillers."""
        if self.began is None:
            return self.indices.copy()
        return self.indices[self.began != IDLE]


class Schedule(NamedTuple):
    """A sampler that has been fitted to a source.

    Attributes:
        name: The sampler as messages show it.
        fingerprint: Returns the sampler as saved states record it.
        num_steps: Returns the length of an epoch, or `None` if it is endless.
        batches: Given an epoch, a first step and the step after the last, returns those batches or
            as many of them as the epoch has.
        slicing: The loader's default for how ranks divide a global batch.
        lanes: How many lanes the global batch has, or 0 if any position may hold any index.
        window_steps: A chunk that is not read for this many steps is not needed again.
        replays: Whether any step, and even the length, is found only by running from the start.
        check_world: Given the batch size and the number of ranks, warns if those would defeat the
            sampler's purpose.
        groups_of: Returns the class or domain that each index is drawn from, to show a plan.
        has_budget: Whether a budget decides how many rows each batch has. Then no batch counts as
            a short one, to be dropped or padded.
        is_quick: Whether any step is found at once, and by no code of a user's.
        indices_at: Returns the indices at any places of an epoch, if the sampler finds each by
            itself. Consecutive steps have consecutive places.
        shuffles: Whether it shuffles.
        resized: Returns the same sampler's schedule for another batch size, if that differs.
        why_no_rebatch: Returns the reason, if the sampler's batches must not be cut anew.
        lengths: Returns the samples' lengths, if the sampler states any.
        full_steps: Returns how many full batches begin an epoch, if several short ones may end it.
        check_drop: Given the batch size, refuses it if dropping short batches would lose samples
            for good.
        members_beside: Returns the ascending indices of a sample's group, if a batch must hold
            only one group.
    """

    name: str
    fingerprint: Callable[[], str]
    num_steps: Callable[[Epoch], int | None]
    batches: Callable[[Epoch, int, int], list[GlobalBatch]]
    slicing: str = "contiguous"
    lanes: int = 0
    window_steps: int | None = None
    replays: bool = False
    check_world: Callable[[int, int], None] | None = None
    groups_of: Callable[[np.ndarray], np.ndarray | None] | None = None
    has_budget: bool = False
    is_quick: bool = False
    indices_at: Callable[[Epoch, np.ndarray], np.ndarray] | None = None
    shuffles: bool = True
    resized: Callable[[int], Schedule] | None = None
    why_no_rebatch: Callable[[], str | None] | None = None
    lengths: Callable[[], np.ndarray | None] | None = None
    full_steps: Callable[[Epoch], int] | None = None
    check_drop: Callable[[int], None] | None = None
    members_beside: Callable[[int], np.ndarray] | None = None

    def for_batch_size(self, size: int) -> Schedule:
        return self.resized(size) if self.resized else self
