"""Adapts samplers that were written for other loaders, such as torch's.

They can only run forwards, so a step is found by replaying them from the start of epoch 0.
"""

import copy
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from raydl.core import fingerprint
from raydl.core.user_code import borrowed_globals, global_states, restore_globals
from raydl.errors import ArgumentTypeError, describe
from raydl.order.schedule import Epoch, GlobalBatch, Schedule
from raydl.samplers.lengths import stated_lengths
from raydl.samplers.replay import Replay, is_stepwise, stated_length
from raydl.samplers.sharded import refuse_if_sharded
from raydl.storage import pickling


def foreign_schedule(sampler: object, size: int) -> Schedule:
    if isinstance(sampler, type):
        raise ArgumentTypeError(f"sampler is a class. Write {sampler.__name__}(...).")
    if isinstance(sampler, str) or not (is_stepwise(sampler) or isinstance(sampler, Iterable)):
        raise ArgumentTypeError(
            "sampler must be a raydl or torch sampler, or have get_next_batch_indices(); "
            f"got {sampler!r}."
        )
    refuse_if_sharded(sampler, size)
    return _ForeignSampler(sampler).schedule()


class _ForeignSampler:
    """Holds the sampler as it was given, and the latest replay of it."""

    def __init__(self, sampler: object) -> None:
        try:
            self._pickled = pickling.dumps(sampler)
        except Exception as error:
            raise ArgumentTypeError(
                f"The sampler must be picklable to reach the coordinator: {describe(error)}"
            ) from error
        self._stated_length = stated_length(sampler)
        self._description = fingerprint.of_object(sampler, self._stated_length)
        self._replay: Replay | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_replay": None}

    def schedule(self, batch_size: int | None = None) -> Schedule:
        own = copy.copy(self)  # The copy has no replay, which serves only one batch size.
        return Schedule(
            name=own.fingerprint(),
            fingerprint=own.fingerprint,
            num_steps=own.num_steps,
            batches=own.batches,
            replays=True,
            resized=own.schedule,
            why_no_rebatch=own.why_no_rebatch,
            lengths=own.lengths,
        )

    def fingerprint(self) -> str:
        return self._description

    def why_no_rebatch(self) -> str | None:
        with borrowed_globals():
            sampler = pickle.loads(self._pickled)
            makes_batches = is_stepwise(sampler) or np.ndim(next(iter(sampler), 0)) > 0
        return f"{type(sampler).__name__} makes whole batches" if makes_batches else None

    def lengths(self) -> np.ndarray | None:
        with borrowed_globals():
            return stated_lengths(pickle.loads(self._pickled))

    def num_steps(self, epoch: Epoch) -> int | None:
        if self._replay and epoch.number in self._replay.lengths:
            return self._replay.lengths[epoch.number]
        with self._replay_at(epoch, step=None) as replay:
            return replay.finish_epoch()

    def batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        if self._replay and epoch.number in self._replay.past_epochs:
            batches = self._replay.past_epochs[epoch.number][start:stop]
        else:
            with self._replay_at(epoch, step=start) as replay:
                batches = replay.steps(start, stop)
        return [GlobalBatch(indices) for indices in batches]

    @contextmanager
    def _replay_at(self, epoch: Epoch, step: int | None) -> Iterator[Replay]:
        """Gives a replay that is in the epoch and can reach the step, with its own generators."""
        # It is taken out while in use: after an error or Ctrl-C, the sampler's state is unknown.
        replay = self._replay
        self._replay = None
        with borrowed_globals():
            if replay is None or not replay.can_reach(epoch.number, step):
                replay = Replay(self._pickled, self._stated_length, epoch)
            restore_globals(replay.random_states)
            replay.go_to(epoch.number)
            yield replay
            replay.random_states = global_states()
        self._replay = replay
