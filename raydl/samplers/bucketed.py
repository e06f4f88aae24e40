"""The sampler that puts samples of similar length into one batch."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.core.permutation import permute
from raydl.core.randomness import key, uniforms
from raydl.data.base import IndexedData
from raydl.errors import ArgumentError, warn
from raydl.order.schedule import Epoch, GlobalBatch, Schedule
from raydl.samplers.base import BuiltInSampler, check_covers
from raydl.samplers.lengths import as_lengths

# In an epoch's order, a sample may pass those up to this much longer, or else this many.
_SIMILAR = 1.03
_LEAST_REACH = 3


class _Layout(NamedTuple):
    """Step `i` of the epoch is `order[starts[i] : stops[i]]`."""

    epoch: Epoch
    order: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


class Bucketed(BuiltInSampler):
    """Every sample once an epoch, in shuffled batches of similar length, so that little is padding.

    `lengths` may as well be durations or aspect ratios. With `max_tokens`, the longest of a global
    batch times its rows stays within it, and `global_batch_size` is the most rows allowed. Every
    epoch has other batches, and the same number of them.

    Example:
        samplers.Bucketed([len(video) for video in videos], max_tokens=4096)
    """

    _batch_structure = "groups samples into batches by their length"

    def __init__(self, lengths: ArrayLike, max_tokens: float | None = None) -> None:
        self._lengths = as_lengths(lengths)
        self._max_tokens = None if max_tokens is None else _as_budget(max_tokens, self._lengths)
        self._ascending = np.argsort(self._lengths, kind="stable")
        ordered = self._lengths[self._ascending]
        # Each epoch, a sample draws its place in the order from [low, high).
        self._low = np.searchsorted(ordered, ordered)
        similar = np.searchsorted(ordered, ordered * _SIMILAR, side="right")
        self._high = np.maximum(similar, self._low + _LEAST_REACH)
        self._cuts: dict[int, np.ndarray] = {}
        self._layout: _Layout | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_layout": None}

    @property
    def lengths(self) -> np.ndarray:
        """Each sample's length, by which `Loader(slicing="balanced")` deals rows to ranks."""
        lengths = self._lengths.view()
        lengths.flags.writeable = False
        return lengths

    def num_steps(self, epoch: Epoch) -> int:
        if self._max_tokens is None:
            return -(-len(self._lengths) // epoch.batch_size)
        return len(self._budget_cuts(self._max_tokens, epoch.batch_size)) - 1

    def _parameters(self) -> dict[str, object]:
        return {"lengths": self._lengths, "max_tokens": self._max_tokens}

    def _schedule(self, data: IndexedData, batch_size: int) -> Schedule:
        schedule = super()._schedule(data, batch_size)
        return schedule._replace(has_budget=self._max_tokens is not None)

    def _check(self, size: int, batch_size: int) -> None:
        check_covers("Bucketed has {} lengths", len(self._lengths), size)

    def _check_world(self, batch_size: int, world_size: int) -> None:
        if self._max_tokens is None:
            return
        rows = np.diff(self._budget_cuts(self._max_tokens, batch_size))
        if few := np.count_nonzero(rows < world_size):
            warn(
                f"In {few} of {len(rows)} steps the batch is smaller than the world of "
                f"{world_size}, so some ranks get a filler. Mask it with batch.valid. max_tokens "
                "counts all ranks together, and a longest sample for each takes "
                f"{world_size * self._lengths.max():.10g}."
            )

    def _batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        layout = self._layout
        if layout is None or layout.epoch != epoch:
            starts, stops = self._shuffled_steps(epoch)
            layout = _Layout(epoch, self._order(epoch), starts, stops)
            self._layout = layout
        spans = zip(layout.starts[start:stop], layout.stops[start:stop], strict=True)
        # Copies, or whoever keeps a batch would keep the whole epoch's order.
        return [GlobalBatch(layout.order[first:end].copy()) for first, end in spans]

    def _order(self, epoch: Epoch) -> np.ndarray:
        """Returns all samples, roughly from short to long."""
        numbers = np.arange(len(self._lengths))  # In the ascending order.
        chances = uniforms(key("bucketed", epoch.seed, epoch.number), numbers)
        # A sort key has the drawn place, in fixed point, in its high bits and the sample's number
        # in its low bits. The keys are then distinct, so any sort gives the same order.
        number_bits = (len(numbers) + _LEAST_REACH).bit_length()
        fraction_bits = min(63 - 2 * number_bits, 16)
        reach = (self._high - self._low) << fraction_bits
        places = (self._low << fraction_bits) + (chances * reach).astype(np.int64)
        sorted_keys = np.sort((places << number_bits) | numbers)
        return self._ascending[sorted_keys & ((1 << number_bits) - 1)]

    def _shuffled_steps(self, epoch: Epoch) -> tuple[np.ndarray, np.ndarray]:
        """Returns where each step's batch starts and stops in the epoch's order."""
        count = self.num_steps(epoch)
        batch_of_step = permute(np.arange(count), count, key("buckets", epoch.seed, epoch.number))
        if self._max_tokens is None:
            # The last step is the short one. Its lengths vary, so "drop" slights none of them.
            cuts = np.arange(count + 1) * epoch.batch_size
            lacking = cuts[-1] - len(self._lengths)
            short_batch = batch_of_step[-1]
            cuts[short_batch + 1 :] -= lacking
        else:
            cuts = self._budget_cuts(self._max_tokens, epoch.batch_size)
        return cuts[batch_of_step], cuts[batch_of_step + 1]

    def _budget_cuts(self, budget: float, batch_size: int) -> np.ndarray:
        """Returns the bounds of the batches in an epoch's order, which are the same every epoch."""
        if batch_size not in self._cuts:
            # The rows that a batch may have if it ends at each place.
            longest = np.maximum(self._longest_at_each_place(), budget / (batch_size + 1))
            rows = np.minimum(budget // longest, batch_size).astype(np.int64)
            cuts = [len(rows)]  # From the longest samples down.
            while (stop := cuts[-1]) > 0:
                cuts.append(max(stop - int(rows[stop - 1]), 0))
            if len(cuts) > 2:  # The last two share their rows, so that none is left with a few.
                cuts[-2] = max(cuts[-2], cuts[-3] // 2)
            self._cuts[batch_size] = np.array(cuts[::-1])
        return self._cuts[batch_size]

    def _longest_at_each_place(self) -> np.ndarray:
        """Returns the greatest length that any epoch's order can have at each place."""
        earliest_places = np.searchsorted(self._high, self._low, side="right")
        places = np.arange(len(earliest_places))
        last_to_reach = np.searchsorted(earliest_places, places, side="right") - 1
        return self._lengths[self._ascending[last_to_reach]]


def _as_budget(max_tokens: float, lengths: np.ndarray) -> float:
    budget = arguments.number("max_tokens", max_tokens, 0, 2**53)
    if not budget:
        raise ArgumentError("max_tokens must be above 0. For no limit, pass None.")
    if (beyond := np.flatnonzero(lengths > budget)).size:
        raise ArgumentError(
            f"Sample {beyond[0]} has length {lengths[beyond[0]]:.10g}, and {beyond.size} of "
            f"{len(lengths)} exceed max_tokens={max_tokens}. Raise it to {lengths.max():.10g}, or "
            "cut those samples and pass the lengths that they then have."
        )
    return int(budget) if budget.is_integer() else budget
