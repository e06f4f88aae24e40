from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydl.core import arguments, columns, schema
from raydl.core.columns import Columns, Samples
from raydl.core.failure import Failure
from raydl.core.strings import Strings
from raydl.core.tree import Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.samplers.blocks import Chunks
from raydl.sources.base import Source
from raydl.sources.function import as_source
from raydl.storage.context import ReadContext


class Concat(Source):
    """Sources one after another. Each sample gains `domain`, the number of its source.

    Example:
        both = sources.Concat([real, synthetic])
        raydl.Loader(both, global_batch_size=64, sampler=samplers.Domains(both))
    """

    _has_domains = True

    def __init__(self, sources: Sequence[Any]) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise ArgumentTypeError(f"Concat takes a list of sources, not {sources!r}.")
        self._parts: list[Any] = [as_source(source) for source in sources]
        self.sizes = [len(part) for part in self._parts]
        self._starts = np.cumsum([0, *self.sizes])
        self._is_chunked = any(part._is_chunked for part in self._parts)
        self._decoded_bytes = sum(part._decoded_bytes for part in self._parts)

        named = {n: list(p.classes) for n, p in enumerate(self._parts) if hasattr(p, "classes")}
        for number, classes in named.items():
            self.classes = next(iter(named.values()))
            if classes != self.classes:
                raise ArgumentError(
                    f"Source {number} has the classes {arguments.listed(classes) or 'none'}, but "
                    f"an earlier one has {arguments.listed(self.classes) or 'none'}, so their "
                    "labels would clash. Give each the same classes=."
                )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Concat([{arguments.listed(self._parts, 4)}])"

    @property
    def labels(self) -> np.ndarray | None:
        """Those of all the sources, if each has them."""
        labels = [part.labels for part in self._parts]
        return None if any(own is None for own in labels) else np.concatenate(labels)

    @property
    def paths(self) -> Sequence[str]:
        """Those of all the sources, if each has them."""
        return Strings.of(path for part in self._parts for path in part.paths)

    def column(self, name: str) -> np.ndarray:
        if name == "domain":
            return np.repeat(np.arange(len(self._parts)), self.sizes)
        return np.concatenate([part.column(name) for part in self._parts if len(part)])

    def _fingerprint(self) -> str:
        parts = ", ".join(f"{len(part)} of {part._fingerprint()}" for part in self._parts)
        return f"Concat({parts})"

    def _local_paths(self) -> list[str]:
        return [path for part in self._parts for path in part._local_paths()]

    def _file(self, index: int) -> str | None:
        ((domain, _, inside),) = self._by_domain(np.array([index]))
        return self._parts[domain]._file(int(inside[0]))

    def _schema(self) -> Tree | None:
        fields = next(part for part in self._parts if len(part))._schema()
        return fields and self._with_domain(fields, 0, schema.Array("int64"))

    def _chunks(self) -> Chunks:
        return Chunks.joined([part._chunks() for part in self._parts])

    def _prepare(self, indices: np.ndarray, context: ReadContext) -> None:
        for domain, _, inside in self._by_domain(indices):
            self._parts[domain]._prepare(inside, context)

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Samples:
        parts: list[Samples] = []
        places = []
        for domain, rows, inside in self._by_domain(indices):
            part = self._parts[domain]._read(inside, keys[rows], context)
            if isinstance(part, Columns):
                fields = self._with_domain(part.fields, domain, np.full(len(rows), domain))
                parts.append(Columns(fields, len(rows)))
            else:
                parts.append([self._with_domain(sample, domain, domain) for sample in part])
            places.append(rows)
        return columns.take(columns.join(parts), np.argsort(np.concatenate(places)))

    def _by_domain(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each domain that occurs, with its rows and their indices within its source."""
        domains = np.searchsorted(self._starts, indices, side="right") - 1
        for domain in np.unique(domains).tolist():
            rows = np.flatnonzero(domains == domain)
            yield domain, rows, indices[rows] - self._starts[domain]

    def _with_domain(self, sample: Tree, domain: int, value: Any) -> Tree:
        if isinstance(sample, Failure):
            return sample
        nested = self._parts[domain]._has_domains  # The outer numbers replace the inner ones.
        if isinstance(sample, tuple):
            return (*sample[: -1 if nested else None], value)
        if "domain" in sample and not nested:
            raise ArgumentError(f"Concat adds the field 'domain', but source {domain} has one.")
        return {**sample, "domain": value}
