"""CSV as people save it. Python's parser is used because it knows the line of every row."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.core.failure import Failure
from raydl.errors import DataError, warn
from raydl.formats import arrow
from raydl.formats.blocks import (
    ROWS_A_BLOCK,
    Block,
    Format,
    Options,
    Parsed,
    Record,
    choose_columns,
    in_blocks,
)
from raydl.formats.opening import open_plain
from raydl.formats.text import lines, require_utf8
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing
from raydl.storage.retries import RetryPolicy

_LINES_SNIFFED = 60
_NULLS = {"", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N"}
_CODE = re.compile(r"[+-]?0\d+|\+\d+|-?\d{19,}")  # Postcodes and the like are not numbers.
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")
_THOUSANDS = re.compile(r"-?\d{1,3}([,. '\u00a0\u202f]\d{3})+([.,]\d+)?")


class CsvFormat(Format):
    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        with contextlib.closing(Fetcher(RetryPolicy(3))) as fetcher:
            self._types = _column_types(files[int(np.argmax(files.sizes > 0))], fetcher, options)

    def blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        file = self.files[number]
        sheet = _Sheet(open_plain(file, fetcher), file, self.options)
        if sheet.names:
            choose_columns(self._types, sheet.names, str(file))
        return in_blocks(sheet.records, partial(_parse, sheet, self._types))


class _Sheet:
    """A file's header, and the records below it."""

    def __init__(self, plain: Any, file: File, options: Options) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
        text = lines(plain, file, options)
        head = list(itertools.islice(text, _LINES_SNIFFED))
        self.file = file
        self.delimiter, width = _sniff(head)
        self.records = self._records(itertools.chain(head, text))
        self.names: list[str] = []
        for titles, record in enumerate(self.records):
            cells = [cell.strip() for cell in record.raw]
            # A title is narrower than the table, even where it is padded with delimiters.
            named = sum(map(bool, cells)) + (not cells[0])  # pandas leaves its index unnamed.
            if named >= min(width, 2) and 2 * named >= width and len(cells) >= width:
                self.names = self._checked(cells, record.number, titles > 0)
                break

    def _records(self, text: Iterable[str]) -> Iterator[Record]:
        reader, line = (
            csv.reader(text, delimiter=self.delimiter, strict=True, skipinitialspace=True),
            1,
        )
        try:
            for cells in reader:
                if size := len("".join(cells).strip()):
                    yield Record(line, size, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{self.file}: the quotes from line {line} on do not pair up ({error})."
            ) from None

    def _checked(self, names: list[str], line: int, below_title: bool) -> list[str]:
        try:
            require_utf8("".join(names))
        except DataError as error:
            raise DataError(f"{self.file}, line {line}: {error}.") from None
        named = [name for name in names if name]
        if len(set(named)) < len(named):
            raise DataError(
                f"{self.file}: the header on line {line} repeats a name: {arguments.listed(names)}."
            )
        numbers = [name for name in named if _NUMBER.fullmatch(name)]
        counted = numbers == list(map(str, range(len(numbers))))  # As pandas names columns.
        if not counted and (numbers == named or below_title):
            raise DataError(
                f"{self.file} has no header as wide as its rows: line {line} holds numbers."
            )
        return names


def _sniff(head: list[str]) -> tuple[str, int]:
    """The delimiter that gives the most rows one width, and that width."""

    def fit(delimiter: str) -> tuple[int, int]:
        rows = [cells for cells in csv.reader(head, delimiter=delimiter) if "".join(cells).strip()]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        return (
            (count, width)
            if 2 * count > len(rows) or (count > 1 and len(rows[-1]) == width)
            else (0, 1)
        )

    # Commas come last: they also stand in decimals and in prose.
    delimiter = max("\t;|,", key=lambda each: fit(each)[0])
    if not fit(delimiter)[0]:
        return ",", 1
    # Delimiters at the ends of rows make no further column.
    rows = (
        cells for cells in csv.reader(head, delimiter=delimiter) if len(cells) == fit(delimiter)[1]
    )
    return delimiter, max(
        n for cells in rows for n, cell in enumerate(["x", *cells]) if cell.strip()
    )


def _column_types(file: File, fetcher: Fetcher, options: Options) -> dict[str, Any]:
    """Those that the user stated, and for the rest what the first rows show."""
    sheet = _Sheet(open_plain(file, fetcher), file, options)
    stated = options.columns or {}
    names = choose_columns(options.columns, [name for name in sheet.names if name], str(file))
    rows = [r for r in itertools.islice(sheet.records, ROWS_A_BLOCK) if _fits(r.raw, sheet.names)]
    if not names:
        raise DataError(f"{file} has no header.")
    return {name: stated.get(name) or _infer(sheet, name, rows) for name in names}


def _infer(sheet: _Sheet, name: str, rows: list[Record]) -> Any:
    column = sheet.names.index(name)
    cells = [row.raw[column].strip() for row in rows]
    values = [cell for cell in cells if cell not in _NULLS]
    if not values or any(map(_CODE.fullmatch, values)):
        return pa.large_string()
    if {value.lower() for value in values} <= {"true", "false"}:
        return pa.bool_() if len(values) == len(cells) else pa.large_string()
    words = {value for value in set(values) if not _reads_as(value, pa.float64(), sheet.delimiter)}
    odd = [row for row, cell in zip(rows, cells, strict=True) if cell in words]
    is_second_header = odd == rows[:1] and len(values) > 2
    if is_second_header or (words and all(map(_THOUSANDS.fullmatch, words))):
        raise DataError(
            f"{sheet.file}, line {odd[0].number}: column {name!r} holds {odd[0].raw[column]!r}, "
            "which may be a header or have thousands separators. Mend it, or state the "
            "column's type in columns=."
        )
    if 2 * len(odd) >= len(values):  # Fewer words among numbers are malformed rows.
        return pa.large_string()
    whole = all(_reads_as(cell, pa.int64(), sheet.delimiter) for cell in set(cells) - words)
    return pa.int64() if whole else pa.float64()


def _reads_as(cell: str, kind: Any, delimiter: str) -> bool:
    try:
        _convert([cell], kind, delimiter)
    except (ValueError, DataError):
        return False
    return True


def _convert(cells: Sequence[str], kind: Any, delimiter: str) -> Any:
    require_utf8("".join(cells))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pa.array(cells, kind)
    stripped = [None if cell in _NULLS else cell for cell in map(str.strip, cells)]
    if delimiter == ";":  # Where semicolons part the cells, commas are decimal points.
        stripped = [cell and cell.replace(",", ".") for cell in stripped]
    array = pa.array(stripped, pa.string()).cast(kind)
    if array.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        raise ValueError("it is empty")
    return array


def _fits(cells: list[str], names: list[str]) -> bool:
    """Spreadsheets may add empty cells at the end of a row, or of the header."""
    return not any(names[len(cells) :]) and not "".join(cells[len(names) :]).strip()


def _parse(sheet: _Sheet, types: dict[str, Any], records: list[Record]) -> Parsed:
    bad = {
        record.number: f"it has {len(record.raw)} cells, but the header has {len(sheet.names)}"
        for record in records
        if len(record.raw) != len(sheet.names) and not _fits(record.raw, sheet.names)
    }
    whole = [record for record in records if record.number not in bad]
    columns = {name: _column(sheet, name, kind, whole, bad) for name, kind in types.items()}
    numbers = [record.number for record in records]
    if not bad:
        return Parsed(pa.table(columns), numbers)
    good = dict(
        zip(
            (r.number for r in whole),
            arrow.to_columns(pa.table(columns), arrow.Nulls()).rows(),
            strict=True,
        )
    )
    return Parsed(
        [Failure(DataError(f"line {n}: {bad[n]}")) if n in bad else good[n] for n in numbers],
        numbers,
    )


def _column(sheet: _Sheet, name: str, kind: Any, records: list[Record], bad: dict[int, str]) -> Any:
    """A cell that does not fit makes its line a bad one, and a placeholder stands in for it."""
    column = sheet.names.index(name)
    cells = [record.raw[column] for record in records]
    with contextlib.suppress(ValueError, DataError):
        return _convert(cells, kind, sheet.delimiter)
    misfits = [row for row, cell in enumerate(cells) if not _reads_as(cell, kind, sheet.delimiter)]
    if pa.types.is_integer(kind):
        fractions = [row for row in misfits if _reads_as(cells[row], pa.float64(), sheet.delimiter)]
        if fractions:
            warn(
                f"{sheet.file}, line {records[fractions[0]].number}: column {name!r} began as "
                f"integers, but holds {cells[fractions[0]]!r}. Batches near it have floats; "
                "columns= with pyarrow.float64() would keep one dtype."
            )
            return _column(sheet, name, pa.float64(), records, bad)
    for row in misfits:
        problem = f"{cells[row]!r:.40}, not {kind}; columns= can state another type"
        if pa.types.is_large_string(kind) or pa.types.is_string(kind):
            problem = "text that is not UTF-8. Save the file as UTF-8"
        bad.setdefault(records[row].number, f"column {name!r} holds {problem}")
        cells[row] = "1970-01-01" if pa.types.is_temporal(kind) else "0"
    return _convert(cells, kind, sheet.delimiter)
