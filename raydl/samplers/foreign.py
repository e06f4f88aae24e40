"""Samplers written for other loaders. They can only run forwards, so seeking replays them."""

import copy
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.randomness import key
from raydl.core.user_code import borrowed_globals, global_states, restore_globals, seed_globals
from raydl.errors import ArgumentTypeError, describe
from raydl.order.schedule import Epoch, GlobalBatch, Schedule
from raydl.samplers.sharded import refuse_if_sharded
from raydl.storage import pickling

T = TypeVar("T")
_INDICES_KEPT = 1 << 22
_STEPS_KEPT_IF_ENDLESS = 8192


def foreign_schedule(sampler: object, size: int) -> Schedule:
    if isinstance(sampler, type):
        raise ArgumentTypeError(f"sampler is a class. Write {sampler.__name__}(...).")
    if isinstance(sampler, str) or not (_is_stepwise(sampler) or isinstance(sampler, Iterable)):
        raise ArgumentTypeError(
            "sampler must be a raydl or torch sampler, or have get_next_batch_indices(); "
            f"got {sampler!r}."
        )
    refuse_if_sharded(sampler, size)
    return _Foreign(sampler).schedule()


class _Foreign:
    def __init__(self, sampler: object) -> None:
        try:
            self._pickled = pickling.dumps(sampler)
        except Exception as error:
            raise ArgumentTypeError(
                f"The sampler must be picklable to reach the coordinator: {describe(error)}"
            ) from error
        self._stated_length = _stated_length(sampler)
        self._description = fingerprint.of_object(sampler, self._stated_length)
        self._replay: _Replay | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_replay": None}

    def __repr__(self) -> str:
        return self._description

    def schedule(self, batch_size: int | None = None) -> Schedule:
        own = copy.copy(self)  # A replay serves one batch size.
        return Schedule(
            repr(own),
            own.__repr__,
            own.num_steps,
            own.batches,
            replays=True,
            resized=own.schedule,
            why_no_rebatch=own.why_no_rebatch,
        )

    def why_no_rebatch(self) -> str | None:
        with borrowed_globals():
            sampler = pickle.loads(self._pickled)
            makes_batches = _is_stepwise(sampler) or np.ndim(next(iter(sampler), 0)) > 0
        return f"{type(sampler).__name__} makes whole batches" if makes_batches else None

    def num_steps(self, epoch: Epoch) -> int | None:
        if self._replay and epoch.number in self._replay.lengths:
            return self._replay.lengths[epoch.number]
        return self._using_replay(epoch, None, lambda replay: replay.finish_epoch())

    def batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        if self._replay and epoch.number in self._replay.finished:
            batches = self._replay.finished[epoch.number][start:stop]
        else:
            batches = self._using_replay(epoch, start, lambda replay: replay.steps(start, stop))
        return [GlobalBatch(indices) for indices in batches]

    def _using_replay(self, epoch: Epoch, step: int | None, use: Callable[["_Replay"], T]) -> T:
        # Taken out while in use: after an error or Ctrl-C, the sampler's state is unknown.
        replay, self._replay = self._replay, None
        with borrowed_globals():
            if replay is None or not replay.can_reach(epoch.number, step):
                replay = _Replay(self._pickled, self._stated_length, epoch)
            restore_globals(replay.random_states)
            replay.go_to(epoch.number)
            result = use(replay)
            replay.random_states = global_states()
        self._replay = replay
        return result


class _Replay:
    """One copy of the sampler, run from epoch 0, and the batches that it made lately."""

    def __init__(self, pickled: bytes, stated_length: int | None, epoch: Epoch) -> None:
        self.lengths: dict[int, int | None] = {}
        self.finished: dict[int, list[np.ndarray]] = {}
        self._seed, self._batch_size = epoch.seed, epoch.batch_size
        # Samplers often have no length, or a wrong one. Far beyond any likely end, there is none.
        believable = stated_length if stated_length and stated_length < 1 << 40 else 0
        self._endless_after = 4 * max(believable, epoch.size // epoch.batch_size) + 10_000
        seed_globals(key("foreign", self._seed))
        self._sampler = pickle.loads(pickled)
        self._begin(0)
        self.random_states = global_states()

    def can_reach(self, number: int, step: int | None) -> bool:
        if number == self._number:
            return step is None or step >= self._forgotten
        # What follows an endless epoch must not depend on how far that one was played.
        return number > self._number and self._made <= self._endless_after

    def go_to(self, number: int) -> None:
        while self._number < number:
            if self.finish_epoch() is not None:
                self.finished[self._number] = self._kept
                self._forget_old_epochs()
            self._begin(self._number + 1)

    def finish_epoch(self) -> int | None:
        self._pull(self._endless_after)
        self.lengths[self._number] = self._made if self._made < self._endless_after else None
        return self.lengths[self._number]

    def steps(self, start: int, stop: int) -> list[np.ndarray]:
        if start > self._endless_after:
            self._forget_before(start - _STEPS_KEPT_IF_ENDLESS)
        self._pull(stop)
        return self._kept[start - self._forgotten : stop - self._forgotten]

    @property
    def _made(self) -> int:
        return self._forgotten + len(self._kept)

    def _begin(self, number: int) -> None:
        seed_globals(key("foreign", self._seed, number))
        self._number = number
        self._kept: list[np.ndarray] = []
        self._forgotten = 0
        self._running = _run_epoch(self._sampler, number, self._batch_size)

    def _pull(self, stop: int) -> None:
        self._kept += itertools.islice(self._running, max(stop - self._made, 0))

    def _forget_before(self, step: int) -> None:
        surplus = max(step - self._forgotten, 0)
        unmade = itertools.islice(self._running, max(step - self._made, 0))
        self._forgotten += min(surplus, len(self._kept)) + sum(1 for _ in unmade)
        del self._kept[:surplus]

    def _forget_old_epochs(self) -> None:
        sizes = [len(batches) * max(self._batch_size, 16) for batches in self.finished.values()]
        while len(sizes) > 2 and sum(sizes) > _INDICES_KEPT:
            del self.finished[next(iter(self.finished))], sizes[0]


def _run_epoch(sampler: Any, number: int, batch_size: int) -> Iterator[np.ndarray]:
    name = f"A batch of {type(sampler).__name__}"
    if _is_stepwise(sampler):
        for indices in _stepwise_epoch(sampler, number):
            yield arguments.integers(name, indices)
        return
    for part in (sampler, getattr(sampler, "sampler", None)):  # A BatchSampler wraps another.
        if hasattr(part, "set_epoch"):
            part.set_epoch(number)  # type: ignore[union-attr]
            break
    items = iter(sampler)
    for item in items:
        is_batch = np.ndim(item) > 0
        indices = item if is_batch else [item, *itertools.islice(items, batch_size - 1)]
        yield arguments.integers(name, indices)


def _stepwise_epoch(sampler: Any, number: int) -> Iterator[Any]:
    epoch_based = _value(sampler.is_epoch_based)
    if number and epoch_based:
        sampler.reset()
    length = _stated_length(sampler) if epoch_based else None
    for _ in itertools.count() if length is None else range(length):
        try:
            yield sampler.get_next_batch_indices()
        except StopIteration:
            return


def _is_stepwise(sampler: object) -> bool:
    return hasattr(sampler, "get_next_batch_indices")


def _stated_length(sampler: Any) -> int | None:
    try:
        if _is_stepwise(sampler):
            return int(_value(sampler.length)) if _value(sampler.is_epoch_based) else None
        return len(sampler) if isinstance(sampler, Sized) else None
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _value(attribute: object) -> Any:
    return attribute() if callable(attribute) else attribute
