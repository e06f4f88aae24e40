"""Parquet files and Hive's folder names, with one schema for indexed reading and for streams."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import arguments, tree
from raydl.core.tree import Path
from raydl.data import arrow, hugging_face
from raydl.data.chunked_tables import ChunkedTables
from raydl.errors import ArgumentError, DataError, describe
from raydl.formats import refining
from raydl.formats.base import LazyBlock, Format, Parsed
from raydl.formats.options import Fills, Options, choose_columns
from raydl.formats.parquet.file import Footer, ParquetFile
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span, parts_of
from raydl.storage.index_cache import Index, indexes
from raydl.storage.listing import File, Listing
from raydl.storage.threads import in_parallel

_ROWS_A_BLOCK = 8192
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetFormat(Format):
    """The footers give each column one type, unless `columns` states them all."""

    def __init__(self, files: Listing, options: Options, is_indexed: bool = False) -> None:
        files, partitions = _prune_partitions(files, options)
        _refuse_empty_files(files)
        super().__init__(files, options)
        self._unpack = not is_indexed
        wanted = options.columns
        stated = {name: kind for name, kind in (wanted or {}).items() if kind is not None}
        is_stated = wanted and stated == wanted and not is_indexed and options.filter is None
        footers = {} if is_stated else self._read_footers()
        self.groups = np.array(  # The file, number, rows and decoded bytes of each row group.
            [
                (file, group, rows, footer.decoded_bytes[group])
                for file, footer in footers.items()
                for group, rows in enumerate(footer.rows)
                if rows
            ]
        )
        stored = dict.fromkeys(name for footer in footers.values() for name in footer.schema.names)
        self._partitions = {name: own for name, own in partitions.items() if name not in stored}

        existing = [*stored, *self._partitions] if footers else list(wanted or ())
        self.names = choose_columns(wanted, existing, str(files))
        if wanted is None:
            self.names = [name for name in self.names if not _PANDAS_INDEX.fullmatch(name)]
        self._filtered = [name for name in existing if options.may_filter_on(name)]
        needed = [name for name in dict.fromkeys(self.names + self._filtered) if name in stored]
        schemas = {str(files[number]): footer.schema for number, footer in footers.items()}
        for schema in schemas.values():
            arrow.refuse_pickles(field for field in schema if field.name in needed)
        types, conflict = arrow.common_types(schemas, [n for n in needed if n not in stated])
        self.traits = replace(self.traits, conflict=conflict)
        self._types = {name: own.type for name, own in self._partitions.items()} | types | stated
        first = next(iter(schemas.values()), None)
        self.class_label = hugging_face.stored_class_label(first, self.names)

        with_nulls = set().union(*(footer.with_nulls for footer in footers.values()))
        with_nulls |= {(name,) for name, values in self._partitions.items() if values.null_count}
        fills = options.fill_null or {}
        self.nulls = arrow.Nulls({path for path in with_nulls if not _is_filled(path, fills)})
        if footers:
            refining.check_fills(options, self.names)
        if footers and options.filter is not None and not conflict:
            refining.matching(self._filter_schema().empty_table(), options)

    def arrow_types(self) -> dict[str, pa.DataType]:
        return {name: self._types[name] for name in self.names if name in self._types}

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[LazyBlock]:
        def cut(group: Callable[[], pa.Table], first_row: int, start: int) -> Parsed:
            table = group().slice(start, _ROWS_A_BLOCK)
            return Parsed(table, range(first_row + start, first_row + start + table.num_rows))

        opened, first_row = self.open(self.files[number], fetcher), 0
        candidates = self.candidates(opened, number)
        for group, rows in enumerate(opened.rows):
            table = cache(partial(self._stored, opened, number, group, self.names))
            for start in range(0, rows, _ROWS_A_BLOCK):
                # Blocks that are not read still count, so that cursors do not depend on pruning.
                yield partial(cut, table, first_row, start) if group in candidates else _no_rows
            first_row += rows

    def open(self, file: File, fetcher: Fetcher) -> ParquetFile:
        return ParquetFile(file, fetcher, self.options, self._unpack)

    def candidates(self, opened: ParquetFile, number: int) -> Collection[int]:
        """The row groups that the filter cannot rule out."""
        if self.options.filter is None:
            return range(len(opened.rows))
        known = pc.scalar(True)
        for name, values in self._partitions.items():
            value = values[number]
            known &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
        return opened.groups_that_may_match(self._filter_schema(), known)

    def count(self, opened: ParquetFile, number: int, group: int) -> int:
        """The rows that pass the filter."""
        table = self._stored(opened, number, group, self.names[: not self._filtered])
        return len(refining.matching(table, self.options))

    def read(self, opened: ParquetFile, number: int, group: int, names: list[str]) -> pa.Table:
        """Some columns of a row group of file `number`, as the options want them."""
        table = self._stored(opened, number, group, names)
        if self.options.filter is not None:
            table = table.take(pa.array(refining.matching(table, self.options), pa.int64()))
        fills = (self.options.fill_null or {}).items()
        own = {path: value for path, value in fills if {path, path.partition(".")[0]} & {*names}}
        return (
            refining.refine_table(table, Options(fill_null=own)).select(names)
            if own
            else table.select(names)
        )

    def _filter_schema(self) -> pa.Schema:
        return pa.schema(
            {
                name: self._types[name]
                for name in self._types
                if name in self._filtered or name in self._partitions
            }
        )

    def _stored(self, opened: ParquetFile, number: int, group: int, names: list[str]) -> pa.Table:
        """With the filter's columns too, and all in their common types."""
        names = list(dict.fromkeys(names + self._filtered))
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
            return arrow.cast(column, kind)
        except pa.ArrowException as error:
            raise DataError(
                f"Column {name!r} of {place} does not fit {kind}: {describe(error)}. State "
                "another type in columns=, or leave it out."
            ) from None

    def _read_footers(self) -> dict[int, Footer]:
        """Of the files that have rows."""

        def scan(file: File, fetcher: Fetcher) -> Index:
            return self.open(file, fetcher).footer().to_index()

        found = map(Footer.of_index, indexes(self.files, "parquet", scan))
        return {number: footer for number, footer in enumerate(found) if sum(footer.rows)}


class ParquetData(ChunkedTables):
    def __init__(self, files: Listing, options: Options) -> None:
        files.require_ranges()
        self._format = format = ParquetFormat(files, options, is_indexed=True)
        self.files, self._is_remote = format.files, files.store.is_remote
        self.class_label = format.class_label
        if format.traits.conflict:
            raise DataError(format.traits.conflict)
        self._groups = format.groups if options.filter is None else self._matching_groups()
        if not len(self._groups):
            passing = "" if options.filter is None else f" that pass {options.filter}"
            raise DataError(f"There are no rows in {files}{passing}.")
        decoded_bytes = int(self._groups[:, 3].sum())
        self.traits = replace(self.traits, is_fixed_by_files=True, decoded_bytes=decoded_bytes)
        super().__init__(self._groups[:, 2].tolist(), format.names, format.nulls)

    def __repr__(self) -> str:
        return f"Parquet({self.files}, {len(self):,} rows, {len(self._names)} columns)"

    def fingerprint(self) -> str:
        return f"Parquet({self.files.fingerprint()})"

    def content(self) -> str | None:
        chosen = self._format.options.filter
        return None if chosen is None else f"filter={chosen}"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return self._format.arrow_types()

    def listings(self) -> list[Listing]:
        return [self.files]

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return parts_of(self.files, self._groups[self._chunk_of(indices), 0])

    def file_of(self, index: int) -> str:
        return str(self.files[self._groups[self._chunk_of(np.array([index]))[0], 0]])

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        number, group = self._groups[chunk, :2].tolist()
        opened = context.remembered(
            (self._token, number), lambda: self._format.open(self.files[number], context.fetcher)
        )
        return self._format.read(opened, number, group, names)

    def _matching_groups(self) -> np.ndarray:
        """A source must know its length, so the filter's columns are read now."""
        format = self._format

        def of_file(number: int) -> list[tuple[int, ...]]:
            opened = format.open(self.files[number], fetcher)
            candidates = format.candidates(opened, number)
            own = format.groups[format.groups[:, 0] == number].tolist()
            return [
                (number, group, count, size * count // rows)
                for _, group, rows, size in own
                if group in candidates and (count := format.count(opened, number, group))
            ]

        with contextlib.closing(Fetcher()) as fetcher:
            numbers = sorted({row[0] for row in format.groups.tolist()})
            return np.array([g for own in in_parallel(of_file, numbers, "Filtering") for g in own])


def _refuse_empty_files(files: Listing) -> None:
    """Even a file without rows has a footer, so rows have been lost."""
    empty = [str(files[number]) for number in np.flatnonzero(files.sizes == 0).tolist()]
    if empty:
        raise DataError(
            f"These Parquet files have 0 bytes or are broken links: {arguments.listed(empty, 3)}. "
            "Writing or copying them has probably failed. Replace or delete them."
        )


def _no_rows() -> Parsed:
    return Parsed([], [])


def _is_filled(path: Path, fills: Fills) -> bool:
    return any(tree.dotted(path[:length]) in fills for length in range(1, len(path) + 1))


def _prune_partitions(files: Listing, options: Options) -> tuple[Listing, dict[str, pa.Array]]:
    """Where the folders' names alone answer the filter, the other files are never opened."""
    partitions = hive_partitions(files.folders)
    if options.filter is None or not partitions:
        return files, partitions
    try:
        kept = refining.matching(pa.table(partitions), options)
    except ArgumentError:  # It needs stored columns too.
        return files, partitions
    if not kept:
        raise DataError(f"There are no rows in {files} that pass {options.filter}.")
    return files.take(kept), {name: values.take(kept) for name, values in partitions.items()}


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
