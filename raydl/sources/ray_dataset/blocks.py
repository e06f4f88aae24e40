"""Reads a materialized Ray dataset. Each of its blocks in the object store is one chunk."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint, tree
from raydl.data import arrow, digests
from raydl.data.chunked_tables import ChunkedTables
from raydl.errors import DataError
from raydl.storage.context import ReadContext

if TYPE_CHECKING:
    from ray import ObjectRef


class _Summary(NamedTuple):
    """What a task has found out about one of the tables."""

    rows: int
    schema: pa.Schema
    null_paths: set[tree.Path]
    digest_of_numbers: str
    digest_of_values: str


class RayBlockData(ChunkedTables):
    def __init__(self, tables: list[ObjectRef[pa.Table]]) -> None:
        self._tables = []
        summaries = []
        for table, summary in zip(tables, _summarize_all(tables), strict=True):
            if isinstance(summary, DataError):
                raise summary
            if summary.rows:
                self._tables.append(table)
                summaries.append(summary)
        if not summaries:
            raise DataError("The Ray dataset has no rows.")

        names = list(dict.fromkeys(name for each in summaries for name in each.schema.names))
        schemas = {f"Block {number}": each.schema for number, each in enumerate(summaries)}
        self._types, conflict = arrow.common_types(schemas, names)
        if conflict:
            raise DataError(conflict)

        sizes = [each.rows for each in summaries]
        numbers = [each.digest_of_numbers for each in summaries]
        values = [each.digest_of_values for each in summaries]
        self._digest = fingerprint.digest(np.array(sizes), np.array(numbers))
        self._content = fingerprint.digest(np.array(values))
        null_paths = {path for each in summaries for path in each.null_paths}
        super().__init__(sizes, names, arrow.Nulls(null_paths))

    def __repr__(self) -> str:
        return f"RayDataset({len(self):,} rows in {len(self._tables):,} blocks)"

    def fingerprint(self) -> str:
        return f"RayDataset(blocks #{self._digest})"

    def content(self) -> str:
        return f"rows #{self._content}"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return dict(self._types)

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        import ray

        table: pa.Table = ray.get(self._tables[chunk])
        columns = {name: arrow.cast(table[name], self._types[name]) for name in names}
        return pa.table(columns).combine_chunks()


def _summarize_all(tables: list[ObjectRef[pa.Table]]) -> list[_Summary | DataError]:
    """Looks at each table in a task, so that none has to come to this process."""
    import ray

    summarize = ray.remote(num_cpus=0)(_summarize)
    return ray.get([summarize.remote(table) for table in tables])


def _summarize(table: pa.Table) -> _Summary | DataError:
    try:
        arrow.refuse_pickles(table.schema)
    except DataError as error:  # As a result, it reaches the caller with its own type.
        return error
    return _Summary(
        rows=table.num_rows,
        schema=table.schema,
        null_paths=arrow.null_paths(table),
        digest_of_numbers=digests.digest_of_numbers(table),
        digest_of_values=digests.digest_of_values(table),
    )
