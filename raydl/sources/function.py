"""Samples that a user's code produces."""

import operator
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments, fingerprint, tree
from raydl.core.declared import Declared
from raydl.core.failure import Failure, attempt, is_transient
from raydl.core.tree import Tree
from raydl.core.user_code import borrowed_globals, seed_globals
from raydl.errors import ArgumentTypeError
from raydl.sources.base import Source
from raydl.sources.table import Table
from raydl.storage.context import ReadContext


class Function(Source):
    """Sample `i` is `get(i)`, which runs with `random`, NumPy and torch seeded for that sample.

    A `schema` checks and casts every sample. It is shaped like one, and holds `int`, `float`,
    `str`, `bytes`, `object`, dtypes and `Array`s. A list of one item stands for any number.

    Example:
        sources.Function(get, 1000, schema={"cams": [{"image": bytes}], "ids": [int]})
    """

    def __init__(self, get: Callable[[int], Any], length: int, schema: Any = None) -> None:
        if not callable(get):
            raise ArgumentTypeError(f"get must be a function of an index, not {get!r}.")
        self._get = get
        self._length = arguments.integer("length", length)
        self._declared = None if schema is None else Declared(schema)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        name = getattr(self._get, "__name__", type(self._get).__name__)
        return f"Function({name}, {len(self):,} samples)"

    def _fingerprint(self) -> str:
        return fingerprint.of_object(self._get, name="Function")

    def _schema(self) -> Tree | None:
        return self._declared.fields if self._declared else super()._schema()

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> list[Tree]:
        def read(index: int, key: int) -> Tree | Failure:
            work = partial(attempt, self._sample, index, key)
            return context.retries.retrying(work, f"sample {index}", is_transient)

        with borrowed_globals():
            return list(map(read, indices.tolist(), keys.tolist()))

    def _sample(self, index: int, key: int) -> Tree:
        seed_globals(key)
        sample = tree.as_sample(self._get(index))
        return self._declared.conform(sample) if self._declared else sample


class MapStyle(Function):
    """Any object with `__len__` and `__getitem__`, such as a torch or Hugging Face dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(partial(operator.getitem, dataset), len(dataset))
        self._dataset = dataset
        if isinstance(getattr(dataset, "classes", None), list):  # As torchvision's have.
            self.classes: list[str] = dataset.classes

    def __repr__(self) -> str:
        return f"{type(self._dataset).__name__}({len(self):,} samples)"

    def _known_labels(self) -> np.ndarray | None:
        targets = getattr(self._dataset, "targets", None) if hasattr(self, "classes") else None
        labels = attempt(np.asarray, targets)
        if isinstance(labels, Failure) or labels.shape != (len(self),) or labels.dtype.kind != "i":
            return None
        return labels if (labels >= 0).all() else None

    def _fingerprint(self) -> str:
        return fingerprint.of_object(self._dataset)


def as_source(source: Any) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        raise ArgumentTypeError(
            f"source is a path. Say what it holds, as in sources.ImageFolder({str(source)!r})."
        )
    kind = type(source)
    if hasattr(source, "iloc") or isinstance(source, pa.Table | pa.RecordBatch):
        return Table(source)  # Their own __getitem__ gives columns.
    if kind.__module__.startswith("ray.data"):
        raise ArgumentTypeError("source is a Ray dataset. Wrap it in sources.RayDataset(...).")
    if isinstance(source, Mapping) or not (
        hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    ):
        raise ArgumentTypeError(
            "source must come from raydl.sources, or be indexed by number through __len__ and "
            f"__getitem__, which a {kind.__name__} is not. For a dict of arrays, use Table."
        )
    return MapStyle(source)
