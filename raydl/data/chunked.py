"""Data that is read a whole chunk at a time, such as a row group."""

import contextlib
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import columns
from raydl.core.columns import Columns
from raydl.data import arrow
from raydl.data.base import IndexedData, column_holding
from raydl.data.chunks import Chunks, chunk_of
from raydl.data.traits import Traits
from raydl.storage.context import LOADS_AT_ONCE, ReadContext
from raydl.storage.threads import in_parallel

_LARGE_ROW = 8192
_SPARSEST_RUN = 6  # Up to this many rows for each that is wanted, copying all beats picking.


class ChunkedData(IndexedData):
    traits = Traits(is_chunked=True)
    _is_remote = True

    def __init__(self, sizes: list[int], names: list[str], nulls: arrow.Nulls) -> None:
        self._starts = np.cumsum([0, *sizes], dtype=np.int64)
        self._names = names
        self._nulls = nulls
        self._token = uuid.uuid4().hex

    def __len__(self) -> int:
        return int(self._starts[-1])

    @abstractmethod
    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        """Some columns of a chunk, as an Arrow table. Every chunk has the same schema."""

    def stored_column(self, name: str) -> np.ndarray:
        top = column_holding(name, self._names)
        with contextlib.closing(ReadContext()) as context:
            chunks = range(len(self._starts) - 1)
            tables = in_parallel(partial(self._load, names=[top], context=context), chunks)
        return arrow.one_column(arrow.to_columns(pa.concat_tables(tables), self._nulls), name)

    def chunks(self) -> Chunks:
        return Chunks(np.diff(self._starts))

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        chunks = np.flatnonzero(np.bincount(self._chunk_of(indices))).tolist()
        if context.window_steps or len(chunks) <= LOADS_AT_ONCE:
            self._start(chunks, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        chunks = self._chunk_of(indices)
        # NumPy sorts small integer types in linear time.
        by_chunk = np.argsort(chunks.astype(np.min_scalar_type(len(self._starts))), kind="stable")
        parts: list[Any] = []
        places, count = np.empty_like(by_chunk), 0  # Of each wanted row among those of the parts.
        for table, own, start in self._tables(by_chunk, np.bincount(chunks), context):
            if not parts:  # Joining in Arrow is quicker for small values, but copies large ones.
                is_large = table.get_total_buffer_size() >= _LARGE_ROW * table.num_rows
            rows, within = indices[own] - start, np.arange(len(own))
            if is_large:
                parts.append(arrow.pick(table, rows, self._nulls))
            elif context.window_steps and (run := _dense_run(rows, table.num_rows)):
                # Only in windows, since a slice keeps its whole chunk in memory.
                parts.append(table[run])
                within = rows - run.start
            else:
                parts.append(table.take(rows))
            places[own], count = within + count, count + len(parts[-1])
        if is_large:
            return columns.join(parts)[places]
        wanted = pc.take(pa.concat_tables(parts), places, boundscheck=False)
        return arrow.to_columns(wanted, self._nulls)

    def _tables(
        self, by_chunk: np.ndarray, counts: np.ndarray, context: ReadContext
    ) -> Iterator[tuple[pa.Table, np.ndarray, int]]:
        """Each chunk that is needed, its share of `by_chunk`, and the index of its first row."""
        bounds = np.concatenate([[0], np.cumsum(counts)])
        needed = np.flatnonzero(counts).tolist()
        # A few at a time, since a scattered batch may touch more chunks than memory holds.
        for first in range(0, len(needed), LOADS_AT_ONCE):
            group = needed[first : first + LOADS_AT_ONCE]
            self._start(group, context)
            for chunk in group:
                own = by_chunk[bounds[chunk] : bounds[chunk + 1]]
                yield context.chunk((self._token, chunk)), own, self._starts[chunk]
            if context.window_steps is None:
                context.trim()

    def _start(self, chunks: list[int], context: ReadContext) -> None:
        for chunk in chunks:
            load = partial(self._load, chunk, self._names, context)
            context.start_chunk((self._token, chunk), load, self._is_remote)

    def _chunk_of(self, indices: np.ndarray) -> np.ndarray:
        return chunk_of(self._starts[1:], indices)


def _dense_run(rows: np.ndarray, length: int) -> slice | None:
    """The run of a chunk that holds these rows, if it has few others."""
    low, high = int(rows.min()), int(rows.max()) + 1
    return slice(low, high) if high <= min(low + _SPARSEST_RUN * len(rows), length) else None
