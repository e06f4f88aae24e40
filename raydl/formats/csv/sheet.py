"""Splits a CSV file into its header and records.

Python's parser does that, because errors and saved cursors need the line of every record. Arrow's
reader does not tell it, and passes over quotes that do not pair up.
"""

import copy
import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Generator, Iterator
from functools import partial

from raydl.core import arguments
from raydl.errors import DataError
from raydl.formats.base import Record
from raydl.formats.csv import layout
from raydl.formats.csv.record_starts import record_starts
from raydl.formats.options import Options
from raydl.formats.text.lines import has_more_outside_quotes, lines, require_utf8
from raydl.formats.text.skipping import Grammar
from raydl.storage.listing import File

# How much of the file decides its layout.
_LINES_LOOKED_AT = 60
_MOST_LINES_LOOKED_AT = 2000
_CHARACTERS_LOOKED_AT = 1 << 20

_LONG_LINE = 1 << 20
MAX_CELLS = 2_000_000
# Of a record with line breaks. Python's parser takes up to 8 bytes a character.
MAX_LINES = 1_000_000
MAX_CHARACTERS = 64_000_000


class Sheet:
    """An open CSV file whose header has been read. `records` yields the rest."""

    def __init__(self, plain: io.BufferedReader, file: File, options: Options) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes, 2**31 - 1)))
        self.file = file
        self._marks = options.delimiter or layout.DELIMITERS
        self._text = self._bounded(lines(plain, file, options), first=1)
        self._pending = deque(_head(self._text))  # Lines that were read, but are still to parse.
        self._taken: list[str] = []  # The lines of the current record.
        self._line = 1
        self.delimiter, titles = layout.detect("".join(self._pending), file, options.delimiter)
        self._marks = self.delimiter
        self.names: list[str] = []
        self._spaced: list[bool] = []  # The columns whose cells follow a space that is not theirs.
        for header in itertools.islice(self._records(skip_spaces=True), titles, titles + 1):
            self.names = self._checked([cell.strip() for cell in header.raw], header.number)
            cells = next(csv.reader(self._taken, delimiter=self.delimiter))
            self._spaced = [cell.startswith(" ") and bool(cell.strip()) for cell in cells]
        self._skip_spaces = len(self._spaced) > 1 and all(self._spaced[1:])
        self.first_line = self._line  # After the header.
        self.records = self._records(self._skip_spaces)

    def grammar(self) -> Grammar:
        starts = partial(
            record_starts,
            delimiter=self.delimiter,
            width=len(self.names),
            skip_spaces=self._skip_spaces,
        )
        return Grammar(lambda text, first: copy.copy(self).go_on_with(text, first), starts)

    def go_on_with(self, text: Iterator[str], first: int) -> Iterator[Record]:
        """Yields the records of a later part of the file, which begins at line `first`."""
        self._text = self._bounded(text, first)
        self._pending = deque()
        self._line = first
        return self._records(self._skip_spaces)

    def cells_of(self, name: str, records: list[Record]) -> list[str]:
        column = self.names.index(name)
        cells = [record.raw[column] for record in records]
        if column < len(self._spaced) and self._spaced[column]:
            return [cell.lstrip(" ") for cell in cells]
        return cells

    def fits(self, cells: list[str]) -> bool:
        """Spreadsheets may add empty cells at the end of a row, or of the header."""
        lacks_a_column = any(self.names[len(cells) :])
        has_more = "".join(cells[len(self.names) :]).strip()
        return not (lacks_a_column or has_more)

    def close(self) -> None:
        """Lets go of the last record, which may be long."""
        self.records.close()
        self._taken = []

    def _bounded(self, text: Iterator[str], first: int) -> Iterator[str]:
        for number, line in enumerate(text, first):
            if len(line) > MAX_CELLS and has_more_outside_quotes(line, self._marks, MAX_CELLS):
                raise DataError(
                    f"{self.file}: line {number} is past the limit of {MAX_CELLS:,} cells."
                )
            yield line

    def _records(self, skip_spaces: bool) -> Generator[Record, None, None]:
        rows = self._reader(skip_spaces)
        space = self.delimiter + " "
        while True:
            self._taken = []
            try:
                cells = self._long_record(skip_spaces) or next(rows, None)
            except csv.Error as error:
                if (cells := self._without_quoting()) is None:
                    raise DataError(
                        f"{self.file}: the quotes from line {self._line} on do not pair up "
                        f"({error})."
                    ) from None
                rows = self._reader(skip_spaces)
            if cells is None:
                return
            if len(cells) != len(self.names):
                cells = self._without_quoting() or cells
            elif len(self._taken) > 1:
                self._refuse_two_readings()
            first = self._taken[0]
            line = self._line
            self._line += len(self._taken)
            # Saved cursors count blocks by these sizes, which leave out spaces before a cell.
            counted = cells
            if not skip_spaces and (space in first or len(self._taken) > 1):
                again = csv.reader(self._taken, delimiter=self.delimiter, skipinitialspace=True)
                counted = _split_if_long(first, self.delimiter, skip_spaces=True) or next(again)
            if size := len("".join(counted).strip()):
                yield Record(line, size, cells)

    def _reader(self, skip_spaces: bool) -> Iterator[list[str]]:
        size = 0

        def next_line() -> str | None:
            nonlocal size
            line = self._pending.popleft() if self._pending else next(self._text, None)
            if line is None:
                return None
            size = len(line) + (size if self._taken else 0)
            self._taken.append(line)
            if size > MAX_CHARACTERS or len(self._taken) > MAX_LINES:
                raise csv.Error(
                    f"not within the limit of {MAX_LINES:,} lines and {MAX_CHARACTERS:,} characters"
                )
            return line

        text = iter(next_line, None)
        return csv.reader(text, delimiter=self.delimiter, strict=True, skipinitialspace=skip_spaces)

    def _long_record(self, skip_spaces: bool) -> list[str] | None:
        line = self._pending.popleft() if self._pending else next(self._text, None)
        if line is None:
            return None
        cells = _split_if_long(line, self.delimiter, skip_spaces)
        if cells:
            self._taken.append(line)
        else:
            self._pending.appendleft(line)
        return cells

    def _without_quoting(self) -> list[str] | None:
        """Many TSV files have no quoting, and a quote in their text is just a character."""
        if self.delimiter != "\t" or not self._fills_a_row(self._taken[0]):
            return None
        self._pending.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        return self._taken[0].rstrip("\r\n").split("\t")

    def _refuse_two_readings(self) -> None:
        is_tsv = self.delimiter == "\t" and len(self.names) > 1
        if is_tsv and all(map(self._fills_a_row, self._taken)):
            raise DataError(
                f"{self.file}: lines {self._line} to {self._line + len(self._taken) - 1} are one "
                "row if their quotes pair up, and several if those are text. To say which, give "
                "format= a function that reads the file, as with csv.DictReader."
            )

    def _fills_a_row(self, line: str) -> bool:
        return line.count("\t") + 1 == len(self.names)

    def _checked(self, names: list[str], line: int) -> list[str]:
        try:
            require_utf8("".join(names))
        except DataError as error:
            raise DataError(f"{self.file}, line {line}: {error}.") from None
        named = [name for name in names if name]
        if len(set(named)) < len(named):
            raise DataError(
                f"{self.file}: the header on line {line} repeats a name: {arguments.listed(names)}."
            )
        numbers = [name for name in named if layout.NUMBER.fullmatch(name)]
        counted = numbers == list(map(str, range(len(numbers))))  # As pandas names columns.
        if not counted and numbers == named:
            raise DataError(
                f"{self.file} has no header as wide as its rows: line {line} holds numbers."
            )
        return names


def _split_if_long(line: str, delimiter: str, skip_spaces: bool) -> list[str] | None:
    """Splits a long line that is one record. Python's parser takes up to 8 bytes a character."""
    if len(line) < _LONG_LINE:
        return None
    mark = re.escape(delimiter)
    spaces = " *(?! )" * skip_spaces
    cell = re.compile(rf'{spaces}(?:{layout.QUOTED}|(?!")([^{mark}\r\n]*))({mark}|\r?\n?\Z)')
    cells = []
    at = 0
    while found := cell.match(line, at):
        cells.append(found[1].replace('""', '"') if found.start(1) >= 0 else found[2])
        if found[3] != delimiter:
            return cells
        at = found.end()
    return None


def _head(text: Iterator[str]) -> Iterator[str]:
    """Yields the first lines, and more where those end inside quotes."""
    size = 0
    quotes = 0
    for count, line in enumerate(text, 1):
        yield line
        size += len(line)
        quotes += line.count('"')
        is_enough = count >= _LINES_LOOKED_AT and quotes % 2 == 0
        is_too_much = count == _MOST_LINES_LOOKED_AT or (size > _CHARACTERS_LOOKED_AT and count > 2)
        if is_enough or is_too_much:
            return
