"""Runs a sampler of another library forwards, epoch after epoch.

There are two kinds. One is iterable, as torch's are, and yields indices or whole batches. A
stepwise one has `get_next_batch_indices()`, `is_epoch_based`, `length` and `reset()`.
"""

import itertools
import pickle
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np

from raydl.core import arguments
from raydl.core.randomness import key
from raydl.core.user_code import global_states, seed_globals
from raydl.order.schedule import Epoch

_INDICES_KEPT = 1 << 22  # Of past epochs.
_FEWEST_EPOCHS_KEPT = 2
_OVERHEAD_IN_INDICES = 16  # A smaller batch takes as much memory as one of this size.
_STEPS_KEPT_IF_ENDLESS = 8192
_LONGEST_BELIEVABLE = 1 << 40  # Some endless samplers state a huge length.


class Replay:
    """One copy of the sampler, run from epoch 0, and the batches that it made lately.

    Attributes:
        lengths: The steps of each epoch that it has finished, or `None` for an endless one.
        past_epochs: All the batches of the latest epochs before the current one.
        random_states: The global generators as the sampler left them. Its user swaps them in.
    """

    def __init__(self, pickled: bytes, stated_length: int | None, epoch: Epoch) -> None:
        self.lengths: dict[int, int | None] = {}
        self.past_epochs: dict[int, list[np.ndarray]] = {}
        self._seed = epoch.seed
        self._batch_size = epoch.batch_size

        # Samplers often have no length, or a wrong one. Far beyond any likely end, there is none.
        likely_steps = epoch.size // epoch.batch_size
        if stated_length and stated_length < _LONGEST_BELIEVABLE:
            likely_steps = max(likely_steps, stated_length)
        self._endless_after = 4 * likely_steps + 10_000

        seed_globals(key("foreign", self._seed))
        self._sampler = pickle.loads(pickled)
        self._begin_epoch(0)
        self.random_states = global_states()

    def can_reach(self, epoch: int, step: int | None) -> bool:
        """Returns whether a step, or with `None` the epoch's end, is kept or still lies ahead."""
        if epoch == self._epoch:
            return step is None or step >= self._first_kept_step
        # What follows an endless epoch must not depend on how far that one was played.
        return epoch > self._epoch and self._steps_made <= self._endless_after

    def go_to(self, epoch: int) -> None:
        while self._epoch < epoch:
            if self.finish_epoch() is not None:
                self.past_epochs[self._epoch] = self._kept
                self._forget_old_epochs()
            self._begin_epoch(self._epoch + 1)

    def finish_epoch(self) -> int | None:
        """Returns the current epoch's number of steps, or `None` if it is endless."""
        self._make_steps_before(self._endless_after)
        has_ended = self._steps_made < self._endless_after
        self.lengths[self._epoch] = self._steps_made if has_ended else None
        return self.lengths[self._epoch]

    def steps(self, start: int, stop: int) -> list[np.ndarray]:
        """Returns the batches of a range of the current epoch's steps, or as many as it has."""
        if start > self._endless_after:
            self._forget_steps_before(start - _STEPS_KEPT_IF_ENDLESS)
        self._make_steps_before(stop)
        return self._kept[start - self._first_kept_step : stop - self._first_kept_step]

    @property
    def _steps_made(self) -> int:
        return self._first_kept_step + len(self._kept)

    def _begin_epoch(self, epoch: int) -> None:
        seed_globals(key("foreign", self._seed, epoch))
        self._epoch = epoch
        self._kept: list[np.ndarray] = []
        self._first_kept_step = 0
        self._batches = _batches_of(self._sampler, epoch, self._batch_size)

    def _make_steps_before(self, step: int) -> None:
        missing = max(step - self._steps_made, 0)
        self._kept += itertools.islice(self._batches, missing)

    def _forget_steps_before(self, step: int) -> None:
        """Drops the kept ones, and runs through those that are not made yet without keeping any."""
        missing = max(step - self._steps_made, 0)
        dropped = min(max(step - self._first_kept_step, 0), len(self._kept))
        skipped = sum(1 for _ in itertools.islice(self._batches, missing))
        del self._kept[:dropped]
        self._first_kept_step += dropped + skipped

    def _forget_old_epochs(self) -> None:
        steps_affordable = _INDICES_KEPT // max(self._batch_size, _OVERHEAD_IN_INDICES)
        steps_kept = sum(map(len, self.past_epochs.values()))
        while len(self.past_epochs) > _FEWEST_EPOCHS_KEPT and steps_kept > steps_affordable:
            oldest = next(iter(self.past_epochs))
            steps_kept -= len(self.past_epochs.pop(oldest))


def is_stepwise(sampler: object) -> bool:
    return hasattr(sampler, "get_next_batch_indices")


def stated_length(sampler: Any) -> int | None:
    """Returns the length that a sampler claims, which may count indices or batches."""
    try:
        if not is_stepwise(sampler):
            return len(sampler) if isinstance(sampler, Sized) else None
        return int(_value_of(sampler.length)) if _value_of(sampler.is_epoch_based) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _batches_of(sampler: object, epoch: int, batch_size: int) -> Iterator[np.ndarray]:
    if is_stepwise(sampler):
        batches = _stepwise_batches(sampler, epoch)
    else:
        batches = _iterated_batches(sampler, epoch, batch_size)
    name = f"A batch of {type(sampler).__name__}"
    return (arguments.integers(name, indices) for indices in batches)


def _iterated_batches(sampler: Any, epoch: int, batch_size: int) -> Iterator[object]:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    elif hasattr(getattr(sampler, "sampler", None), "set_epoch"):  # A BatchSampler wraps another.
        sampler.sampler.set_epoch(epoch)
    items = iter(sampler)
    for item in items:
        if np.ndim(item) > 0:
            yield item
        else:
            yield [item, *itertools.islice(items, batch_size - 1)]


def _stepwise_batches(sampler: Any, epoch: int) -> Iterator[object]:
    length = None
    if _value_of(sampler.is_epoch_based):
        if epoch > 0:
            sampler.reset()
        length = stated_length(sampler)
    steps = itertools.count() if length is None else range(length)
    for _ in steps:
        try:
            yield sampler.get_next_batch_indices()
        except StopIteration:
            return


def _value_of(member: object) -> Any:
    """Stepwise samplers have either attributes or methods."""
    return member() if callable(member) else member
