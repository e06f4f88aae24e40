"""Reads data a whole chunk at a time, such as a row group.

A reader's `ReadContext` keeps each chunk for as long as its rows are likely to be wanted. So under
`Blocks` a chunk is read about once an epoch.
"""

import copy
import uuid
from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from raydl.data.base import IndexedData
from raydl.data.chunks import Chunks, chunk_of
from raydl.data.traits import Traits
from raydl.storage.context import LOADS_AT_ONCE, ReadContext

ChunkT = TypeVar("ChunkT")


@dataclass(slots=True)
class WantedRows(Generic[ChunkT]):
    """The rows that one read wants of one chunk."""

    chunk: ChunkT
    rows: np.ndarray  # They count from the start of the chunk.
    places: np.ndarray  # Where each of them stands among the indices of the read.


class ChunkedData(IndexedData, Generic[ChunkT]):
    """Finds the chunks that hold some rows. A subclass loads chunks and takes the rows out."""

    traits = Traits(is_chunked=True)

    def __init__(self, sizes: Sequence[int] | np.ndarray) -> None:
        self._starts = np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
        self._token = uuid.uuid4().hex  # Tells its chunks from those of other sources.

    def __len__(self) -> int:
        return int(self._starts[-1])

    def chunks(self) -> Chunks:
        return Chunks(np.diff(self._starts))

    @abstractmethod
    def _start_loading(self, chunk: int, name: Hashable, context: ReadContext) -> None:
        """Has the context load a chunk under this name, unless it holds it already."""

    def _wanted_rows(
        self, indices: np.ndarray, context: ReadContext
    ) -> Iterator[WantedRows[ChunkT]]:
        """Loads each chunk that holds some of the indices, in the order of the chunks."""
        chunks = self._chunk_of(indices)
        # NumPy sorts small integer types in linear time.
        by_chunk = np.argsort(chunks.astype(np.min_scalar_type(len(self._starts))), kind="stable")
        counts = np.bincount(chunks)
        bounds = np.concatenate([[0], np.cumsum(counts)])
        needed = np.flatnonzero(counts).tolist()
        # A few at a time, since a scattered batch may touch more chunks than memory holds.
        for first in range(0, len(needed), LOADS_AT_ONCE):
            group = needed[first : first + LOADS_AT_ONCE]
            self._start(group, context)
            for chunk in group:
                places = by_chunk[bounds[chunk] : bounds[chunk + 1]]
                rows = indices[places] - self._starts[chunk]
                yield WantedRows(context.chunk((self._token, chunk)), rows, places)
            if context.window_steps is None:
                context.trim()

    def _load_ahead(self, indices: np.ndarray, context: ReadContext) -> None:
        """Starts on the chunks of these rows, unless they may be more than memory holds."""
        chunks = np.flatnonzero(np.bincount(self._chunk_of(indices))).tolist()
        if context.window_steps or len(chunks) <= LOADS_AT_ONCE:
            self._start(chunks, context)

    def _start(self, chunks: list[int], context: ReadContext) -> None:
        for chunk in chunks:
            self._start_loading(chunk, (self._token, chunk), context)

    def _chunk_of(self, indices: np.ndarray) -> np.ndarray:
        return chunk_of(self._starts[1:], indices)


class ChunkedFields(ChunkedData[ChunkT]):
    """Chunks with named fields. A view that leaves some out shares the chunks."""

    _names: list[str]
    _unwanted: Collection[str | int] = ()  # Its chunks have these fields, but its rows need not.

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        view = copy.copy(self)
        vars(view).update(_unwanted=unwanted)
        return view

    def _wanted_names(self) -> list[str]:
        return [name for name in self._names if name not in self._unwanted]
