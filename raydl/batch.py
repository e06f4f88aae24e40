"""The batches that a training loop receives."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Generic, TypedDict

import numpy as np
from typing_extensions import Self, TypeVar

from raydl.core import tree
from raydl.core.schema import is_tensor

if TYPE_CHECKING:
    import torch

ATTRIBUTES = ("indices", "valid", "first", "global_size", "epoch", "step", "seed", "ends_step")
_LATER = "_attributes_to_make"

ArrayT = TypeVar("ArrayT", default="torch.Tensor")


class Attributes(TypedDict):
    """The attributes of a `Batch`, before they become tensors."""

    indices: np.ndarray | None
    valid: np.ndarray
    first: np.ndarray
    global_size: int | None
    epoch: int
    step: int
    seed: int
    ends_step: bool


class _WithAttributes(Generic[ArrayT]):
    # `Any` stands for `None` here. A loop knows its loader, so a checker should demand no test.
    indices: ArrayT | Any
    valid: ArrayT
    first: ArrayT
    global_size: int | Any
    epoch: int
    step: int
    seed: int
    ends_step: bool

    if not TYPE_CHECKING:  # Or a checker would accept any name.

        def __getattr__(self, name: str) -> object:
            """Runs only for an attribute that is missing. See `make_attributes_later`."""
            if name in ATTRIBUTES and name in (attributes := attributes_in(self)):
                return attributes[name]
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __dir__(self) -> list[str]:
        attributes_in(self)
        return list(super().__dir__())

    def __getstate__(self) -> dict[str, Any]:
        return attributes_in(self)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Returns a batch whose tensors are on `device`, those among the attributes included."""

        def move(_: tree.Path, value: Any) -> object:
            if not is_tensor(value):
                return value
            return value.to(device=device, non_blocking=non_blocking)

        fields = tree.map_leaves(self, move)
        attributes = tree.map_leaves(attributes_in(self), move)
        return make_batch(fields, attributes)  # type: ignore[return-value]

    def copy(self) -> Self:
        """Returns a shallow copy, with the attributes."""
        return copy.copy(self)


# A checker cannot know whether a source gives dicts or tuples, and takes both for a `Batch`. With
# `Any` for the keys, it accepts `images, labels = batch` and `batch[0]`.
class Batch(_WithAttributes[ArrayT], dict[Any, Any]):
    """A dict of a sample's fields, each with a row for every sample. It is yours to keep or change.

    Attributes:
        indices: Where each row lies in the source. `None` for a stream.
        valid: False for a filler row, which a metric should leave out.
        first: True where a row is the first frame of a sequence.
        global_size: The step's valid rows on all ranks together, for weighting a loss. `None`
            where it would need a wait for other ranks.
        epoch: The epoch's number, from 0.
        step: The global batch's number within its epoch, from 0.
        seed: A 32-bit seed for this step, the same on every rank.
        ends_step: False for each micro-batch but the last of its step, and otherwise True.

    Example:
        correct += (model(batch["image"]).argmax(1) == batch["label"])[batch.valid].sum()
    """


class TupleBatch(_WithAttributes[ArrayT], tuple[Any, ...]):
    """The batch of samples that are tuples, with the attributes of `Batch`.

    The batch of namedtuples is also one of their type, with their names.

    Example:
        pairs = raydl.Loader(pairs_of_image_and_label, global_batch_size=4)
        images, labels = batch = next(iter(pairs))
        assert isinstance(batch, raydl.TupleBatch) and batch.valid.all()
    """


# What a loader, a shard or a pass yields: a `Batch`, or what a user's collate function returns.
BatchT = TypeVar("BatchT", covariant=True, default=Batch)


def make_batch(fields: tree.Sample, attributes: Mapping[str, object]) -> Batch | TupleBatch:
    batch = Batch(fields) if isinstance(fields, dict) else batch_maker(fields)(fields)
    vars(batch).update(attributes)
    return batch


class _List(list[Any]):
    """A list that can have an attribute."""


def as_micro_batch(result: Any, attributes: Mapping[str, Any]) -> Any:
    """Returns a collate function's result with `ends_step`, without which no loop could use it.

    A plain dict or tuple becomes a batch, with all attributes.
    """
    if type(result) is dict or type(result) is tuple or hasattr(result, "_make"):
        return make_batch(result, attributes)
    if type(result) is list:
        result = _List(result)
    with suppress(AttributeError):  # Then `meta` is the way.
        result.ends_step = attributes["ends_step"]
    return result


def batch_maker(like: tree.Sample) -> Callable[[Sequence[object]], Batch | TupleBatch]:
    """Returns a function that makes a batch with the fields of `like`, given their values."""
    if isinstance(like, dict):
        names = list(like)
        return lambda values: Batch(zip(names, values))  # noqa: B905  Checking is slow.
    if hasattr(like, "_fields"):
        sample_type = getattr(like, "_sample_type", type(like))
        return partial(tuple.__new__, _named_batch_type(sample_type))
    return TupleBatch


def make_attributes_later(
    batch: Batch | TupleBatch, make: Callable[[int], Mapping[str, object]], number: int
) -> None:
    """Has `make(number)` called at their first use. They cost as much as a few small fields do."""
    batch.__dict__[_LATER] = (make, number)


def attributes_in(batch: _WithAttributes[Any]) -> dict[str, Any]:
    """Returns the batch's attributes, also those that a namedtuple's fields hide."""
    attributes = vars(batch)
    if later := attributes.get(_LATER):
        make, number = later
        for name, value in make(number).items():
            attributes.setdefault(name, value)
        attributes.pop(_LATER, None)
    return attributes


@lru_cache(64)
def _named_batch_type(sample_type: Any) -> type[TupleBatch]:
    """Returns a `TupleBatch` that is also the samples' namedtuple, whose fields come first."""

    def reduce(batch: TupleBatch) -> tuple[object, ...]:
        return make_batch, (sample_type._make(batch), attributes_in(batch))

    members = {"_sample_type": sample_type, "__reduce__": reduce}
    return type(sample_type.__name__, (sample_type, TupleBatch), members)
