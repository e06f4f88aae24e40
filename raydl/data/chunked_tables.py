"""Reads data whose chunks are Arrow tables of one schema, as those of Parquet and Ray Data are."""

import contextlib
import itertools
from abc import abstractmethod
from collections.abc import Hashable, Iterable
from functools import partial

import numpy as np
import pyarrow as pa

from raydl.core import columns
from raydl.core.columns import Columns
from raydl.data import arrow
from raydl.data.base import column_holding, require_columns
from raydl.data.chunked import ChunkedFields, WantedRows
from raydl.storage.context import ReadContext
from raydl.storage.threads import in_parallel

_BYTES_OF_A_LARGE_ROW = 8192
_SPARSEST_RUN = 6  # Up to this many rows for each that is wanted, copying all beats picking.


class ChunkedTables(ChunkedFields[pa.Table]):
    """Loads tables in background threads, and converts only the rows that are wanted."""

    _is_remote = True  # If so, several chunks load at once.

    def __init__(self, sizes: list[int], names: list[str], nulls: arrow.Nulls) -> None:
        super().__init__(sizes)
        self._names = names
        self._nulls = nulls

    @abstractmethod
    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        """Reads the named columns of a chunk."""

    def _takes_rows(self, context: ReadContext) -> bool:
        """Tells whether to read single rows with `_take`, which spares loading their chunks."""
        return False

    def _take(self, indices: np.ndarray, context: ReadContext) -> Columns:
        """Reads just these rows."""
        raise NotImplementedError

    def whole_columns(self, names: list[str]) -> pa.Table:
        """Reads some columns of all the rows."""
        with contextlib.closing(ReadContext()) as context:
            load = partial(self._load, names=require_columns(names, self._names), context=context)
            return pa.concat_tables(in_parallel(load, range(len(self._starts) - 1)))

    def stored_column(self, name: str) -> np.ndarray:
        table = self.whole_columns([column_holding(name, self._names)])
        return arrow.one_column(arrow.to_columns(table, self._nulls), name)

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        self._load_ahead(indices, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if self._unwanted and not self._wanted_names():
            return Columns({}, len(indices))
        if self._takes_rows(context):
            return self._take(indices, context)
        others = self._wanted_rows(indices, context)
        if self._unwanted:
            others = map(self._narrowed, others)
        first = next(others)
        wanted = itertools.chain([first], others)
        # Joining in Arrow is quicker for small values, but it copies large ones.
        if first.chunk.get_total_buffer_size() >= _BYTES_OF_A_LARGE_ROW * first.chunk.num_rows:
            return self._convert_then_join(wanted)
        return self._join_then_convert(wanted, len(indices), context)

    def _narrowed(self, wanted: WantedRows[pa.Table]) -> WantedRows[pa.Table]:
        return WantedRows(arrow.without(wanted.chunk, self._unwanted), wanted.rows, wanted.places)

    def _start_loading(self, chunk: int, name: Hashable, context: ReadContext) -> None:
        context.start_chunk(name, partial(self._load, chunk, self._names, context), self._is_remote)

    def _convert_then_join(self, wanted: Iterable[WantedRows[pa.Table]]) -> Columns:
        return columns.join_at(
            (each.places, arrow.pick(each.chunk, each.rows, self._nulls)) for each in wanted
        )

    def _join_then_convert(
        self, wanted: Iterable[WantedRows[pa.Table]], count: int, context: ReadContext
    ) -> Columns:
        # A slice keeps its whole chunk in memory, which only a window does anyway.
        may_slice = bool(context.window_steps)
        parts: list[pa.Table] = []
        rows_in_parts = 0
        order = np.empty(count, np.int64)  # For each place, its row among those of all the parts.
        for each in wanted:
            if may_slice and (run := _dense_run(each.rows, each.chunk.num_rows)):
                part = each.chunk[run]
                within_part = each.rows - run.start
            else:
                part = each.chunk.take(each.rows)
                within_part = np.arange(len(each.rows))
            order[each.places] = rows_in_parts + within_part
            parts.append(part)
            rows_in_parts += len(part)
        return arrow.take(pa.concat_tables(parts), order, self._nulls, context.buffers_for_reads)


def _dense_run(rows: np.ndarray, length: int) -> slice | None:
    """Returns the run of a chunk that holds these rows, if it holds few others."""
    start = int(rows.min())
    stop = int(rows.max()) + 1
    if stop > min(start + _SPARSEST_RUN * len(rows), length):
        return None
    return slice(start, stop)
