"""Holds all rows of some text files, as a stream of them would parse them."""

import copy
import pickle
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from raydl.core.columns import Columns, Row, names_in
from raydl.core.variety import Picker, Variety
from raydl.data import arrow, origins
from raydl.data.base import IndexedData, column_holding, require_columns
from raydl.data.origins import Origin
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, DataError
from raydl.formats.base import BY_OFFSET, Format, Found
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import Listing

TEXT_FORMATS = ("jsonl", "json", "csv", "text")
_ROWS_A_TRAIT = 2


class TextRows(IndexedData):
    """Rows that fit one schema, as those of a clean CSV file do, are an Arrow table.

    Any others are pickled one by one. They then take little memory, and each read makes new
    objects, which a transform may change.
    """

    def __init__(self, format: Format, max_bytes: int) -> None:
        self.files = format.files
        self._options = format.options
        self._types = format.arrow_types()
        format.survey()  # It refuses a misspelt column.
        blocks = _Blocks(format)
        file_numbers = []
        numbers = []
        for found in _found_in(format):
            blocks.add(found.parsed.rows)
            file_numbers.append(np.full(len(found.parsed.numbers), found.file, np.int32))
            numbers.append(found.parsed.numbers_as_array())
            if blocks.size > max_bytes:
                raise ArgumentError(
                    f"The rows of {self.files} take more memory than max_bytes={max_bytes:,}. "
                    "Read them with sources.Stream, choose fewer columns, or raise that limit."
                )
        if not numbers:
            raise DataError(f"There are no rows in {self.files}.")
        self._file_numbers = np.concatenate(file_numbers)
        first_number = int(format.traits.row_noun == "line")
        self._rows_in_file = np.concatenate(numbers) - first_number

        self._table: pa.Table | None = None
        self.traits = Traits(is_fixed_by_files=True)
        if blocks.are_tables():
            self._table = pa.concat_tables(blocks.tables).combine_chunks()
            self._names = self._table.column_names
            self._nulls = arrow.Nulls(arrow.null_paths(self._table))
        else:
            blocks.pickle_tables()
            self._pickles = pa.concat_arrays(blocks.pickles)
            self._names = list(blocks.names)
            self.traits = blocks.traits()

    def __len__(self) -> int:
        return len(self._file_numbers)

    def __repr__(self) -> str:
        return f"Table({self.files}, {len(self):,} rows, {len(self._names)} columns)"

    def fingerprint(self) -> str:
        return f"Table({self.files.fingerprint()})"

    def content(self) -> str:
        return f"{len(self)} rows, {self._options.describe()}"

    def listings(self) -> list[Listing]:
        return [self.files]

    def local_paths(self) -> list[str]:
        return []  # The rows travel to the readers.

    def arrow_types(self) -> dict[str, pa.DataType]:
        return self._types

    def file_of(self, index: int) -> str:
        return str(self.files[int(self._file_numbers[index])])

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        return origins.in_files(self.files, self._file_numbers[ids], self._rows_in_file[ids])

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        files = origins.files_named(self.files, wanted)
        places = files * BY_OFFSET + origins.rows_of(wanted, BY_OFFSET)
        own = self._file_numbers.astype(np.int64) * BY_OFFSET + self._rows_in_file
        return np.flatnonzero(np.isin(own, places))

    def whole_columns(self, names: list[str]) -> pa.Table:
        require_columns(names, self._names)
        if self._table is not None:
            return self._table.select(names)
        values: dict[str, list[object]] = {name: [] for name in names}
        for stored in self._pickles:
            row = self._row(stored.as_py())
            for name, column in values.items():
                value = row[name] if isinstance(row, dict) else None
                is_gap = isinstance(value, float) and np.isnan(value)  # An empty cell of a CSV.
                column.append(None if is_gap else value)
        return arrow.table_of(values)

    def stored_column(self, name: str) -> np.ndarray | None:
        top = column_holding(name, self._names)
        if self._table is None:
            return None
        return arrow.one_column(arrow.to_columns(self._table.select([top]), self._nulls), name)

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData | None:
        if self._table is None:
            return None
        view = copy.copy(self)
        vars(view).update(_table=arrow.without(self._table, unwanted))
        return view

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if self._table is not None:
            return arrow.take(self._table, indices, self._nulls, context.buffers_for_reads)
        return Columns.of_rows(list(map(self._row, self._pickles.take(indices).to_pylist())))

    def _row(self, stored: bytes) -> Row:
        row = pickle.loads(stored)
        if isinstance(row, dict):
            return dict.fromkeys(self._names) | row
        return row


class _Blocks:
    """Collects parsed blocks, and notes how their rows differ."""

    def __init__(self, format: Format) -> None:
        self.tables: list[pa.Table] = []  # Those since the last block that is pickled.
        self.pickles: list[pa.Array] = []
        self.names: dict[str, None] = {}
        self.size = 0
        self._format = format
        self._picker = Picker(_ROWS_A_TRAIT)
        self._varied: list[dict[str, object]] = []

    def add(self, rows: pa.Table | list[Row]) -> None:
        if isinstance(rows, pa.Table):
            self.tables.append(rows)
            self.size += rows.nbytes
        else:
            self.pickle_tables()
            self._pickle(rows)

    def are_tables(self) -> bool:
        schemas = [table.schema for table in self.tables]
        return not self.pickles and schemas.count(schemas[0]) == len(schemas)

    def pickle_tables(self) -> None:
        for table in self.tables:
            self.size -= table.nbytes
            self._pickle(arrow.to_columns(table, self._format.nulls).rows())
        self.tables = []

    def traits(self) -> Traits:
        varied = tuple(self.names | row for row in self._varied)
        variety = Variety.of(varied)
        return replace(
            self._format.traits,
            row_noun=Traits.row_noun,
            is_fixed_by_files=True,
            varied_rows=() if variety.is_uniform else varied,
            integer_fields=tuple(name for name in self.names if (name,) in variety.integers),
        )

    def _pickle(self, rows: list[Row]) -> None:
        plain = [dict(row) if isinstance(row, dict) else row for row in rows]
        records = [row for row in plain if isinstance(row, dict)]
        self.names |= dict.fromkeys(names_in(records))
        self._varied += filter(self._picker.accepts, records)
        self.pickles.append(pa.array(map(pickle.dumps, plain), pa.large_binary()))
        self.size += self.pickles[-1].nbytes


def _found_in(format: Format) -> Iterator[Found]:
    with closing(Fetcher()) as fetcher:
        for file in range(len(format.files)):
            for parse in format.blocks(file, fetcher):
                yield Found(file, parse())
