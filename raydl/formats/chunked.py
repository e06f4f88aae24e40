"""Data that is read a whole chunk at a time, such as a row group."""

import contextlib
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import columns
from raydl.core.columns import Columns
from raydl.formats import arrow
from raydl.formats.chunks import Chunks
from raydl.formats.data import IndexedData, column_holding
from raydl.storage.context import LOADS_AT_ONCE, ReadContext
from raydl.storage.threads import in_parallel

_LARGE_ROW = 8192


class ChunkedData(IndexedData):
    is_chunked = True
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
        parts = list(self._take(indices[by_chunk], np.bincount(chunks), context))
        # Joining in Arrow is quicker for many small values, but would copy large ones again.
        if parts[0].get_total_buffer_size() < _LARGE_ROW * parts[0].num_rows:
            parts = [pa.concat_tables(parts)]
        wanted = np.empty_like(by_chunk)
        wanted[by_chunk] = np.arange(len(indices))
        return columns.join([arrow.to_columns(part, self._nulls) for part in parts])[wanted]

    def _take(
        self, indices: np.ndarray, counts: np.ndarray, context: ReadContext
    ) -> Iterator[pa.Table]:
        bounds = np.concatenate([[0], np.cumsum(counts)])
        needed = np.flatnonzero(counts).tolist()
        # A few at a time, since a scattered batch may touch more chunks than memory holds.
        for first in range(0, len(needed), LOADS_AT_ONCE):
            group = needed[first : first + LOADS_AT_ONCE]
            self._start(group, context)
            for chunk in group:
                rows = indices[bounds[chunk] : bounds[chunk + 1]] - self._starts[chunk]
                yield context.chunk((self._token, chunk)).take(rows)
            if context.window_steps is None:
                context.trim()

    def _start(self, chunks: list[int], context: ReadContext) -> None:
        for chunk in chunks:
            load = partial(self._load, chunk, self._names, context)
            context.start_chunk((self._token, chunk), load, self._is_remote)

    def _chunk_of(self, indices: int | np.ndarray) -> Any:
        return np.searchsorted(self._starts, indices, side="right") - 1
