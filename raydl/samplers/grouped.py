"""The sampler that never puts samples of two groups into one batch."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from raydl.core.labels import group
from raydl.core.permutation import permute
from raydl.core.randomness import derive, key
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.order.schedule import Epoch, GlobalBatch, Schedule
from raydl.samplers.base import BuiltInSampler, check_covers


class Grouped(BuiltInSampler):
    """Every sample once an epoch, in shuffled batches that each hold only one group.

    `ids` has an integer or a string for each sample. A group that does not divide into full
    batches has one short batch, of other samples each epoch. The short batches end the epoch, and
    `last_batch` applies to them all. Groups of 7, 5 and 3, in batches of 3:

        aaa  bbb  ccc  aaa  bb  a

    A filler, or the stand-in for a bad sample, is of its batch's group.

    Example:
        samplers.Grouped(photos.labels)
    """

    _is_quick = True
    _batch_structure = "fills each batch from one group"

    def __init__(self, ids: ArrayLike) -> None:
        groups = group("ids", ids)
        count = len(groups.members)
        if not count:
            raise ArgumentError("ids is empty, so there is nothing to draw.")
        _refuse_fractions(groups.names)
        self._names = groups.names
        self._sizes = groups.sizes
        self._starts = groups.starts
        # Every reader gets these two, so they are as narrow as they can be.
        self._members = groups.members.astype(np.min_scalar_type(count))
        numbers = np.arange(len(self._sizes), dtype=np.min_scalar_type(len(self._sizes)))
        self._group_numbers = np.empty(count, numbers.dtype)
        self._group_numbers[groups.members] = np.repeat(numbers, self._sizes)

    def num_steps(self, epoch: Epoch) -> int:
        batches_by_group = -(-self._sizes // epoch.batch_size)
        return int(batches_by_group.sum())

    def _parameters(self) -> dict[str, object]:
        return {"ids": self._group_numbers}

    def _summary(self) -> dict[str, str]:
        return {"samples": str(len(self._members)), "groups": str(len(self._sizes))}

    def _as_schedule(self) -> Schedule:
        schedule = super()._as_schedule()
        return schedule._replace(full_steps=self._full_steps, check_drop=self._check_drop)

    def _check(self, size: int, batch_size: int) -> None:
        check_covers("Grouped has {} ids", len(self._members), size)

    def _check_drop(self, batch_size: int) -> None:
        small = np.flatnonzero(self._sizes < batch_size)
        if small.size:
            raise ArgumentError(
                f"Dropping short batches would leave {small.size} of the {len(self._sizes)} groups "
                f"({self._sizes[small].sum()} samples) out of every epoch, since they cannot fill "
                f"a batch of {batch_size}. Group {self._names[small[0]].item()!r} has "
                f'{self._sizes[small[0]]}. Set last_batch="pad" or "partial", use fewer groups, '
                "or leave those samples out with source.subset()."
            )

    def _groups_of(self, indices: np.ndarray) -> np.ndarray:
        return self._names[self._group_numbers[indices]]

    def _groups_to_keep(self, size: int) -> Callable[[int], np.ndarray] | None:
        return self._members_beside if size == len(self._members) else None

    def _members_beside(self, index: int) -> np.ndarray:
        number = self._group_numbers[index]
        start = self._starts[number]
        return self._members[start : start + self._sizes[number]]

    def _full_steps(self, epoch: Epoch) -> int:
        return int((self._sizes // epoch.batch_size).sum())

    def _batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        steps = np.arange(start, min(stop, self.num_steps(epoch)))
        if not len(steps):
            return []
        groups, batch_numbers = self._batches_at(epoch, steps)
        first_places = batch_numbers * epoch.batch_size  # In their group's own shuffle.
        lengths = np.minimum(self._sizes[groups] - first_places, epoch.batch_size)
        ends = np.cumsum(lengths)
        places = np.arange(ends[-1]) + np.repeat(first_places - (ends - lengths), lengths)

        present, shuffle_of_step = np.unique(groups, return_inverse=True)
        keys = derive(key("grouped", epoch.seed, epoch.number), present)
        shuffle_of_row = np.repeat(shuffle_of_step, lengths)
        within_group = permute(places, self._sizes[present], keys, which=shuffle_of_row)
        indices = self._members[np.repeat(self._starts[groups], lengths) + within_group]
        return list(map(GlobalBatch, np.split(indices.astype(np.int64), ends[:-1])))

    def _batches_at(self, epoch: Epoch, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each step's group, and which of that group's batches it has."""
        full_batches, rest = np.divmod(self._sizes, epoch.batch_size)
        full_ends = np.cumsum(full_batches)
        full_steps = int(full_ends[-1])
        groups = np.empty_like(steps)
        batch_numbers = np.empty_like(steps)

        is_full = steps < full_steps
        if is_full.any():
            order_key = key("grouped batches", epoch.seed, epoch.number)
            drawn = permute(steps[is_full], full_steps, order_key)
            groups[is_full] = np.searchsorted(full_ends, drawn, side="right")
            batch_numbers[is_full] = drawn - (full_ends - full_batches)[groups[is_full]]

        # With these last, dropping them renumbers no step, so a state suits every `last_batch`.
        is_short = ~is_full
        if is_short.any():
            uneven = np.flatnonzero(rest)
            order_key = key("grouped short batches", epoch.seed, epoch.number)
            groups[is_short] = uneven[permute(steps[is_short] - full_steps, len(uneven), order_key)]
            batch_numbers[is_short] = full_batches[groups[is_short]]
        return groups, batch_numbers


def _refuse_fractions(names: np.ndarray) -> None:
    if names.dtype.kind == "f" and (names != np.round(names)).any():
        raise ArgumentTypeError(
            "ids must be integers or strings, not fractions. For aspect ratios, pass "
            "ResizeToBucket(sizes).assign(aspect_ratios), or use Bucketed."
        )
