"""What every indexed source can do."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from raydl.core import arguments, fingerprint, notebook, schema
from raydl.core.columns import Samples, as_rows
from raydl.core.failure import Failure
from raydl.core.randomness import derive
from raydl.core.splitting import split_indices
from raydl.core.tree import Fields, Tree
from raydl.errors import ArgumentError, OutOfRangeError, SampleError, StorageError
from raydl.samplers.blocks import Chunks
from raydl.storage.context import ReadContext
from raydl.storage.retries import RetryPolicy

_TRIES_FOR_AN_EXAMPLE = 8


class Source(ABC):
    """Samples that can be read in any order. `source[i]` is the raw sample.

    Example:
        train, held_out = source.split([0.9, 0.1], stratify="label")
    """

    _is_chunked = False  # Whether reading one sample costs as much as reading its whole chunk.
    _decoded_bytes = 0  # Of all such chunks, where they must be decoded.
    _has_domains = False

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Tree:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise OutOfRangeError(f"Index {index} is outside a source of {len(self)} samples.")
        if self not in _CONTEXTS:
            _CONTEXTS[self] = ReadContext(window_steps=1)
        (sample,) = self._samples(np.array([index % len(self)]), _CONTEXTS[self])
        return sample

    def _repr_html_(self) -> str:
        return notebook.as_html(repr(self), self._facts())

    def column(self, name: str) -> np.ndarray:
        """One field of every sample, such as the labels for a sampler."""
        field = Fields(name)
        values: list[Any] = []
        with closing(ReadContext()) as context:
            for indices in np.array_split(np.arange(len(self)), len(self) // 256 + 1):
                values += map(field.first, self._samples(indices, context))
        return as_column(values)

    def subset(self, indices: Any) -> Selection:
        """A source of just these samples, in this order."""
        chosen = arguments.integers("indices", indices)
        arguments.check_in_range("indices", chosen, len(self))
        return Selection(self, chosen)

    def split(
        self, fractions: Sequence[float], stratify: Any = None, seed: int = 0
    ) -> list[Selection]:
        """Disjoint random subsets that together hold every sample.

        `stratify` is a field's name, or a label for each sample. Each class is then divided in
        the same proportions.
        """
        labels = self.column(stratify) if isinstance(stratify, str) else stratify
        return [Selection(self, part) for part in split_indices(len(self), fractions, labels, seed)]

    @abstractmethod
    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Samples:
        """The samples at `indices`. `keys` seed whatever user code runs for each."""

    def _prepare(self, indices: np.ndarray, context: ReadContext) -> None:  # noqa: B027
        """Start any slow reads that these samples will need, without waiting."""

    def _chunks(self) -> Chunks:
        """For `Blocks`. Samples that are not stored together count as even runs."""
        size = min(max(len(self) // 256, 1), 1024)
        return Chunks(np.diff(np.arange(0, len(self), size), append=len(self)))

    @abstractmethod
    def _fingerprint(self) -> str:
        """What the samples are, but not where: saved states stay valid when the data moves."""

    def _file(self, index: int) -> str | None:
        """Where a sample is stored, for error messages."""
        return None

    def _known_labels(self) -> np.ndarray | None:
        """Each sample's class number, if no sample has to be read for it."""
        return getattr(self, "labels", None)

    def _facts(self) -> dict[str, Any]:
        """What can be shown without reading more than one sample."""
        names, labels = getattr(self, "classes", []), self._known_labels()
        counts = [] if labels is None else np.bincount(labels, minlength=len(names)).tolist()
        classes = dict(zip(names, counts, strict=False))
        return {"samples": len(self), "classes": classes, "schema": schema.listed(self._schema())}

    def _local_paths(self) -> list[str]:
        """Files or folders on the local disk that every reader's node must have."""
        return []

    def _schema(self) -> Tree | None:
        """The schema of the samples, or `None` if it cannot be told."""
        example = self._example()
        return None if example is None else schema.infer(example)

    def _example(self) -> Tree | None:
        """The first good sample. Bad ones are reported when their turn comes."""
        for index in range(min(len(self), _TRIES_FOR_AN_EXAMPLE)):
            try:
                with closing(ReadContext(retries=RetryPolicy(0))) as context:
                    return self._samples(np.array([index]), context)[0]
            except StorageError:  # Perhaps only the readers can reach the data.
                break
            except SampleError:
                continue
        return None

    def _error(self, index: int, failure: Failure) -> SampleError:
        return failure.of_sample(index, self._file(index))

    def _samples(self, indices: np.ndarray, context: ReadContext) -> list[Tree]:
        samples = as_rows(self._read(indices, derive(0, indices), context))
        context.end_call(1)
        for index, sample in zip(indices.tolist(), samples, strict=True):
            if isinstance(sample, Failure):
                raise self._error(index, sample)
        return samples


# So that a loop over `source[i]` reads each chunk once, while sources stay plain data.
_CONTEXTS: WeakKeyDictionary[Source, ReadContext] = WeakKeyDictionary()


class Selection(Source):
    """Some samples of another source, with its `classes`, `labels` and `paths` if it has them."""

    def __init__(self, parent: Source, indices: np.ndarray) -> None:
        self._parent: Any = parent
        self._indices = indices
        self._is_chunked, self._decoded_bytes = parent._is_chunked, parent._decoded_bytes
        self._has_domains = parent._has_domains

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"{self._parent!r}.subset({len(self):,} samples)"

    @property
    def classes(self) -> list[str]:
        return self._parent.classes

    @property
    def labels(self) -> np.ndarray | None:
        labels = self._parent.labels
        return None if labels is None else labels[self._indices]

    @property
    def paths(self) -> Sequence[str]:
        return self._parent.paths.take(self._indices)

    @property
    def sizes(self) -> list[int]:
        """How many samples each domain of a `Concat` has here."""
        count, domains = len(self._parent.sizes), self.column("domain")
        if (np.diff(domains) < 0).any():
            raise ArgumentError("This subset mixes the domains. Sort its indices.")
        return np.bincount(domains, minlength=count).tolist()

    def column(self, name: str) -> np.ndarray:
        if type(self._parent).column is Source.column:  # It would read the samples left out too.
            return super().column(name)
        return self._parent.column(name)[self._indices]

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Samples:
        return self._parent._read(self._indices[indices], keys, context)

    def _prepare(self, indices: np.ndarray, context: ReadContext) -> None:
        self._parent._prepare(self._indices[indices], context)

    def _chunks(self) -> Chunks:
        return self._parent._chunks().subset(self._indices)

    def _fingerprint(self) -> str:
        chosen = fingerprint.of_call("subset", {"indices": self._indices})
        return f"{self._parent._fingerprint()}.{chosen}"

    def _file(self, index: int) -> str | None:
        return self._parent._file(int(self._indices[index]))

    def _local_paths(self) -> list[str]:
        return self._parent._local_paths()

    def _schema(self) -> Tree | None:
        return self._parent._schema()


def as_column(values: list[Any]) -> np.ndarray:
    """Numbers and equal arrays stack; anything else gives an array of objects."""
    kinds = {schema.kind_of(value) for value in values}
    shapes = {kind.shape if isinstance(kind, schema.Array) else None for kind in kinds}
    if len(shapes) == 1 and None not in shapes:
        return np.array([np.asarray(value) for value in values])
    return np.fromiter(values, object, len(values))


def column_holding(name: str, stored: Sequence[str], *others: str) -> str:
    """The stored column that a name, or a dotted path, leads into."""
    top = name if name in stored else name.partition(".")[0]
    if top not in stored:
        raise no_such_column(name, [*stored, *others])
    return top


def no_such_column(name: str, existing: Sequence[str]) -> ArgumentError:
    return ArgumentError(
        f"There is no column {name!r}. The columns are {arguments.listed(existing, 40)}."
    )
