"""`ChunkedTable` is the base of a source whose format stores Arrow's types."""

import contextlib
import json
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from raydl.core import fingerprint
from raydl.core.columns import Columns
from raydl.core.tree import Path
from raydl.data import arrow
from raydl.data.base import require_columns
from raydl.data.chunked_tables import ChunkedTables
from raydl.data.named_files import FilesArgument, with_files
from raydl.errors import ArgumentError, DataError
from raydl.formats.options import ColumnsArgument, Fills, Options, column_types
from raydl.formats.typed_columns import TypedColumns
from raydl.redaction import redact
from raydl.sources.base import BuiltInSource
from raydl.sources.chunked.data import LaidOutData, guarded
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.sources.chunked.source import Chunked
from raydl.storage import index_cache
from raydl.storage.access import Storage
from raydl.storage.context import ReadContext
from raydl.storage.listing import File
from raydl.storage.stores import LOCAL


class ChunkedTable(Chunked):
    """A `Chunked` source whose methods return Arrow tables or record batches.

    It converts types and nulls as `Parquet` does, and takes `columns`, `fill_null`, `files` and
    `filesystem` as that does. Only the rows of a batch are converted.

    Args:
        layout: Where the rows are stored.
        schema: That of the stored columns, or a list with one for each file.
        with_nulls: The columns that have a null, with a tuple of names for a field of a struct.
            Without it, raydl reads the integer and bool columns once to find out, and caches that.

    Example:
        import pyarrow.parquet as pq

        class RowGroups(sources.ChunkedTable):
            def __init__(self, path):
                files = self.list_files(path)
                stored = pq.ParquetFile(files[0].path)
                groups = map(stored.metadata.row_group, range(stored.num_row_groups))
                layout = sources.ChunkLayout([[group.num_rows for group in groups]], files)
                super().__init__(layout, stored.schema_arrow)

            def read_chunk(self, chunk, fields, storage):
                stored = pq.ParquetFile(storage.open(chunk.file))
                return stored.read_row_group(chunk.number, fields)

        assert RowGroups("clicks/0").column("label").tolist() == [1]
    """

    def __init__(
        self,
        layout: ChunkLayout,
        schema: pa.Schema | Sequence[pa.Schema],
        columns: ColumnsArgument = None,
        *,
        with_nulls: Iterable[str | Path] | None = None,
        fill_null: Fills | None = None,
        files: FilesArgument = None,
        filesystem: object = None,
    ) -> None:
        self._take_layout(layout)
        options = Options(column_types(columns), fill_null=fill_null)
        typed = TypedColumns(_schemas_by_place(layout, schema), options, str(layout))
        data = TableData(self, layout, typed, with_nulls)
        BuiltInSource.__init__(self, with_files(data, files, data.whole_columns, filesystem))
        if typed.class_label:
            _, self.classes = typed.class_label

    @abstractmethod
    def read_chunk(
        self, chunk: Chunk, fields: list[str], storage: Storage
    ) -> pa.Table | pa.RecordBatch:
        """Returns the rows of a chunk, with at least these columns. An exception ends the run."""


class TableData(LaidOutData[pa.Table], ChunkedTables):
    def __init__(
        self,
        source: ChunkedTable,
        layout: ChunkLayout,
        typed: TypedColumns,
        with_nulls: Iterable[str | Path] | None,
    ) -> None:
        super().__init__(source, layout, typed.names)
        self.class_label = typed.class_label
        self._typed = typed
        if with_nulls is None:
            with_nulls = self._null_paths()
        self._nulls = typed.nulls((each,) if isinstance(each, str) else each for each in with_nulls)

    def arrow_types(self) -> dict[str, pa.DataType]:
        return self._typed.types

    def whole_columns(self, names: list[str]) -> pa.Table:
        with contextlib.closing(ReadContext()) as context:
            read = partial(self._source.read_columns, require_columns(names, self._names), context)
            pieces = guarded(lambda: list(read() or ()), str(self._layout), context)
        if not pieces:
            return super().whole_columns(names)
        place = str(self._layout)
        # Each piece first, since files may store a column in different types.
        typed = [self._conformed(_as_table(each), len(each), names, place) for each in pieces]
        return self._conformed(pa.concat_tables(typed), len(self), names, place)

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        located = self._chunk(chunk)
        place = self._place_of(located)
        return self._conformed(
            self._stored(located, names, context), len(located.rows), names, place
        )

    def _stored(self, chunk: Chunk, names: list[str], context: ReadContext) -> pa.Table:
        def read() -> pa.Table:
            return _as_table(self._source.read_chunk(chunk, names, context))

        return guarded(read, self._place_of(chunk), context)

    def _take(self, indices: np.ndarray, context: ReadContext) -> Columns:
        names = self._wanted_names()

        def read() -> pa.Table:
            return _as_table(self._source.read_rows(indices, names, context))

        place = str(self._layout)
        try:
            table = self._conformed(guarded(read, place, context), len(indices), names, place)
        except DataError:
            for chunk in np.unique(self._chunk_of(indices)).tolist():
                self._load(chunk, self._names, context)  # Its error names the file.
            raise
        return arrow.to_columns(table, self._nulls)

    def _conformed(self, table: pa.Table, rows: int, names: list[str], place: str) -> pa.Table:
        if table.num_rows != rows:
            raise DataError(f"Reading {place} gave {table.num_rows:,} rows, and not {rows:,}.")
        if missing := set(names) - set(table.column_names):
            raise DataError(f"Reading {place} gave no column {min(missing)!r}.")
        return self._typed.conformed(table, names, place)

    def _null_paths(self) -> list[Path]:
        """An integer's dtype depends on whether any row has a null, so all must be looked at."""
        doubtful = self._typed.nulls(_whole_numbers(self._typed.stored_fields)).as_floats
        names = sorted({str(path[0]) for path in doubtful})
        if not names:
            return []

        def scan(context: ReadContext) -> index_cache.Index:
            found: set[Path] = set()
            chunks = map(self._chunk, range(len(self._starts) - 1))
            pieces = self._source.read_columns(names, context)
            for piece in pieces or (self._stored(chunk, names, context) for chunk in chunks):
                found |= arrow.null_paths(_as_table(piece).select(names))
            return {"with_nulls": np.array(json.dumps(sorted(found)))}

        def find() -> index_cache.Index:
            with contextlib.closing(ReadContext()) as context:
                return guarded(partial(scan, context), str(self._layout), context)

        version = self._version()
        if version is None:
            index = find()
        else:
            what = f"{self._layout} {names} {fingerprint.digest(self._starts)} {version}"
            subject = File(LOCAL, what, size=0, modified=1)
            index = index_cache.cached("nulls", subject, find, bool, index_cache.warn_of_unsaved)
        return list(map(tuple, json.loads(index["with_nulls"].item())))

    def _version(self) -> str | None:
        """Returns a text that any change of the data changes, if there is one."""
        listings = self._layout.listings
        location = self._layout.location
        # A fingerprint such as "v1" tells the versions of one place apart, but not two places.
        is_known = listings or (location is not None and self._layout.fingerprint is not None)
        if not is_known or not all(files.modified.all() for files in listings):
            return None
        times = fingerprint.digest(*(files.modified for files in listings))
        if location is not None and not self._is_remote:
            location = os.path.abspath(location)
        return f"{self.fingerprint()} {location} {times}"


def _schemas_by_place(
    layout: ChunkLayout, schema: pa.Schema | Sequence[pa.Schema]
) -> dict[str, pa.Schema]:
    """Leaves out files without rows, whose writer often does not know the types."""
    if isinstance(schema, pa.Schema):
        return {str(layout): schema}
    if len(schema) != len(layout.chunks):
        raise ArgumentError(f"schema must be one, or a list of one for each file of {layout}.")
    filled = np.flatnonzero(np.diff(layout.part_starts)).tolist()
    if layout.files is None:
        return {f"Part {part} of {layout}": schema[part] for part in filled}
    return {redact(str(layout.files[part])): schema[part] for part in filled}


def _as_table(result: object) -> pa.Table:
    if isinstance(result, pa.RecordBatch):
        return pa.Table.from_batches([result])
    if not isinstance(result, pa.Table):
        raise TypeError(f"the source returned a {type(result).__name__}, and no Arrow table")
    return result


def _whole_numbers(
    fields: list[pa.Field], path: Path = (), is_null: bool = False
) -> Iterator[Path]:
    """Yields the integers and bools outside lists that the schema allows to be null."""
    for field in fields:
        kind = arrow.plain_type(field.type)
        may_be_null = is_null or field.nullable
        if pa.types.is_struct(kind):
            yield from _whole_numbers(list(kind), (*path, field.name), may_be_null)
        elif may_be_null and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            yield (*path, field.name)
