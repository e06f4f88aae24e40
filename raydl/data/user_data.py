"""Reads samples that a user's function or dataset produces.

The code runs with its random generators seeded for each sample, so that a sample does not depend on
the reader or the batch that it is in.
"""

import operator
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from raydl.core import fingerprint, returned, tree, user_code
from raydl.core.columns import Columns, Row
from raydl.core.declared import Declared
from raydl.core.failure import Failure, attempt, is_transient
from raydl.core.own_generators import OwnGenerators
from raydl.core.schema import Schema
from raydl.core.tree import Sample
from raydl.data import hugging_face
from raydl.data.base import IndexedData
from raydl.data.sample_seeding import SampleSeeding
from raydl.data.traits import Traits
from raydl.errors import ArgumentError
from raydl.storage import handles
from raydl.storage.context import ReadContext

_GETTERS = {"__getitem__", "__getitems__"}


class MapStyleDataset(Protocol):
    """Any object that is indexed by number. It may also have `__getitems__`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class FunctionData(IndexedData):
    """Calls a function for each index."""

    def __init__(self, get: Callable[[int], object], length: int, schema: object) -> None:
        self._get = get
        self._generators = OwnGenerators(get)
        self._length = length
        self._declared = None if schema is None else Declared(schema)
        self._token = uuid.uuid4().hex  # Names what a `ReadContext` keeps for this source.
        self.traits = Traits(can_be_as_returned=schema is None)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        name = getattr(self._get, "__name__", type(self._get).__name__)
        return f"Function({name}, {len(self):,} samples)"

    def fingerprint(self) -> str:
        return fingerprint.of_object(self._get, name="Function")

    def schema(self) -> Schema | None:
        if self._declared:
            return self._declared.fields
        return super().schema()

    def user_objects(self) -> list[object]:
        return [self._get]

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        self._undo_if_a_trial(context)
        samples = self._read_each(indices, keys, context)
        if len(indices) and self._generators.were_made_by_first_use():
            return self._read_each(indices, keys, context)  # Now they can be seeded.
        return samples

    def _undo_if_a_trial(self, context: ReadContext) -> None:
        """Sees to it that a look at some samples leaves no open file in the user's objects."""
        if context.is_a_trial:
            context.enter_once(self._token, handles.left_unopened(self.user_objects()))

    def _read_each(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        seeding = context.remembered((self._token, "seeding"), SampleSeeding)
        index_list = indices.tolist()
        key_list = keys.tolist()

        def unseeded(index: int) -> Sample:
            return self._as_sample(self._get(index), context)

        def seeded(index: int, key: int) -> Sample:
            user_code.seed_globals(key)
            self._generators.seed(key)
            if not seeding.is_watching:
                return unseeded(index)
            with seeding.watching():
                return unseeded(index)

        rows: list[Row] = []
        with self._generators.borrowed():
            if seeding.needs_only_torch and not self._generators:
                rows += seeding.read_with_torch_alone(unseeded, index_list, key_list)
            for index, key in zip(index_list[len(rows) :], key_list[len(rows) :], strict=True):
                work = partial(attempt, seeded, index, key)
                rows.append(context.retries.retrying(work, f"sample {index}", is_transient))
        return Columns.of_rows(rows)

    def _as_sample(self, value: object, context: ReadContext) -> Sample:
        if context.as_returned:
            return returned.as_sample(value)
        sample = tree.as_sample(value)
        if self._declared:
            return self._declared.conform(sample)
        return sample


@dataclass
class Trust:
    """What one reader has learnt about a dataset's `__getitems__`."""

    stands_in_for_getitem: bool


class DatasetData(FunctionData):
    """Reads a map-style dataset, through `__getitems__` where that gives the same samples."""

    def __init__(self, dataset: MapStyleDataset, schema: object = None) -> None:
        super().__init__(partial(operator.getitem, dataset), len(dataset), schema)
        self._dataset: Any = dataset

    def __repr__(self) -> str:
        return f"{type(self._dataset).__name__}({len(self):,} samples)"

    def fingerprint(self) -> str:
        return fingerprint.of_object(self._dataset)

    def content(self) -> str | None:
        return _content_of(self._dataset)

    def user_objects(self) -> list[object]:
        return [self._dataset]

    def refresh(self) -> None:
        if len(self._dataset) != len(self):
            raise ArgumentError(
                f"The {type(self._dataset).__name__} had {len(self):,} samples when the loader was "
                f"built, and now has {len(self._dataset):,}. Build a new loader, and call its "
                "set_epoch to go on counting."
            )

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        samples = self.read_together(indices, context)
        if isinstance(samples, Columns):
            return samples
        return self.read_one_by_one(indices, keys, context)  # This also finds a bad sample.

    def read_one_by_one(
        self, indices: np.ndarray, keys: np.ndarray, context: ReadContext
    ) -> Columns:
        return super().read(indices, keys, context)

    def read_together(self, indices: np.ndarray, context: ReadContext) -> Columns | Failure | None:
        """Calls `__getitems__` once. Returns `None` if that cannot stand in for `__getitem__`."""
        trust = context.remembered(self._token, lambda: Trust(uses_getitems(self._dataset)))
        # Generators need a seed for each sample.
        if not trust.stands_in_for_getitem or not len(indices) or self._generators:
            return None
        self._undo_if_a_trial(context)
        call = partial(self._call_getitems, indices.tolist(), trust)
        result = context.retries.retrying(call, "a batch of samples", is_transient)
        if not trust.stands_in_for_getitem:
            return None
        if isinstance(result, Failure):
            return result
        if self._generators.were_made_by_first_use():
            return None
        return self._samples_in(result, len(indices), trust, context)

    def _call_getitems(self, indices: list[int], trust: Trust) -> object:
        with user_code.borrowed_globals():
            before = user_code.global_states()
            result = attempt(self._dataset.__getitems__, indices)
            # Random draws need a seed for each sample, or they would depend on the rank's slice.
            if user_code.have_changed(before):
                trust.stands_in_for_getitem = False
        return result

    def _samples_in(
        self, result: object, count: int, trust: Trust, context: ReadContext
    ) -> Columns | Failure | None:
        """Makes samples of what `__getitems__` has returned, if it is a list of them."""
        if not isinstance(result, list) or len(result) != count:
            trust.stands_in_for_getitem = False
            return None
        if _may_be_collated(result):
            return None
        return Columns.of_rows([attempt(self._as_sample, value, context) for value in result])


def uses_getitems(dataset: object) -> bool:
    """Tells whether it has a `__getitems__` that no subclass's own `__getitem__` overrules."""
    for kind in type(dataset).__mro__:
        if getters := vars(kind).keys() & _GETTERS:
            return "__getitems__" in getters and callable(getattr(dataset, "__getitems__", None))
    return False


def _may_be_collated(values: list[object]) -> bool:
    """Tells whether the list could also be one of columns, as `[features, labels]` is for two."""
    return all(
        (isinstance(value, list) and len(value) == len(values))
        or tuple(getattr(value, "shape", ()))[:1] == (len(values),)
        for value in values
    )


def _content_of(dataset: Any) -> str | None:
    """Describes the rows of the datasets that are known to hold an order of their own."""
    if hugging_face.is_dataset(dataset):
        return f"rows #{hugging_face.digest(dataset)}"
    kinds = {(kind.__module__, kind.__name__) for kind in type(dataset).__mro__}
    if ("torch.utils.data.dataset", "Subset") in kinds:
        chosen = fingerprint.of_call("Subset", {"indices": np.asarray(dataset.indices, np.int64)})
        return " of ".join(filter(None, (chosen, _content_of(dataset.dataset))))
    if ("torch.utils.data.dataset", "ConcatDataset") in kinds:
        return ", ".join(filter(None, map(_content_of, dataset.datasets))) or None
    return None
