from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from raydl.core import fingerprint
from raydl.core.columns import Columns
from raydl.core.schema import Schema
from raydl.core.tree import Sample
from raydl.data.base import IndexedData
from raydl.data.chunks import Chunks
from raydl.data.origins import Origin
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span


class SubsetData(IndexedData):
    def __init__(self, parent: IndexedData, indices: np.ndarray, at_random: bool = False) -> None:
        """`at_random` says that the rows were drawn one by one, without regard to episodes."""
        self._parent = parent
        self._indices = indices
        self.traits = parent.traits
        if at_random and len(indices) < len(parent):
            self.traits = replace(parent.traits, has_random_gaps=True)

    def inner_sources(self) -> list[IndexedData]:
        return [self._parent]

    def __len__(self) -> int:
        return len(self._indices)

    def __repr__(self) -> str:
        return f"{self._parent!r}.subset({len(self):,} samples)"

    def stored_column(self, name: str) -> np.ndarray | None:
        stored = self._parent.stored_column(name)
        return None if stored is None else stored[self._indices]

    def lengths_of(self, field: str, indices: np.ndarray) -> np.ndarray | None:
        return self._parent.lengths_of(field, self._indices[indices])

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        return self._parent.read(self._indices[indices], keys, context)

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        self._parent.prefetch(self._indices[indices], context)

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData | None:
        view = self._parent.for_windows(unwanted)
        return None if view is None else SubsetData(view, self._indices)

    def rows_under_windows(self, indices: np.ndarray | None = None) -> IndexedData | None:
        own = self._indices if indices is None else self._indices[indices]
        return self._parent.rows_under_windows(own)

    def episode_numbers(self) -> np.ndarray | None:
        numbers = self._parent.episode_numbers()
        return None if numbers is None else numbers[self._indices]

    def part_numbers(self) -> np.ndarray | None:
        numbers = self._parent.part_numbers()
        return None if numbers is None else numbers[self._indices]

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return self._parent.files_of(self._indices[indices])

    def sample_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._parent.sample_ids(self._indices[indices])

    def chunks(self) -> Chunks:
        return self._parent.chunks().subset(self._indices)

    def fingerprint(self) -> str:
        chosen = fingerprint.of_call("subset", {"indices": self._indices})
        return f"{self._parent.fingerprint()}.{chosen}"

    def example(self) -> Sample | None:
        return self._parent.example() if self.traits.fields_may_differ else super().example()

    def file_of(self, index: int) -> str | None:
        return self._parent.file_of(int(self._indices[index]))

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        return self._parent.origins_of(self._indices[ids])

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        return np.flatnonzero(np.isin(self._indices, self._parent.ids_of(wanted)))

    def schema(self) -> Schema | None:
        return self._parent.schema()


def plain_rows(data: IndexedData, indices: np.ndarray | None = None) -> IndexedData:
    """Returns these samples, or all. In the place of windows, it has the rows under them."""
    rows = data.rows_under_windows(indices)
    if rows is not None:
        return rows
    return data if indices is None else SubsetData(data, indices)
