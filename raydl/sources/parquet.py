from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.errors import DataError, warn
from raydl.formats.arrow import common_types
from raydl.formats.chunked import ChunkedSource
from raydl.formats.parquet import (
    as_data_error,
    choose_columns,
    hive_partitions,
    read_footer,
    read_metadata,
    read_row_group,
)
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import list_files
from raydl.storage.threads import in_parallel


class Parquet(ChunkedSource):
    """The rows of Parquet files, with any Hive partitions as further columns.

    Example:
        clicks = sources.Parquet("s3://bucket/clicks", columns=["features", "label"])
    """

    def __init__(
        self, paths: Any, columns: Sequence[str] | None = None, *, filesystem: Any = None
    ) -> None:
        self._files, folders = list_files(paths, filesystem, r"\.(parquet|parq|pq)$")
        self._is_remote = self._files.store.is_remote
        with contextlib.closing(Fetcher()) as fetcher:
            numbers = range(len(self._files))
            found = in_parallel(
                lambda n: read_footer(self._files[n], fetcher), numbers, "Reading footers"
            )
        footers = {number: footer for number, footer in enumerate(found) if sum(footer.rows)}
        if not footers:
            raise DataError(f"There are no rows in {self._files}.")
        if blank := [str(self._files[n]) for n, size in enumerate(self._files.sizes) if not size]:
            warn(f"These files have 0 bytes and are left out: {arguments.listed(blank, 3)}.")

        stored = dict.fromkeys(name for footer in footers.values() for name in footer.schema.names)
        self._partitions = {k: v for k, v in hive_partitions(folders).items() if k not in stored}
        names = choose_columns(columns, [*stored, *self._partitions], str(self._files))
        schemas = {str(self._files[number]): footer.schema for number, footer in footers.items()}
        self._types = common_types(schemas, [name for name in names if name in stored])

        groups = [(n, g, rows) for n, f in footers.items() for g, rows in enumerate(f.rows) if rows]
        self._groups = np.array(groups)[:, :2]
        self._decoded_bytes = sum(footer.decoded_bytes for footer in footers.values())
        with_nulls = set().union(*(footer.with_nulls for footer in footers.values()))
        with_nulls |= {(name,) for name, values in self._partitions.items() if values.null_count}
        super().__init__([rows for *_, rows in groups], names, with_nulls)

    def __repr__(self) -> str:
        return f"Parquet({self._files}, {len(self):,} rows, {len(self._names)} columns)"

    def _fingerprint(self) -> str:
        return f"Parquet({self._files.fingerprint()})"

    def _local_paths(self) -> list[str]:
        return self._files.local_paths()

    def _file(self, index: int) -> str:
        return str(self._files[self._groups[self._chunk_of(index), 0]])

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> Any:
        number, group = self._groups[chunk].tolist()
        file, stored = self._files[number], [name for name in names if name in self._types]
        with as_data_error(file, f"row group {group}"):
            metadata = context.remembered(
                (self._token, number), lambda: read_metadata(file, context.fetcher)
            )
            table = read_row_group(file, metadata, group, stored, context.fetcher)
            rows = metadata.row_group(group).num_rows
            return pa.table(
                {
                    name: table[name].cast(self._types[name])
                    if name in self._types
                    else pa.repeat(self._partitions[name][number], rows)
                    for name in names
                }
            )
