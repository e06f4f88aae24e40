"""CSV as people save it: the columns' types, and cells as values of those."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from raydl.core import exact
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.data import arrow
from raydl.data.traits import Traits
from raydl.errors import DataError
from raydl.formats import refining
from raydl.formats.base import ROWS_A_BLOCK, Block, Format, Found, Parsed, Record, in_blocks
from raydl.formats.csv.layout import NULLS
from raydl.formats.csv.sheet import Sheet
from raydl.formats.opening import open_plain
from raydl.formats.options import Options, choose_columns
from raydl.formats.text import survey
from raydl.formats.text.lines import lines, require_utf8
from raydl.formats.text.skipping import skip_blocks
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy

# Postcodes, phone numbers and the like are not numbers.
_CODE = re.compile(r"(?m)^([+-]?0(\d+|[xX]\w+)|\+\d+)$")
_LONG = re.compile(r"-?\d{19,}")
_INTEGER = re.compile(r"[+-]?\d+")
_THOUSANDS = re.compile(r"-?\d{1,3}([,. '\u00a0\u202f]\d{3})+([.,]\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"(?m)^-?[1-9]\d{0,2}\.\d{3}$")
_DECIMAL_POINT = re.compile(r"-?\d*\.\d+([eE][+-]?\d+)?")


class _Column(NamedTuple):
    kind: pa.DataType
    is_stated: bool
    is_filled: bool


class CsvFormat(Format):
    """Types come from `columns`, or else from the first rows of the first file."""

    traits = Traits(row_noun="line", untyped_values=True)

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        file = files[int(np.argmax(files.sizes > 0))]
        with contextlib.closing(Fetcher(RetryPolicy(3))) as fetcher:
            sheet = Sheet(open_plain(file, fetcher), file, options)
            head = itertools.islice(sheet.records, ROWS_A_BLOCK)
            rows = [  # The start of a long cell shows its type.
                record._replace(raw=[cell[:1000] for cell in record.raw])
                for record in head
                if _fits(record.raw, sheet.names)
            ]
            sheet.close()
        existing = [name for name in sheet.names if name]
        if not (names := choose_columns(options.columns, existing, str(file))):
            raise DataError(f"{file} has no header.")
        refining.check_fills(options, names)
        names += [name for name in existing if name not in names and options.needs(name)]
        self._has_points = _shows_decimal_points([cell.strip() for row in rows for cell in row.raw])
        self._columns = {name: self._infer(sheet, name, rows) for name in names}

    def survey(self) -> list[Found]:
        return survey.examples(self, survey.first_blocks(self.files, self._stored_blocks))

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        return self._blocks_from(0, number, fetcher)

    def _blocks_from(self, start: int, number: int, fetcher: Fetcher) -> Iterator[Block]:
        file, options = self.files[number], self.options
        sheet = Sheet(open_plain(file, fetcher), file, options)
        if sheet.names:
            choose_columns(self._columns, sheet.names, str(file))
        records: Iterator[Record] = sheet.records
        grammar = sheet.grammar()
        if rest := skip_blocks(file, fetcher, options, grammar, start, sheet.first_line):
            records = grammar.records(lines(rest.plain, file, options, rest.line), rest.line)
            start -= rest.blocks
        return itertools.islice(in_blocks(records, partial(self._parse, sheet)), start, None)

    def _refine_row(self, row: Row) -> Row:
        """It has its types already."""
        names = self.options.columns and dict.fromkeys(self.options.columns)
        return refining.refine_row(row, Options(names, fill_null=self.options.fill_null))

    def _infer(self, sheet: Sheet, name: str, rows: list[Record]) -> _Column:
        stated, fill = (
            (self.options.columns or {}).get(name),
            (self.options.fill_null or {}).get(name),
        )
        if stated is not None:
            return _Column(stated, True, fill is not None)
        cells = [cell.strip() for cell in _cells(sheet, name, rows)]
        column = _Column(_type_of(sheet, name, rows, cells, fill), False, fill is not None)
        if pa.types.is_floating(column.kind):  # Said now, since every such row would be bad.
            for record, cell in zip(rows, cells, strict=True):
                if doubt := self._doubt(cell, column.kind, sheet.delimiter, cells):
                    raise DataError(f"{sheet.file}, line {record.number}: column {name!r} {doubt}.")
        return column

    def _parse(self, sheet: Sheet, records: list[Record]) -> Parsed:
        bad = {
            record.number: f"it has {len(record.raw)} cells, but the header has {len(sheet.names)}"
            for record in records
            if len(record.raw) != len(sheet.names) and not _fits(record.raw, sheet.names)
        }
        whole = [record for record in records if record.number not in bad]
        fractions: dict[int, dict[str, float]] = {}
        columns = {name: self._column(sheet, name, whole, bad, fractions) for name in self._columns}
        numbers = [record.number for record in records]
        if not (bad or fractions):
            return Parsed(pa.table(columns), numbers)
        # As rows, each value keeps a type of its own. A null that is to be filled stays one.
        nulls = arrow.Nulls(as_gaps=True)
        parsed = arrow.to_columns(pa.table(columns), nulls).rows()
        good = {r.number: dict(cast(dict, row)) for r, row in zip(whole, parsed, strict=True)}
        for name in self.options.fill_null or ():
            for row in np.flatnonzero(columns[name].is_null().to_numpy(zero_copy_only=False)):
                good[whole[row].number][name] = None
        for number, values in fractions.items():
            good[number] |= values
        rows = [Failure(DataError(f"line {n}: {bad[n]}")) if n in bad else good[n] for n in numbers]
        return Parsed(rows, numbers)

    def _column(
        self,
        sheet: Sheet,
        name: str,
        records: list[Record],
        bad: dict[int, str],
        fractions: dict[int, dict[str, float]],
    ) -> pa.Array:
        """A cell that does not fit is noted by its line, and a null stands in for it."""
        column, cells = self._columns[name], _cells(sheet, name, records)
        with contextlib.suppress(ValueError):
            return self._convert(cells, column, sheet.delimiter, cells)
        usable = list(cells)
        for row, (record, cell) in enumerate(zip(records, cells, strict=True)):
            try:
                self._convert([cell], column, sheet.delimiter, cells)
                continue
            except ValueError as error:
                usable[row], problem = "", str(error)
            if pa.types.is_integer(column.kind) and not _INTEGER.fullmatch(cell.strip()):
                with contextlib.suppress(ValueError):
                    wider = column._replace(kind=pa.float64())
                    (value,) = self._convert([cell], wider, sheet.delimiter, cells).to_pylist()
                    fractions.setdefault(record.number, {})[name] = value
                    continue
            bad.setdefault(record.number, f"column {name!r} {problem}")
        return self._convert(usable, column, sheet.delimiter, cells)

    def _convert(
        self, cells: list[str], column: _Column, delimiter: str, block: list[str]
    ) -> pa.Array:
        """Raises `ValueError` with the end of a sentence about the column."""
        try:
            require_utf8("".join(cells))
        except DataError:
            raise ValueError("holds text that is not UTF-8. Save the file as UTF-8") from None
        kind = column.kind
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            return pa.array([cell or None for cell in cells] if column.is_filled else cells, kind)
        cells = list(map(str.strip, cells))
        text = "\n".join(cells)
        if not column.is_stated and (code := _CODE.search(text)):
            raise ValueError(
                f"holds {code[0]!r:.40}, which is no plain number; columns= can state its type"
            )
        try:
            array = _cast(cells, kind, delimiter)
        except pa.ArrowException:
            raise ValueError(
                f"holds {cells[0]!r:.40}, not {kind}; columns= can state another type"
            ) from None
        if pa.types.is_floating(kind):
            doubtful = exact.is_large(array.to_numpy(zero_copy_only=False)).any()
            if doubtful or (
                delimiter == ";" and not column.is_stated and _MAY_BE_THOUSANDS.search(text)
            ):
                context = None if column.is_stated else block
                for doubt in filter(
                    None, (self._doubt(c, kind, delimiter, context) for c in cells)
                ):
                    raise ValueError(doubt)
        return array

    def _doubt(
        self, cell: str, kind: pa.DataType, delimiter: str, others: list[str] | None
    ) -> str | None:
        """Why a float may not be what the cell means."""
        if _INTEGER.fullmatch(cell) and int(cell) != kind.to_pandas_dtype()(cell).item():
            return (
                f"holds {cell:.40}, which {kind} would round. If that type is due to gaps, use "
                "fill_null=; or state another in columns="
            )
        if others is None or delimiter != ";" or not _MAY_BE_THOUSANDS.fullmatch(cell):
            return None
        has_points = self._has_points or _shows_decimal_points(list(map(str.strip, others)))
        if has_points and not any("," in other for other in others):
            return None
        return (
            f"holds {cell!r}. Between semicolons, is the point a thousands mark? If so, remove it. "
            "If it is a decimal point, state the column's type in columns="
        )


def _cells(sheet: Sheet, name: str, records: list[Record]) -> list[str]:
    number = sheet.names.index(name)
    cells = [record.raw[number] for record in records]
    return [cell.lstrip(" ") for cell in cells] if any(sheet.spaced[number : number + 1]) else cells


def _type_of(
    sheet: Sheet, name: str, rows: list[Record], cells: list[str], fill: object
) -> pa.DataType:
    values = [cell for cell in cells if cell not in NULLS]
    has_gaps = len(values) < len(cells) and fill is None
    if not values and isinstance(fill, int | float):
        return pa.scalar(fill).type
    if not values or any(_CODE.fullmatch(value) or _LONG.fullmatch(value) for value in values):
        return pa.large_string()
    if {value.lower() for value in values} <= {"true", "false"}:
        return pa.large_string() if has_gaps else pa.bool_()
    words = {value for value in set(values) if not _reads_as(value, pa.float64(), sheet.delimiter)}
    odd = [row for row, cell in zip(rows, cells, strict=True) if cell in words]
    is_second_header = odd == rows[:1] and len(values) > 2
    if is_second_header or (words and all(map(_THOUSANDS.fullmatch, words))):
        (first,) = _cells(sheet, name, odd[:1])
        raise DataError(
            f"{sheet.file}, line {odd[0].number}: column {name!r} holds {first!r}, "
            "which may be a header or have thousands separators. Mend it, or state the "
            "column's type in columns=."
        )
    if 2 * len(odd) >= len(values):  # Fewer words among numbers are malformed rows.
        return pa.large_string()
    is_whole = all(_reads_as(cell, pa.int64(), sheet.delimiter) for cell in set(values) - words)
    return pa.int64() if is_whole and not has_gaps and not isinstance(fill, float) else pa.float64()


def _reads_as(cell: str, kind: pa.DataType, delimiter: str) -> bool:
    try:
        _cast([cell], kind, delimiter)
    except ValueError:
        return False
    return True


def _cast(cells: Sequence[str], kind: pa.DataType, delimiter: str) -> pa.Array:
    values = [None if cell in NULLS else cell for cell in cells]
    if delimiter == ";":  # Where semicolons part the cells, commas are decimal points.
        values = [cell and cell.replace(",", ".") for cell in values]
    return pa.array(values, pa.string()).cast(kind)


def _shows_decimal_points(cells: list[str]) -> bool:
    return any(_DECIMAL_POINT.fullmatch(c) and not _MAY_BE_THOUSANDS.fullmatch(c) for c in cells)


def _fits(cells: list[str], names: list[str]) -> bool:
    """Spreadsheets may add empty cells at the end of a row, or of the header."""
    return not any(names[len(cells) :]) and not "".join(cells[len(names) :]).strip()
