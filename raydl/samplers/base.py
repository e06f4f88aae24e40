"""The base classes of samplers, and how a sampler becomes the engine's `Schedule`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments, fingerprint, notebook
from raydl.core.randomness import key
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.data.base import IndexedData
from raydl.errors import ArgumentError, OutOfRangeError
from raydl.order.schedule import Epoch, GlobalBatch, Schedule
from raydl.samplers.foreign import foreign_schedule
from raydl.samplers.lengths import stated_lengths
from raydl.samplers.wrapped import with_inner_samplers


class Sampler(ABC):
    """Chooses the indices of each global batch. Both methods must be pure.

    Example:
        class Backwards(samplers.Sampler):
            def num_steps(self, epoch):
                return epoch.size // epoch.batch_size

            def batch(self, epoch, step):
                top = epoch.size - 1 - step * epoch.batch_size
                return range(top, top - epoch.batch_size, -1)
    """

    slicing = "contiguous"
    # What the sampler does with a batch that cutting the epoch to another size would break.
    _batch_structure: str | None = "chooses whole batches"

    @abstractmethod
    def num_steps(self, epoch: Epoch) -> int | None:
        """The number of global batches in `epoch`, or `None` if it never ends."""

    @abstractmethod
    def batch(self, epoch: Epoch, step: int) -> ArrayLike:
        """The indices of one global batch: at least one, and at most `epoch.batch_size`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _schedule(self, data: IndexedData, batch_size: int) -> Schedule:
        self._check(len(data), batch_size)
        return self._as_schedule()

    def _as_schedule(self) -> Schedule:
        return Schedule(
            name=repr(self),
            fingerprint=self._fingerprint,
            num_steps=self._checked_num_steps,
            batches=self._batches,
            slicing=self.slicing,
            check_world=self._check_world,
            groups_of=self._groups_of,
            is_quick=vars(type(self)).get("_is_quick", False),  # A subclass may be slow.
            why_no_rebatch=self._why_no_rebatch,
            lengths=partial(stated_lengths, self),
        )

    def _why_no_rebatch(self) -> str | None:
        if self._batch_structure is None:
            return None
        return f"{type(self).__name__} {self._batch_structure}"

    def _fingerprint(self) -> str:
        return fingerprint.of_object(self)

    def _groups_of(self, indices: np.ndarray) -> np.ndarray | None:
        """Returns the class or domain that each index is drawn from, if there are such."""
        return None

    def _groups_to_keep(self, size: int) -> Callable[[int], np.ndarray] | None:
        """Returns `Schedule.members_beside`, if it has that for a source of this size."""
        return None

    def _check(self, size: int, batch_size: int) -> None:
        """Refuses a source or batch size that this sampler cannot serve."""

    def _check_world(self, batch_size: int, world_size: int) -> None:
        """Warns if this many ranks would defeat the sampler's purpose."""

    def _batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        """Returns the batches of a range of steps, or as many of them as the epoch has."""
        name = f"{type(self).__name__}.batch()"
        steps = self._checked_num_steps(epoch)
        if steps is not None:
            stop = min(stop, steps)
        batches = []
        with borrowed_globals():
            for step in range(start, stop):
                seed_globals(key("custom", epoch.seed, epoch.number, step))
                batches.append(GlobalBatch(arguments.integers(name, self.batch(epoch, step))))
        return batches

    def _checked_num_steps(self, epoch: Epoch) -> int | None:
        name = f"{type(self).__name__}.num_steps()"
        return arguments.optional_integer(name, self.num_steps(epoch))


class BuiltInSampler(Sampler):
    """A sampler that computes many steps at once, in `_batches`."""

    def batch(self, epoch: Epoch, step: int) -> np.ndarray:
        if batches := self._batches(epoch, step, step + 1):
            return batches[0].real()
        raise OutOfRangeError(f"Epoch {epoch.number} has no step {step}.")

    def _parameters(self) -> dict[str, object]:
        """Returns all that decides the order. Saved states hold these names and values."""
        return {}

    def _fingerprint(self) -> str:
        return fingerprint.of_call(type(self).__name__, self._parameters())

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value}" for name, value in self._summary().items())
        return f"{type(self).__name__}({shown})"

    def _repr_html_(self) -> str:
        return notebook.as_html(type(self).__name__, self._summary())

    def _summary(self) -> dict[str, str]:
        parameters = self._parameters().items()
        return {name: _in_brief(value) for name, value in parameters if value is not None}


class FlatSampler(BuiltInSampler):
    """A sampler whose epoch is one long sequence of indices, cut into batches.

    A place is a number in that sequence, counted from 0.
    """

    _batch_structure: str | None = None

    @abstractmethod
    def _length(self, epoch: Epoch) -> int | None:
        """Returns the length of the sequence, or `None` if it is endless."""

    @abstractmethod
    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        """Returns the indices at the places of some consecutive steps."""

    def _as_schedule(self) -> Schedule:
        schedule = super()._as_schedule()
        if vars(type(self)).get("_takes_any_places"):  # In `_at`. A subclass's may not.
            return schedule._replace(indices_at=self._at)
        return schedule

    def num_steps(self, epoch: Epoch) -> int | None:
        length = self._length(epoch)
        return None if length is None else -(-length // epoch.batch_size)

    def _batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        size = epoch.batch_size
        length = self._length(epoch)
        end = stop * size if length is None else min(stop * size, length)
        indices = self._at(epoch, np.arange(start * size, end))
        return [GlobalBatch(indices[at : at + size]) for at in range(0, len(indices), size)]


def _in_brief(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    if len(value) <= 8:
        return f"[{', '.join(f'{each:.10g}' for each in value.tolist())}]"
    return f"<{len(value):,} values from {value.min():.10g} to {value.max():.10g}>"


def some_indices(name: str, indices: ArrayLike) -> np.ndarray:
    """Checks an argument that must be a list of at least one index."""
    array = arguments.integers(name, indices)
    if not len(array):
        raise ArgumentError(f"{name} is empty, so there is nothing to draw.")
    return array


def positive_sizes(part: str, sizes: ArrayLike) -> np.ndarray:
    """Checks an argument that has the sizes of the source's parts, such as its domains."""
    array = some_indices(f"The list of {part.lower()} sizes", sizes)
    if array.min() < 1:
        raise ArgumentError(f"{part} {array.argmin()} has {array.min()} samples. Leave it out.")
    return array


def check_covers(statement: str, count: int, size: int) -> None:
    """Requires a sampler's `count` to be the source's size. `statement` has a {} for it."""
    if count != size:
        raise ArgumentError(
            f"{statement.format(count)}, but the source has {size} samples. Take both from the "
            "same source, after any split or subset."
        )


def schedule_of(sampler: object, data: IndexedData, batch_size: int) -> Schedule:
    """Fits any kind of sampler to a source."""
    if isinstance(sampler, Sampler):
        schedule = sampler._schedule(data, batch_size)  # noqa: SLF001
    else:
        schedule = foreign_schedule(sampler, len(data))
    return schedule._replace(members_beside=_stated_groups(sampler, len(data)))


def _stated_groups(sampler: object, size: int) -> Callable[[int], np.ndarray] | None:
    """A sampler that wraps `Grouped` needs its stand-ins from the same groups."""
    for each in with_inner_samplers(sampler):
        if isinstance(each, Sampler) and (found := each._groups_to_keep(size)):  # noqa: SLF001
            return found
    return None
