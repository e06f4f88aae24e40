"""Gives Parquet files one schema, for indexed reading and for streams."""

import itertools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import arguments
from raydl.data import arrow, hugging_face
from raydl.errors import DataError
from raydl.formats import refining
from raydl.formats.base import Format, LazyBlock, Parsed
from raydl.formats.options import Options, choose_columns
from raydl.formats.parquet.file import Footer, ParquetFile
from raydl.formats.parquet.partitions import prune_partitions
from raydl.formats.typed_columns import cast_column
from raydl.storage.fetcher import Fetcher
from raydl.storage.index_cache import Index, indexes
from raydl.storage.listing import File, Listing

_ROWS_A_BLOCK = 8192
_ALL_GROUPS = range(1 << 31)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
# A record for each row group. `number` is its place in its file.
ROW_GROUP = np.dtype([(name, np.int64) for name in ("file", "number", "rows", "decoded_bytes")])


class _Group(NamedTuple):
    """A decoded row group."""

    table: pa.Table
    kept: np.ndarray | None  # The rows that pass the filter, if there is one.


class ParquetFormat(Format):
    """The footers give each column one type, unless `columns` states them all."""

    def __init__(
        self,
        files: Listing,
        options: Options,
        is_indexed: bool = False,
        partitions: dict[str, pa.Array] | None = None,
    ) -> None:
        """`partitions` has columns with a value for each file. By default, folders name them."""
        files, partitions = prune_partitions(files, options, partitions)
        _refuse_empty_files(files)
        super().__init__(files, options)
        self._unpack = not is_indexed
        has_all_types = bool(options.columns) and options.stated_types == options.columns
        needs_footers = is_indexed or options.filter is not None or not has_all_types
        footers = self._read_footers() if needs_footers else {}
        self.groups = _row_groups(footers)

        stored = dict.fromkeys(name for footer in footers.values() for name in footer.schema.names)
        self._partitions = {name: own for name, own in partitions.items() if name not in stored}
        existing = [*stored, *self._partitions] if footers else list(options.columns or ())
        self.names = choose_columns(options.columns, existing, str(files))
        if options.columns is None:
            self.names = [name for name in self.names if not _PANDAS_INDEX.fullmatch(name)]
        self._filtered = [name for name in existing if options.may_filter_on(name)]

        needed = [name for name in dict.fromkeys(self.names + self._filtered) if name in stored]
        self._types, conflict = self._common_types(footers, needed)
        self.traits = replace(self.traits, conflict=conflict)
        self.nulls = self._nulls_in(footers)
        kinds = self.arrow_types()
        are_numbers = len(kinds) == len(self.names) and arrow.is_numeric(pa.schema(kinds))
        self._are_plain_numbers = are_numbers and not (conflict or options.fill_null)
        first_schema = next((footer.schema for footer in footers.values()), None)
        self.class_label = hugging_face.stored_class_label(first_schema, self.names)
        if footers:
            refining.check_fills(options, self.names)
        if footers and options.filter is not None and not conflict:
            refining.matching(self._filter_schema().empty_table(), options)  # Raises if unfit.

    def arrow_types(self) -> dict[str, pa.DataType]:
        return {name: self._types[name] for name in self.names if name in self._types}

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        return itertools.islice(self._stored_within(number, _ALL_GROUPS, fetcher), start, None)

    def held_bytes(self) -> int:
        """Without the footers, a file may be one row group."""
        sizes = self.groups["decoded_bytes"] if len(self.groups) else self.files.sizes
        return int(sizes.max())

    def has_only_numbers(self) -> bool:
        return self._are_plain_numbers

    def grains(self) -> np.ndarray:
        grains = super().grains()
        np.maximum.at(grains, self.groups["file"], self.groups["number"] + 1)
        return grains

    def filtered(self, parsed: Parsed) -> Parsed:
        """The filter has run on the whole row group, since each run has a high fixed cost."""
        return parsed

    def typed(self, parsed: Parsed) -> Parsed:
        """Numbers have their types since they were read."""
        if isinstance(parsed.rows, list) or not self._are_plain_numbers:
            return super().typed(parsed)
        if parsed.rows.num_columns == len(self.names):
            return parsed
        return parsed._replace(rows=parsed.rows.select(self.names))

    def open(self, file: File, fetcher: Fetcher) -> ParquetFile:
        return ParquetFile(file, fetcher, self.options, self._unpack)

    def drops_rows(self, number: int) -> bool:
        """Tells whether some stored rows of a file may be left out."""
        return self.options.filter is not None

    def candidates(self, opened: ParquetFile, number: int) -> Collection[int]:
        """Returns the row groups that the filter cannot rule out."""
        if self.options.filter is None:
            return range(len(opened.rows))
        known = pc.scalar(True)
        for name, values in self._partitions.items():
            value = values[number]
            known &= pc.field(name) == value if value.is_valid else pc.field(name).is_null()
        return opened.groups_that_may_match(self._filter_schema(), known)

    def count(self, opened: ParquetFile, number: int, group: int) -> int:
        """Counts the rows of a row group that pass the filter."""
        return len(self.matching(opened, number, group))

    def matching(self, opened: ParquetFile, number: int, group: int) -> np.ndarray:
        """Returns the rows of a row group that pass the filter."""
        # A filter that names no column still needs one, or the table would have no rows.
        names = [] if self._filtered else self.names[:1]
        return self._kept(self._stored(opened, number, group, names), opened, number, group)

    def read(self, opened: ParquetFile, number: int, group: int, names: list[str]) -> pa.Table:
        """Reads some columns of a row group of file `number`, as the options want them."""
        table = self._stored(opened, number, group, names)
        if self.drops_rows(number):
            table = table.take(self._kept(table, opened, number, group))
        return refining.filled(table.select(names), self.options)

    def _kept(self, table: pa.Table, opened: ParquetFile, number: int, group: int) -> np.ndarray:
        if self.options.filter is None:
            return np.arange(table.num_rows)
        return refining.matching(table, self.options)

    def _columns_in(self, opened: ParquetFile, group: int, names: list[str]) -> dict[str, pa.Array]:
        table = opened.read(group, names)
        return dict(zip(table.column_names, table.columns, strict=True))

    def _stored_within(self, number: int, grains: range, fetcher: Fetcher) -> Iterator[LazyBlock]:
        opened = self.open(self.files[number], fetcher)
        candidates = self.candidates(opened, number)
        first_row = sum(opened.rows[: grains.start])
        for group, rows in enumerate(opened.rows[grains.start : grains.stop], grains.start):
            read_group = cache(partial(self._read_group, opened, number, group))
            for start in range(0, rows, _ROWS_A_BLOCK):
                if group in candidates:
                    yield partial(_block_of, read_group, first_row, start)
                else:
                    yield _no_rows  # It still counts, so that cursors do not depend on pruning.
            first_row += rows

    def _read_group(self, opened: ParquetFile, number: int, group: int) -> _Group:
        table = self._stored(opened, number, group, self.names)
        if self.options.filter is None:
            return _Group(table, kept=None)
        return _Group(table, refining.matching(table, self.options))

    def _common_types(
        self, footers: dict[int, Footer], names: list[str]
    ) -> tuple[dict[str, pa.DataType], str | None]:
        """Returns each column's type, and how the files disagree if they do."""
        schemas = {str(self.files[number]): footer.schema for number, footer in footers.items()}
        for schema in schemas.values():
            arrow.refuse_pickles(field for field in schema if field.name in names)
        stated = self.options.stated_types
        found, conflict = arrow.common_types(schemas, [n for n in names if n not in stated])
        of_partitions = {name: values.type for name, values in self._partitions.items()}
        return of_partitions | found | stated, conflict

    def _nulls_in(self, footers: dict[int, Footer]) -> arrow.Nulls:
        paths = {path for footer in footers.values() for path in footer.with_nulls}
        paths |= {(name,) for name, values in self._partitions.items() if values.null_count}
        return refining.unfilled(paths, self.options)

    def _filter_schema(self) -> pa.Schema:
        wanted = {*self._filtered, *self._partitions}
        return pa.schema({name: kind for name, kind in self._types.items() if name in wanted})

    def _stored(self, opened: ParquetFile, number: int, group: int, names: list[str]) -> pa.Table:
        """Reads these columns and those of the filter, all in their common types."""
        names = list(dict.fromkeys(names + self._filtered))
        place = str(self.files[number])
        found = {
            name: pa.repeat(values[number], opened.rows[group])
            for name, values in self._partitions.items()
            if name in names
        }
        found.update(self._columns_in(opened, group, names))
        if self.options.columns:
            choose_columns(names, list(found), place)
        return pa.table({n: self._cast(n, found[n], place) for n in names if n in found})

    def _cast(self, name: str, column: pa.ChunkedArray, place: str) -> pa.ChunkedArray:
        kind = self._types.get(name) or arrow.plain_type(column.type)
        return cast_column(name, column, kind, place)

    def _read_footers(self) -> dict[int, Footer]:
        """Returns the footers of the files that have rows, by file number."""

        def scan(file: File, fetcher: Fetcher) -> Index:
            return self.open(file, fetcher).footer().to_index()

        found = map(Footer.of_index, indexes(self.files, "parquet", scan))
        return {number: footer for number, footer in enumerate(found) if sum(footer.rows)}


def _refuse_empty_files(files: Listing) -> None:
    """Even a file without rows has a footer, so rows have been lost."""
    empty = [str(files[number]) for number in np.flatnonzero(files.sizes == 0).tolist()]
    if empty:
        raise DataError(
            f"These Parquet files have 0 bytes or are broken links: {arguments.listed(empty, 3)}. "
            "Writing or copying them has probably failed. Replace or delete them."
        )


def _row_groups(footers: dict[int, Footer]) -> np.ndarray:
    groups = [
        (file, number, rows, footer.decoded_bytes[number])
        for file, footer in footers.items()
        for number, rows in enumerate(footer.rows)
        if rows
    ]
    return np.array(groups, ROW_GROUP)


def _block_of(read_group: Callable[[], _Group], first_row: int, start: int) -> Parsed:
    table, kept = read_group()
    stop = min(start + _ROWS_A_BLOCK, table.num_rows)
    if kept is None:
        return Parsed(table.slice(start, stop - start), range(first_row + start, first_row + stop))
    rows = kept[slice(*np.searchsorted(kept, [start, stop]))]
    block = pc.take(table.slice(start, stop - start), rows - start, boundscheck=False)
    return Parsed(block, first_row + rows)


def _no_rows() -> Parsed:
    return Parsed([], [])
