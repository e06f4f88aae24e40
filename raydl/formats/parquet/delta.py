"""A Delta table is Parquet files, and a log that says which of them and of their rows count."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core.tree import Path
from raydl.errors import DataError
from raydl.formats.options import Options
from raydl.formats.parquet.file import Footer, ParquetFile
from raydl.formats.parquet.format import ParquetFormat
from raydl.storage.listing import Listing


class Snapshot(NamedTuple):
    """What the log says of one version."""

    version: int
    files: Listing
    schema: pa.Schema
    stored_names: dict[str, str]  # Of each column in the files. It stays when a column is renamed.
    partitions: dict[str, pa.Array]  # With a value for each file.
    deleted: dict[str, np.ndarray]  # The rows that are marked so, by a file's path.


class DeltaFormat(ParquetFormat):
    """Shows each file with the table's schema, in which a column that it lacks is null."""

    def __init__(self, snapshot: Snapshot, options: Options) -> None:
        self._deleted = snapshot.deleted
        stored = [field for field in snapshot.schema if field.name not in snapshot.partitions]
        self._schema = pa.schema(stored)
        self._stored_names = {field.name: snapshot.stored_names[field.name] for field in stored}
        super().__init__(snapshot.files, options, is_indexed=True, partitions=snapshot.partitions)
        if options.columns is None:
            self.names = snapshot.schema.names

    def drops_rows(self, number: int) -> bool:
        return super().drops_rows(number) or self.files.paths[number] in self._deleted

    def candidates(self, opened: ParquetFile, number: int) -> Collection[int]:
        if any(name != stored for name, stored in self._stored_names.items()):
            return range(len(opened.rows))  # The statistics go by the stored names.
        return super().candidates(opened, number)

    def _kept(self, table: pa.Table, opened: ParquetFile, number: int, group: int) -> np.ndarray:
        rows = super()._kept(table, opened, number, group)
        deleted = self._deleted.get(self.files.paths[number], ())
        return rows[~np.isin(rows + sum(opened.rows[:group]), deleted)]

    def _columns_in(self, opened: ParquetFile, group: int, names: list[str]) -> dict[str, pa.Array]:
        wanted = {name: self._stored_names[name] for name in names if name in self._stored_names}
        found = super()._columns_in(opened, group, list(wanted.values()))
        columns = {}
        for name, stored in wanted.items():
            if stored in found:
                columns[name] = found[stored]
            else:
                columns[name] = pa.nulls(opened.rows[group], self._schema.field(name).type)
        return columns

    def _read_footers(self) -> dict[int, Footer]:
        footers = super()._read_footers()
        return {number: self._in_schema(footer, number) for number, footer in footers.items()}

    def _in_schema(self, footer: Footer, number: int) -> Footer:
        if not set(footer.schema.names) & set(self._stored_names.values()):
            raise DataError(f"{self.files[number]} has none of the columns of its table.")
        present = set(_leaves(list(footer.schema))) - footer.with_nulls
        with_nulls = {
            path
            for path in _leaves(list(self._schema))
            if (self._stored_names[str(path[0])], *path[1:]) not in present
        }
        return footer._replace(schema=self._schema, with_nulls=with_nulls)


def _leaves(fields: list[pa.Field], path: Path = ()) -> Iterator[Path]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(list(field.type), (*path, field.name))
        else:
            yield (*path, field.name)
