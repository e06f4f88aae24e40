"""Detects a CSV file's delimiter and header row. Where two readings are likely, it raises."""

import re
import sys
from collections import Counter
from typing import NamedTuple

from raydl.core import arguments
from raydl.errors import DataError
from raydl.storage.listing import File

# A possessive repeat matches the same here, without memory for each quote. Python 3.10 has none.
_ANY_NUMBER = "*+" if sys.version_info >= (3, 11) else "*"
QUOTED = f'"([^"]{_ANY_NUMBER}(?:""[^"]{_ANY_NUMBER}){_ANY_NUMBER})"'
NULLS = {"", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "NaN", "nan", "\\N"}
NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?\s*")
DELIMITERS = "\t;|,"


class Layout(NamedTuple):
    delimiter: str
    titles: int = 0  # Rows above the header, without the blank ones.


class _Reading(NamedTuple):
    """The head of a file, as one delimiter would part it."""

    delimiter: str
    above: list[list[str]]
    header: list[str]
    below: list[list[str]]
    is_set_apart: bool  # Whether a blank line stands above the header, and none below it.

    @property
    def misfits(self) -> int:
        """How many rows are narrower or wider than the header."""
        width = _filled_width(self.header)
        return sum(len(row) < width or _filled_width(row) > len(self.header) for row in self.below)


def detect(head: str, file: File, stated: str | None) -> Layout:
    """Reads the start of a file with each delimiter, and takes the reading that fits best."""
    head = re.sub(r"\r\n?", "\n", head)
    if hint := re.match(r'"?sep=(.)"?\n', head):  # Excel's own way to say it.
        rest = detect(head[hint.end() :], file, stated or hint[1])
        return rest._replace(titles=rest.titles + 1)
    lines = _without_quoted_marks(head, stated or DELIMITERS).split("\n")
    readings = [own for mark in stated or DELIMITERS if (own := _read(lines, mark))]
    is_named = bool(stated) or ".tsv" in file.path.lower().rpartition("/")[2]
    readings = [own for own in readings if is_named and own.delimiter == "\t"] or readings

    credible = [own for own in readings if not own.above or _has_titles(own, is_named)]
    if credible:
        best = min(map(_doubt, credible))
        first, *others = (own for own in credible if _doubt(own) == best)
        if others:
            raise _ambiguous(file, [own.delimiter for own in (first, *others)])
        return Layout(first.delimiter, len(first.above))

    for own in readings:
        if len(own.above[0]) > 1:
            raise DataError(
                f"{file} has no header as wide as its rows: its first row has "
                f"{len(own.above[0])} cells, and most have {len(own.header)}."
            )
    doubtful = [own for own in readings if own.delimiter == "," or _is_prose(own.above[0][0])]
    if doubtful:
        raise DataError(
            f"{file} is one column named {doubtful[0].above[0][0]!r:.60}, or that is a title above "
            f"a table. For the table, set delimiter={doubtful[0].delimiter!r}. For the one column, "
            "set delimiter= to a character that the file lacks."
        )
    return Layout(stated or ",")


def _without_quoted_marks(head: str, delimiters: str) -> str:
    """Quotes hide their contents from every delimiter, and not only from the one beside them."""
    marks = re.escape(delimiters)
    quoted = rf"(?m)(?:^|(?<=[{marks}]))( *){QUOTED}(?= *(?:[{marks}]|$))"

    def hidden(cell: re.Match[str]) -> str:
        start, end = cell.span(2)
        return cell[1] + re.sub(rf"[{marks}\n]", "_", head[start : min(end, start + 80)])

    # The start of a long cell says enough, and is cheap to copy.
    return re.sub(rf"([^{marks}\n]{{200}})[^{marks}\n]+", r"\1", re.sub(quoted, hidden, head))


def _read(lines: list[str], delimiter: str) -> _Reading | None:
    """Returns `None` unless the delimiter gives most rows one width."""
    filled = [n for n, line in enumerate(lines) if line.replace(delimiter, "").strip()]
    rows = [lines[n].split(delimiter) for n in filled]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
    if not (2 * count > len(rows) or (count > 1 and len(rows[-1]) == width)):
        return None
    width = max(_filled_width(row) for row in rows if len(row) == width)
    for number, row in enumerate(rows):
        # A title is narrower than the table, even where it is padded with delimiters.
        named = sum(bool(cell.strip()) for cell in row) + (not row[0].strip())  # As pandas' index.
        if named >= min(width, 2) and 2 * named >= width and len(row) >= width:
            at = filled[number]
            is_set_apart = at - 1 not in filled and at + 1 in filled
            return _Reading(delimiter, rows[:number], row, rows[number + 1 :], is_set_apart)
    return None


def _has_titles(reading: _Reading, is_named: bool) -> bool:
    """Tells whether anything but a good fit shows that the first rows are no part of the table."""
    header = reading.header
    first = reading.above[0]
    numbers = [cell for cell in header if NUMBER.fullmatch(cell)]
    if numbers != list(map(str, range(len(numbers)))):  # As pandas names columns.
        return False
    for column in range(len(header)):
        cells = [row[column] for row in reading.below if len(row) > column]
        cells = [cell for cell in cells if cell.strip() not in NULLS]
        if cells and all(map(NUMBER.fullmatch, cells)):
            return True
    if len(first) >= len(header) or (reading.is_set_apart and _is_prose(" ".join(first))):
        return True
    # Bars and semicolons stand in the cells of a single column, and so does a comma and a space.
    is_table = reading.delimiter in ",\t" and not any(cell.startswith(" ") for cell in header)
    return len(first) == 1 and (is_named or (is_table and _is_prose(first[0])))


def _doubt(reading: _Reading) -> tuple[int, bool]:
    """Ranks readings: few misfits count most, and then that no row is taken for a title."""
    return reading.misfits, bool(reading.above)


def _filled_width(row: list[str]) -> int:
    """Delimiters at the end of a row make no further column."""
    return max((number for number, cell in enumerate(row, 1) if cell.strip()), default=0)


def _is_prose(text: str) -> bool:
    return bool(re.search(r"[\s:#]", text.strip()))


def _ambiguous(file: File, delimiters: list[str]) -> DataError:
    return DataError(
        f"{file} can be read with any of {arguments.listed(delimiters)} between its cells. Set "
        "delimiter= to the right one."
    )
