"""Reads CSV files block by block. A cell that does not fit makes only its own row a bad one."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.data import arrow
from raydl.data.traits import Traits
from raydl.errors import DataError
from raydl.formats import refining
from raydl.formats.base import (
    BYTES_A_BLOCK,
    ROWS_A_BLOCK,
    Format,
    Found,
    LazyBlock,
    Parsed,
    Record,
    in_blocks,
)
from raydl.formats.csv.cells import INTEGER, Column, Misfit, shows_decimal_points
from raydl.formats.csv.inference import infer
from raydl.formats.csv.sheet import Sheet
from raydl.formats.opening import open_plain
from raydl.formats.options import Options, choose_columns
from raydl.formats.text import survey
from raydl.formats.text.lines import lines
from raydl.formats.text.skipping import skip_blocks
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy

_CHARACTERS_FOR_A_TYPE = 1000  # The start of a long cell shows its type.


class CsvFormat(Format):
    """Types come from `columns`, or else from the first rows of the first file."""

    traits = Traits(row_noun="line", untyped_values=True)

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        file = files[int(np.argmax(files.sizes > 0))]
        with contextlib.closing(Fetcher(RetryPolicy(3))) as fetcher:
            sheet = Sheet(open_plain(file, fetcher), file, options)
            rows = [
                record._replace(raw=[cell[:_CHARACTERS_FOR_A_TYPE] for cell in record.raw])
                for record in itertools.islice(sheet.records, ROWS_A_BLOCK)
                if sheet.fits(record.raw)
            ]
            sheet.close()
        existing = [name for name in sheet.names if name]
        if not (names := choose_columns(options.columns, existing, str(file))):
            raise DataError(f"{file} has no header.")
        refining.check_fills(options, names)
        names += [name for name in existing if name not in names and options.needs(name)]

        has_points = shows_decimal_points([cell for row in rows for cell in row.raw])
        self._columns: dict[str, Column] = {}
        for name in names:
            fill = (options.fill_null or {}).get(name)
            if (kind := options.stated_types.get(name)) is None:
                self._columns[name] = infer(sheet, name, rows, fill, has_points=has_points)
            else:
                self._columns[name] = Column(kind, True, fill is not None, has_points)

    def survey(self) -> list[Found]:
        return survey.examples(self, survey.first_blocks(self))

    def held_bytes(self) -> int:
        return min(int(self.files.sizes.max()), BYTES_A_BLOCK)

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        file = self.files[number]
        sheet = Sheet(open_plain(file, fetcher), file, self.options)
        if sheet.names:
            choose_columns(self._columns, sheet.names, str(file))
        records: Iterator[Record] = sheet.records
        grammar = sheet.grammar()
        if rest := skip_blocks(file, fetcher, self.options, grammar, start, sheet.first_line):
            records = grammar.records(lines(rest.plain, file, self.options, rest.line), rest.line)
            start -= rest.blocks
        return itertools.islice(in_blocks(records, partial(self._parse, sheet)), start, None)

    def _refine_row(self, row: Row) -> Row:
        """Only selects and fills, since parsing has given the values their types."""
        names = self.options.columns and dict.fromkeys(self.options.columns)
        return refining.refine_row(row, Options(names, fill_null=self.options.fill_null))

    def _parse(self, sheet: Sheet, records: list[Record]) -> Parsed:
        block = _Block(sheet, records)
        table = pa.table({name: block.convert(name, each) for name, each in self._columns.items()})
        numbers = [record.number for record in records]
        if not (block.problems or block.fractions):
            return Parsed(table, numbers)
        return Parsed(block.as_rows(table, numbers, self.options), numbers)


class _Block:
    """Converts one block's columns, and notes by line whatever does not fit them."""

    def __init__(self, sheet: Sheet, records: list[Record]) -> None:
        width = len(sheet.names)
        self.problems = {
            record.number: f"it has {len(record.raw)} cells, but the header has {width}"
            for record in records
            if len(record.raw) != width and not sheet.fits(record.raw)
        }
        self.fractions: dict[int, dict[str, float]] = defaultdict(dict)  # Among integers.
        self._sheet = sheet
        self._records = [record for record in records if record.number not in self.problems]

    def convert(self, name: str, column: Column) -> pa.Array:
        """A null stands in for each cell that does not fit."""
        cells = self._sheet.cells_of(name, self._records)
        convert = partial(Column.convert, delimiter=self._sheet.delimiter, block=cells)
        usable = list(cells)

        def search(start: int, stop: int) -> pa.Array | None:
            """Halves a range of cells until it has found each misfit."""
            try:
                return convert(column, cells[start:stop])
            except Misfit as misfit:
                problem = f"column {name!r} {misfit}"
            if stop - start > 1:
                search(start, (start + stop) // 2)
                search((start + stop) // 2, stop)
                return None
            usable[start] = ""
            line = self._records[start].number
            if pa.types.is_integer(column.kind) and not INTEGER.fullmatch(cells[start].strip()):
                with contextlib.suppress(Misfit):
                    as_float = convert(replace(column, kind=pa.float64()), cells[start:stop])
                    self.fractions[line][name] = as_float[0].as_py()
                    return None
            self.problems.setdefault(line, problem)
            return None

        values = search(0, len(cells))
        return convert(column, usable) if values is None else values

    def as_rows(self, table: pa.Table, numbers: list[int], options: Options) -> list[Row]:
        """As rows, each value keeps a type of its own. A null that is to be filled stays one."""
        converted = arrow.to_columns(table, arrow.Nulls(as_gaps=True)).rows()
        rows = [dict(row) for row in converted if isinstance(row, dict)]
        for name in options.fill_null or ():
            for place in np.flatnonzero(table[name].is_null()):
                rows[place][name] = None
        by_line: dict[int, Row] = {}
        for record, row in zip(self._records, rows, strict=True):
            by_line[record.number] = row | self.fractions.get(record.number, {})
        for line, problem in self.problems.items():
            by_line[line] = Failure(DataError(f"line {line}: {problem}"))
        return [by_line[line] for line in numbers]
