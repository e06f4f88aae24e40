"""The actor that executes a Ray Data pipeline for all readers, and keeps its recent blocks."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from raydl.core.randomness import key
from raydl.data import arrow

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.data import Dataset

_EXECUTIONS_KEPT = 3
_STORE_SHARE_PER_EXECUTION = 0.1  # Of an average node's object store.
_FEWEST_TABLES_KEPT = 3


class StoredTable(NamedTuple):
    """One of Ray Data's output blocks, in the object store."""

    first_row: int
    table: ObjectRef[pa.Table]
    nbytes: int
    mark: int  # Of the execution's very first row.


class NoTable(Enum):
    PAST_THE_END = "past the end"
    NO_LONGER_KEPT = "no longer kept"


class PipelineRunner:
    def __init__(self, dataset: list[Dataset]) -> None:
        (self._dataset,) = dataset
        self._executions: dict[Hashable, _Execution] = {}  # The latest to be used comes last.

    def table_at(self, execution_name: Hashable, row: int) -> StoredTable | NoTable:
        """Returns the table that holds a row. A new name starts the pipeline anew."""
        # An execution that fails is not put back.
        execution = self._executions.pop(execution_name, None) or _Execution(self._dataset)
        found = execution.table_at(row)
        self._executions[execution_name] = execution
        if len(self._executions) > _EXECUTIONS_KEPT:
            del self._executions[next(iter(self._executions))]
        return found


class _Execution:
    """One run through the pipeline, which goes only as far as it is asked."""

    def __init__(self, dataset: Dataset) -> None:
        import ray

        self._tables = tables_of(dataset)
        self._kept: deque[StoredTable] = deque()
        self._bytes_kept = 0
        self._rows_read = 0
        self._mark = 0
        bytes_per_node = ray.cluster_resources()["object_store_memory"] / len(ray.nodes())
        self._most_bytes = _STORE_SHARE_PER_EXECUTION * bytes_per_node

    def table_at(self, row: int) -> StoredTable | NoTable:
        while self._rows_read <= row:
            table = next(self._tables, None)
            if table is None:
                return NoTable.PAST_THE_END
            first_row = self._rows_read
            self._rows_read += table.num_rows
            if first_row == 0:
                self._mark = _mark_of(table)
            is_skipped_by_resume = self._rows_read <= row and not self._kept
            if not is_skipped_by_resume:
                self._keep(table, first_row)
        for stored in reversed(self._kept):
            if stored.first_row <= row:
                return stored
        return NoTable.NO_LONGER_KEPT

    def _keep(self, table: pa.Table, first_row: int) -> None:
        import ray

        self._kept.append(StoredTable(first_row, ray.put(table), table.nbytes, self._mark))
        self._bytes_kept += table.nbytes
        while self._bytes_kept > self._most_bytes and len(self._kept) > _FEWEST_TABLES_KEPT:
            self._bytes_kept -= self._kept.popleft().nbytes


def tables_of(dataset: Dataset) -> Iterator[pa.Table]:
    """Executes the dataset, and yields its blocks that have rows."""
    tables = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    return (table for table in tables if table.num_rows)  # type: ignore[union-attr]


def _mark_of(table: pa.Table) -> int:
    """Hashes the first row's integers and strings, which no augmentation changes."""
    values = []
    for name in sorted(table.column_names):
        kind = arrow.plain_type(table[name].type)
        if pa.types.is_integer(kind) or pa.types.is_large_string(kind):
            value = str(table[name][0].as_py())
            values.append(value.rpartition("/")[2])  # Files may move to another folder.
    return key("first row", *values) >> 32
