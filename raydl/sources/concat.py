import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from raydl.core import arguments, columns, exact, schema
from raydl.core.columns import Columns
from raydl.core.schema import Schema
from raydl.core.strings import Strings
from raydl.core.tree import Path
from raydl.data import origins
from raydl.data.base import IndexedData
from raydl.data.chunks import Chunks
from raydl.data.common_types import CommonTypes
from raydl.data.domains import add_domain, with_domain
from raydl.data.origins import Origin
from raydl.data.subset import plain_rows
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentTypeError
from raydl.sources.aspect_ratios import ratios_at
from raydl.sources.base import BuiltInSource, common_classes, data_of
from raydl.sources.map_style import as_source
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span


class Concat(BuiltInSource):
    """Sources one after another. Each sample gains `domain`, the number of its source.

    Example:
        both = sources.Concat([real, synthetic])
        raydl.Loader(both, global_batch_size=64, sampler=samplers.Domains(both))
    """

    def __init__(self, sources: Sequence[object]) -> None:
        if not isinstance(sources, list | tuple) or not sources:
            raise ArgumentTypeError(f"Concat takes a list of sources, not {sources!r}.")
        self._parts: list[Any] = [as_source(source) for source in sources]
        self.sizes = [len(part) for part in self._parts]
        self._joined = ConcatData(list(map(data_of, self._parts)))
        super().__init__(self._joined)
        if (classes := common_classes(self._parts)) is not None:
            self.classes = classes

    @property
    def labels(self) -> np.ndarray | None:
        """Those of all the sources, if each has them."""
        labels = [part.labels for part in self._parts]
        return None if any(own is None for own in labels) else np.concatenate(labels)

    @property
    def paths(self) -> Sequence[str]:
        """Those of all the sources, if each has them."""
        return Strings.of(path for part in self._parts for path in part.paths)

    def _ratios_at(self, indices: np.ndarray, field: str | None) -> np.ndarray:
        ratios = np.empty(len(indices))
        for domain, rows, inside in self._joined.by_domain(indices):
            ratios[rows] = ratios_at(self._parts[domain], inside, field)
        return ratios


class ConcatData(IndexedData):
    def __init__(self, parts: list[IndexedData]) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self._types = CommonTypes({number: part for number, part in enumerate(parts) if len(part)})
        self.traits = self._types.traits(parts)

    def inner_sources(self) -> list[IndexedData]:
        return self._parts

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __repr__(self) -> str:
        return f"Concat([{arguments.listed(self._parts, 4)}])"

    def stored_column(self, name: str) -> np.ndarray:
        if name == "domain":
            return np.repeat(np.arange(len(self._parts)), np.diff(self._starts))
        parts = [
            self._types.apply_to_column(part.column(name), name, number)
            for number, part in enumerate(self._parts)
            if len(part)
        ]
        try:
            dtype = exact.common_dtype(parts)
            return np.concatenate([exact.astype(part, dtype) for part in parts])
        except exact.Rounded:
            return np.concatenate([part.astype(object) for part in parts])

    def fingerprint(self) -> str:
        parts = ", ".join(f"{len(part)} of {part.fingerprint()}" for part in self._parts)
        return f"Concat({parts})"

    def time_units(self) -> dict[Path, TimeUnit]:
        return self._types.time_units

    def file_of(self, index: int) -> str | None:
        ((domain, _, inside),) = self.by_domain(np.array([index]))
        return self._parts[domain].file_of(int(inside[0]))

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        found: dict[int, Origin] = {}
        for domain, rows, inside in self.by_domain(ids):
            own = [origins.within(domain, each) for each in self._parts[domain].origins_of(inside)]
            found.update(zip(rows.tolist(), own, strict=True))
        return [found[row] for row in range(len(ids))]

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        names = list(map(str, range(len(self._parts))))
        found = [
            self._parts[int(name)].ids_of(own) + self._starts[int(name)]
            for name, own in origins.by_source(wanted, names).items()
        ]
        return np.concatenate([origins.NO_IDS, *found])

    def schema(self) -> Schema | None:
        number, part = next((n, part) for n, part in enumerate(self._parts) if len(part))
        if not (fields := part.schema()):
            return fields
        fields = self._types.apply_to_schema(fields)
        return add_domain(fields, schema.Array("int64"), number, part.traits.has_domains, "Concat")

    def chunks(self) -> Chunks:
        return Chunks.joined([part.chunks() for part in self._parts])

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData | None:
        views = [part.for_windows(unwanted) for part in self._parts]
        if None in views:
            return None
        view = copy.copy(self)
        vars(view).update(_parts=views)
        return view

    def rows_under_windows(self, indices: np.ndarray | None = None) -> IndexedData | None:
        if all(part.rows_under_windows() is None for part in self._parts):
            return None
        if indices is None:
            return ConcatData(list(map(plain_rows, self._parts)))
        chosen = [np.empty(0, np.int64)] * len(self._parts)
        for domain, _, inside in self.by_domain(indices):
            chosen[domain] = inside
        return ConcatData(list(map(plain_rows, self._parts, chosen)))

    def episode_numbers(self) -> np.ndarray | None:
        by_part = [part.episode_numbers() for part in self._parts]
        if all(numbers is None for numbers in by_part):
            return None
        return self._numbered_in_turn(by_part, default=np.arange)

    def part_numbers(self) -> np.ndarray:
        by_part = [part.part_numbers() for part in self._parts]
        return self._numbered_in_turn(by_part, default=partial(np.zeros, dtype=np.int64))

    def _numbered_in_turn(
        self, by_part: list[np.ndarray | None], default: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """Joins the parts' numbers, and shifts them so that no two parts share one."""
        shifted = []
        first = 0
        for part, numbers in zip(self._parts, by_part, strict=True):
            own = default(len(part)) if numbers is None else numbers
            shifted.append(own + first)
            first += int(own.max(initial=0)) + 1
        return np.concatenate(shifted)

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        files: dict[int, list[Span]] = {}
        for domain, rows, inside in self.by_domain(indices):
            files.update(zip(rows.tolist(), self._parts[domain].files_of(inside), strict=True))
        return [files[row] for row in range(len(indices))]

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        ids = np.empty(len(indices), np.int64)
        for domain, rows, inside in self.by_domain(indices):
            ids[rows] = self._parts[domain].sample_ids(inside) * len(self._parts) + domain
        return ids

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        for domain, _, inside in self.by_domain(indices):
            self._parts[domain].prefetch(inside, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        parts: list[Columns] = []
        places = []
        for domain, rows, inside in self.by_domain(indices):
            part = self._parts[domain].read(inside, keys[rows], context)
            part = self._types.apply(part, domain)
            parts.append(
                with_domain(part, domain, self._parts[domain].traits.has_domains, "Concat")
            )
            places.append(rows)
        return columns.join(parts)[np.argsort(np.concatenate(places))]

    def by_domain(self, indices: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each domain that occurs, with its rows and their indices within its source."""
        domains = np.searchsorted(self._starts, indices, side="right") - 1
        for domain in np.unique(domains).tolist():
            rows = np.flatnonzero(domains == domain)
            yield domain, rows, indices[rows] - self._starts[domain]
