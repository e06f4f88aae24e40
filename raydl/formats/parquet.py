"""Parquet files and Hive's folder names, with one schema for indexed reading and for streams."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.errors import DataError, describe, warn
from raydl.formats import arrow
from raydl.formats.blocks import Block, Format, Options, Parsed, choose_columns
from raydl.formats.chunked import ChunkedData
from raydl.formats.parquet_file import Footer, ParquetFile
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher
from raydl.storage.index_cache import Index, indexes
from raydl.storage.listing import File, Listing

_ROWS_A_BLOCK = 8192
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetFormat(Format):
    """The footers give each column one type, unless `columns` states them all."""

    def __init__(self, files: Listing, options: Options, unpack: bool = True) -> None:
        super().__init__(files, options)
        self._unpack = unpack
        wanted = options.columns
        stated = {name: kind for name, kind in (wanted or {}).items() if kind is not None}
        footers = {} if wanted and stated == wanted else self._read_footers()
        self.groups = np.array(  # The file, number, rows and decoded bytes of each row group.
            [
                (file, group, rows, footer.decoded_bytes[group])
                for file, footer in footers.items()
                for group, rows in enumerate(footer.rows)
                if rows
            ]
        )
        stored = dict.fromkeys(name for footer in footers.values() for name in footer.schema.names)
        partitions = hive_partitions(files.folders)
        self._partitions = {name: own for name, own in partitions.items() if name not in stored}

        existing = [*stored, *self._partitions] if footers else list(wanted or ())
        self.names = choose_columns(wanted, existing, str(files))
        if wanted is None:
            self.names = [name for name in self.names if not _PANDAS_INDEX.fullmatch(name)]
        schemas = {str(files[number]): footer.schema for number, footer in footers.items()}
        unstated = [name for name in self.names if name in stored and name not in stated]
        types, self.conflict = arrow.common_types(schemas, unstated)
        self._types = types | stated

        with_nulls = set().union(*(footer.with_nulls for footer in footers.values()))
        with_nulls |= {(name,) for name, values in self._partitions.items() if values.null_count}
        self.nulls = arrow.Nulls(with_nulls)

    def blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        if not self.files.sizes[number]:
            return

        def cut(group: Callable[[], pa.Table], first_row: int, start: int) -> Parsed:
            table = group().slice(start, _ROWS_A_BLOCK)
            return Parsed(table, range(first_row + start, first_row + start + table.num_rows))

        opened, first_row = self.open(self.files[number], fetcher), 0
        for group, rows in enumerate(opened.rows):
            table = cache(partial(self.read, opened, number, group, self.names))
            for start in range(0, rows, _ROWS_A_BLOCK):
                yield partial(cut, table, first_row, start)
            first_row += rows

    def open(self, file: File, fetcher: Fetcher) -> ParquetFile:
        return ParquetFile(file, fetcher, self.options, self._unpack)

    def read(self, opened: ParquetFile, number: int, group: int, names: list[str]) -> pa.Table:
        """A row group of file `number`, in the common types."""
        table, place = opened.read(group, names), str(self.files[number])
        found = {
            name: pa.repeat(values[number], opened.rows[group])
            for name, values in self._partitions.items()
            if name in names
        } | dict(zip(table.column_names, table.columns, strict=True))
        if self.options.columns:
            choose_columns(names, list(found), place)
        return pa.table({n: self._cast(n, found[n], place) for n in names if n in found})

    def _cast(self, name: str, column: pa.ChunkedArray, place: str) -> pa.ChunkedArray:
        kind = self._types.get(name) or arrow.plain_type(column.type)
        try:
            return column.cast(kind)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} of {place} does not fit {kind}: {describe(error)}. State "
                "another type in columns=, or leave it out."
            ) from None

    def _read_footers(self) -> dict[int, Footer]:
        """Of the files that have rows."""

        def scan(file: File, fetcher: Fetcher) -> Index:
            if not file.size and file.store.stat(file.path):
                return Footer(pa.schema([]), [], [], set()).to_index()
            return self.open(file, fetcher).footer().to_index()

        found = map(Footer.of_index, indexes(self.files, "parquet", scan))
        return {number: footer for number, footer in enumerate(found) if sum(footer.rows)}


class ParquetData(ChunkedData):
    def __init__(self, files: Listing, options: Options) -> None:
        self.files, self._is_remote = files, files.store.is_remote
        self._format = format = ParquetFormat(files, options, unpack=False)
        if not len(format.groups):
            raise DataError(f"There are no rows in {files}.")
        if format.conflict:
            raise DataError(format.conflict)
        if blank := [str(files[n]) for n, size in enumerate(files.sizes) if not size]:
            warn(f"These files have 0 bytes and are left out: {arguments.listed(blank, 3)}.")
        self.decoded_bytes = int(format.groups[:, 3].sum())
        super().__init__(format.groups[:, 2].tolist(), format.names, format.nulls)

    def __repr__(self) -> str:
        return f"Parquet({self.files}, {len(self):,} rows, {len(self._names)} columns)"

    def fingerprint(self) -> str:
        return f"Parquet({self.files.fingerprint()})"

    def local_paths(self) -> list[str]:
        return self.files.local_paths()

    def file_of(self, index: int) -> str:
        return str(self.files[self._format.groups[self._chunk_of(index), 0]])

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        number, group = self._format.groups[chunk, :2].tolist()
        opened = context.remembered(
            (self._token, number), lambda: self._format.open(self.files[number], context.fetcher)
        )
        return self._format.read(opened, number, group, names)


def hive_partitions(folders: Sequence[str]) -> dict[str, pa.Array]:
    """From folders like `year=2024/city=Oslo`, each key's value for each file."""
    pairs = [
        dict(part.split("=", 1) for part in each.split("/") if "=" in part) for each in folders
    ]
    columns = {}
    for name in dict.fromkeys(name for own in pairs for name in own):
        texts = (own.get(name, _NULL_PARTITION) for own in pairs)
        values = pa.array([None if text == _NULL_PARTITION else unquote(text) for text in texts])
        with contextlib.suppress(pa.ArrowInvalid):
            numbers = values.cast(pa.int64())
            if len(numbers.unique()) == len(values.unique()):  # 02134 is not 2134.
                values = numbers
        columns[unquote(name)] = values
    return columns
