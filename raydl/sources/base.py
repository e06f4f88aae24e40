"""What every indexed source can do."""

from __future__ import annotations

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments, notebook, schema
from raydl.core.failure import Failure, attempt
from raydl.core.splitting import split_episodes, split_indices
from raydl.core.strings import Strings
from raydl.data.base import IndexedData
from raydl.data.subset import SubsetData
from raydl.data.user_source import data_of_source, sample_through_getitems
from raydl.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from raydl.redaction import redact
from raydl.sources.aspect_ratios import WithAspectRatios, ratios_at
from raydl.storage.context import ReadContext
from raydl.storage.pickling import MapsByPath
from raydl.streams.base import StreamData


class Source(ABC):
    """Samples that can be read in any order.

    A subclass has `__len__`, and `__getitem__` or `__getitems__` or both. `__getitems__(indices)`
    returns a list of samples, a dict of columns, or an Arrow batch or table. It may also have:

    - `chunks`: the lengths of the runs of rows that are stored together. `__getitems__` is then
      asked for a whole chunk at a time, and the default sampler is `Blocks`.
    - `schema`, as `Function` takes it.
    - `fingerprint`, by which a saved state knows the data.
    - `file_of(index)`, which names a bad sample's file.

    Example:
        class Squares(sources.Source):
            schema = {"n": int, "square": "float32"}

            def __len__(self):
                return 100

            def __getitem__(self, index):
                return {"n": index, "square": index**2}

        train, held_out = Squares().split([0.9, 0.1])
    """

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """Returns the raw sample: a dict, a tuple or a single value."""
        _require_a_getter(self)
        return sample_through_getitems(self, _checked_index(index, len(self)))

    def __repr__(self) -> str:
        return redact(repr(data_of(self)))

    def _repr_html_(self) -> str:
        return notebook.as_html(repr(self), summary(self))

    def column(self, name: str) -> np.ndarray:
        """Returns one field of every sample, such as the labels for a sampler.

        A subclass that can read one field alone may override it. Its subsets then use that.
        """
        return data_of(self).column_of_samples(name)

    def statistics(
        self, fields: str | int | Sequence[str | int], *, vectors: bool | None = None
    ) -> dict[Any, dict[str, np.ndarray]]:
        """Returns each field's `mean`, `std`, `min`, `max`, `count`, and `q01` to `q99`.

        The quantiles are `q01`, `q10`, `q50`, `q90` and `q99`. Each array has an entry for each
        component of a vector's last axis, or for each channel of an image, scaled as `Normalize`
        expects. NaN, infinity, nulls and a window's padding are left out. All samples are read
        once, and the result is cached where a change of the data would be noticed.

        Args:
            vectors: Whether plain arrays are vectors and not images, if that is inferred wrongly.
        """
        from raydl.sources.statistics.measuring import statistics_of  # It needs the transforms.

        if vectors is not None:
            arguments.flag("vectors", vectors)
        return statistics_of(data_of(self), fields, vectors)

    def subset(self, indices: ArrayLike) -> Selection:
        """Returns a source of just these samples, in this order."""
        chosen = arguments.integers("indices", indices)
        arguments.check_in_range("indices", chosen, len(self))
        return Selection(self, chosen)

    def split(
        self, fractions: Sequence[float], stratify: str | ArrayLike | None = None, seed: int = 0
    ) -> list[Selection]:
        """Returns disjoint random subsets that together hold every sample.

        `stratify` is a field's name, or a label for each sample. Each class is then divided in
        the same proportions. `Windows` and `LeRobot` deal out whole episodes, each with the label
        of its first sample, so that no held-out window overlaps one for training.
        """
        labels = self.column(stratify) if isinstance(stratify, str) else stratify
        episodes = data_of(self).episode_numbers()
        if episodes is None:
            parts = split_indices(len(self), fractions, labels, seed)
        else:
            parts = split_episodes(episodes, fractions, labels, seed)
        return [Selection(self, part, at_random=episodes is None) for part in parts]


class BuiltInSource(Source, WithAspectRatios, MapsByPath):
    """A source of raydl's own, which leaves the reading to the `IndexedData` that it holds."""

    def __init__(self, data: IndexedData) -> None:
        self._data = data
        self._own = _OwnContext()

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        index = _checked_index(index, len(self))
        (sample,) = self._data.samples(np.array([index]), self._own.context)
        return sample

    def column(self, name: str) -> np.ndarray:
        """Returns one field of every sample, such as the labels for a sampler."""
        return self._data.column(name)


class _OwnContext:
    """Holds what `source[i]` has read, so a loop reads each chunk once. Pickles leave it out."""

    @cached_property
    def context(self) -> ReadContext:
        context = ReadContext(window_steps=1)
        context.is_a_trial = False  # It is never closed.
        return context

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _OwnContext, ()


class Selection(BuiltInSource):
    """Some samples of another source, with its `classes`, `labels` and `paths` if it has them.

    Example:
        first_ten: sources.Selection = photos.subset(range(10))
    """

    def __init__(self, parent: Source, indices: np.ndarray, *, at_random: bool = False) -> None:
        super().__init__(SubsetData(data_of(parent), indices, at_random))
        self._parent: Any = parent
        self._indices = indices

    @property
    def classes(self) -> list[str]:
        """Those of the whole source."""
        return self._parent.classes

    @property
    def labels(self) -> np.ndarray | None:
        """Each sample's class number."""
        labels = self._parent.labels
        return None if labels is None else np.asarray(labels)[self._indices]

    @property
    def paths(self) -> Sequence[str]:
        """Each sample's path or URI."""
        paths = self._parent.paths
        if isinstance(paths, Strings):
            return paths.take(self._indices)
        return [paths[index] for index in self._indices.tolist()]

    @property
    def lengths(self) -> np.ndarray:
        """For a part of `Windows` or `LeRobot`, the number of samples in each episode."""
        episodes = self._data.episode_numbers()
        if episodes is None:
            raise AttributeError(f"{self!r} has no episodes, and so no lengths.")
        starts = np.flatnonzero(np.diff(episodes, prepend=-1))
        return np.diff(starts, append=len(episodes))

    def _ratios_at(self, indices: np.ndarray, field: str | None) -> np.ndarray:
        return ratios_at(self._parent, self._indices[indices], field)

    @property
    def sizes(self) -> list[int]:
        """How many samples each domain of a `Concat` has here."""
        count, domains = len(self._parent.sizes), self.column("domain")
        if (np.diff(domains) < 0).any():
            raise ArgumentError("This subset mixes the domains. Sort its indices.")
        return np.bincount(domains, minlength=count).tolist()


class StreamSource(MapsByPath):
    """Rows that can only be read in order."""

    def __init__(self, data: StreamData) -> None:
        self._data = data

    def __repr__(self) -> str:
        return redact(repr(self._data))

    def _repr_html_(self) -> str:
        return notebook.as_html(repr(self), stream_summary(self))


def stream_data(stream: StreamSource) -> StreamData:
    """A stream as the engine sees it."""
    return stream._data  # noqa: SLF001


def stream_summary(stream: StreamSource) -> dict[str, object]:
    data = stream_data(stream)
    sizes = {}
    if listings := data.listings():
        sizes["files"] = sum(map(len, listings))
        sizes["bytes"] = sum(int(listing.sizes.sum()) for listing in listings)
    return {**sizes, "schema": schema.listed(data.schema())}


def data_of(source: Source) -> IndexedData:
    """Returns a source as the engine sees it."""
    if isinstance(source, BuiltInSource):
        return source._data  # noqa: SLF001
    _require_a_getter(source)
    has_own_column = type(source).column is not Source.column and inspect.ismethod(source.column)
    return data_of_source(source, source.column if has_own_column else None)


def _require_a_getter(source: Source) -> None:
    if type(source).__getitem__ is Source.__getitem__ and not hasattr(source, "__getitems__"):
        raise ArgumentTypeError(f"{type(source).__name__} needs __getitem__ or __getitems__.")


def _checked_index(index: int, length: int) -> int:
    """Returns the index, counted from the start if it is negative."""
    index = operator.index(index)
    if not -length <= index < length:
        raise OutOfRangeError(f"Index {index} is outside a source of {length} samples.")
    return index % length


def common_classes(parts: Sequence[Any]) -> list[str] | None:
    """Those of the sources that have any. They must agree, or labels would clash."""
    named = {n: list(part.classes) for n, part in enumerate(parts) if hasattr(part, "classes")}
    first = next(iter(named.values()), None)
    for number, classes in named.items():
        if classes != first:
            raise ArgumentError(
                f"Source {number} has the classes {arguments.listed(classes) or 'none'}, but "
                f"an earlier one has {arguments.listed(first or ()) or 'none'}, so their "
                "labels would clash. Give each the same classes=."
            )
    return first


def class_numbers(labels: object, size: int) -> np.ndarray | None:
    """The labels, if they are a class number for each sample."""
    found = attempt(np.asarray, labels)
    if isinstance(found, Failure) or found.shape != (size,) or found.dtype.kind != "i":
        return None
    return found if (found >= 0).all() else None


def known_labels(source: Source) -> np.ndarray | None:
    """Each sample's class number, if no sample has to be read for it."""
    return class_numbers(getattr(source, "labels", None), len(source))


def summary(source: Source) -> dict[str, Any]:
    """What can be shown without reading more than one sample."""
    names, labels = getattr(source, "classes", []), known_labels(source)
    counts = (
        ["" for _ in names]
        if labels is None
        else np.bincount(labels, minlength=len(names)).tolist()
    )
    return {
        "samples": len(source),
        "classes": dict(zip(names, counts, strict=False)),
        "schema": schema.listed(data_of(source).schema()),
    }
