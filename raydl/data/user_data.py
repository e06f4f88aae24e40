"""Samples that a user's code produces."""

import operator
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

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
from raydl.data.traits import Traits
from raydl.errors import ArgumentError
from raydl.storage import handles
from raydl.storage.context import ReadContext

_GETTERS = {"__getitem__", "__getitems__"}


class FunctionData(IndexedData):
    def __init__(self, get: Callable[[int], object], length: int, schema: object) -> None:
        self._get = get
        self._generators = OwnGenerators(get)
        self._length = length
        self._declared = None if schema is None else Declared(schema)
        self._token = uuid.uuid4().hex
        self.traits = Traits(can_be_as_returned=schema is None)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        name = getattr(self._get, "__name__", type(self._get).__name__)
        return f"Function({name}, {len(self):,} samples)"

    def fingerprint(self) -> str:
        return fingerprint.of_object(self._get, name="Function")

    def schema(self) -> Schema | None:
        return self._declared.fields if self._declared else super().schema()

    def user_objects(self) -> list[object]:
        return [self._get]

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if context.is_a_trial:
            context.enter_once(self._token, handles.left_unopened(self.user_objects()))
        samples = self._read(indices, keys, context)
        if len(indices) and self._generators.were_made_by_first_use():
            return self._read(indices, keys, context)
        return samples

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        def read(index: int, key: int) -> Row:
            work = partial(attempt, self._sample, index, key, context)
            return context.retries.retrying(work, f"sample {index}", is_transient)

        with self._generators.borrowed():
            return Columns.of_rows(list(map(read, indices.tolist(), keys.tolist())))

    def _sample(self, index: int, key: int, context: ReadContext) -> Sample:
        user_code.seed_globals(key)
        self._generators.seed(key)
        return self._conform(self._get(index), context)

    def _conform(self, value: object, context: ReadContext) -> Sample:
        if context.as_returned:
            return returned.as_sample(value)
        sample = tree.as_sample(value)
        return self._declared.conform(sample) if self._declared else sample


class DatasetData(FunctionData):
    """An object with `__len__` and `__getitem__`, and perhaps `__getitems__`."""

    def __init__(self, dataset: Any, schema: object = None) -> None:
        super().__init__(partial(operator.getitem, dataset), len(dataset), schema)
        self._dataset = dataset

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

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if self._generators:  # They need a seed for each sample.
            return super()._read(indices, keys, context)
        batched = context.remembered(self._token, partial(_Batched, self._dataset))
        work = partial(attempt, batched.get, indices.tolist())
        values = context.retries.retrying(work, "a batch of samples", is_transient)
        if values is None or isinstance(values, Failure):  # One by one, the bad sample is found.
            return super()._read(indices, keys, context)
        return Columns.of_rows([attempt(self._conform, value, context) for value in values])


def _content_of(dataset: Any) -> str | None:
    """Of the datasets that are known to hold an order of their own."""
    if hugging_face.is_dataset(dataset):
        return f"rows #{hugging_face.digest(dataset)}"
    kinds = {(kind.__module__, kind.__name__) for kind in type(dataset).__mro__}
    if ("torch.utils.data.dataset", "Subset") in kinds:
        chosen = fingerprint.of_call("Subset", {"indices": np.asarray(dataset.indices, np.int64)})
        return " of ".join(filter(None, (chosen, _content_of(dataset.dataset))))
    if ("torch.utils.data.dataset", "ConcatDataset") in kinds:
        return ", ".join(filter(None, map(_content_of, dataset.datasets))) or None
    return None


class _Batched:
    """`__getitems__`, for as long as it can stand in for `__getitem__`."""

    def __init__(self, dataset: object) -> None:
        # An inherited one would not know of a subclass's own `__getitem__`.
        methods = (vars(kind).keys() & _GETTERS for kind in type(dataset).__mro__)
        is_current = "__getitems__" in next(filter(None, methods), ())
        self._get = getattr(dataset, "__getitems__", None) if is_current else None

    def get(self, indices: list[int]) -> list[object] | None:
        if self._get is None or not indices:
            return None
        with user_code.borrowed_globals():
            before = user_code.global_states()
            values = self._get(indices)
            # Random draws need a seed for each sample, or they would depend on the rank's slice.
            has_drawn = user_code.have_changed(before)
        if has_drawn or not isinstance(values, list) or len(values) != len(indices):
            self._get = None
            return None
        return None if _may_be_collated(values) else values


def _may_be_collated(values: list[object]) -> bool:
    """As `[features, labels]` is, for two indices."""
    return all(
        (isinstance(value, list) and len(value) == len(values))
        or tuple(getattr(value, "shape", ()))[:1] == (len(values),)
        for value in values
    )
