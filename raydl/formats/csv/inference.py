"""Infers a CSV column's type from the first rows. Arrow's inference would drop leading zeros."""

import re
from collections.abc import Collection

import pyarrow as pa

from raydl.errors import DataError
from raydl.formats.base import Record
from raydl.formats.csv.cells import CODE, Column, Misfit, cast
from raydl.formats.csv.layout import NULLS
from raydl.formats.csv.sheet import Sheet

_CODE_OR_TOO_LONG = re.compile(rf"{CODE}|-?\d{{19,}}")
_THOUSANDS = re.compile(r"-?\d{1,3}([,. '\u00a0\u202f]\d{3})+([.,]\d+)?")


def infer(sheet: Sheet, name: str, rows: list[Record], fill: object, *, has_points: bool) -> Column:
    cells = [cell.strip() for cell in sheet.cells_of(name, rows)]
    kind = _type_of(sheet, name, rows, cells, fill)
    column = Column(kind, is_stated=False, is_filled=fill is not None, has_points=has_points)
    if pa.types.is_floating(kind):  # A doubt is raised now, since every such row would be bad.
        for row, cell in zip(rows, cells, strict=True):
            try:
                column.refuse_if_in_doubt(cell, sheet.delimiter, cells)
            except Misfit as doubt:
                place = f"{sheet.file}, line {row.number}"
                raise DataError(f"{place}: column {name!r} {doubt}.") from None
    return column


def _type_of(
    sheet: Sheet, name: str, rows: list[Record], cells: list[str], fill: object
) -> pa.DataType:
    values = [cell for cell in cells if cell not in NULLS]
    has_gaps = len(values) < len(cells) and fill is None
    if not values and isinstance(fill, int | float):
        return pa.scalar(fill).type
    if not values or any(map(_CODE_OR_TOO_LONG.fullmatch, values)):
        return pa.large_string()
    if {value.lower() for value in values} <= {"true", "false"}:
        return pa.large_string() if has_gaps else pa.bool_()

    words = {value for value in set(values) if not _read_as([value], pa.float64(), sheet)}
    with_words = [row for row, cell in zip(rows, cells, strict=True) if cell in words]
    is_second_header = with_words == rows[:1] and len(values) > 2
    if is_second_header or (words and all(map(_THOUSANDS.fullmatch, words))):
        (first,) = sheet.cells_of(name, with_words[:1])
        raise DataError(
            f"{sheet.file}, line {with_words[0].number}: column {name!r} holds {first!r}, "
            "which may be a header or have thousands separators. Mend it, or state the "
            "column's type in columns=."
        )
    if 2 * len(with_words) >= len(values):  # Fewer words among numbers are malformed rows.
        return pa.large_string()
    if has_gaps or isinstance(fill, float):
        return pa.float64()
    return pa.int64() if _read_as(set(values) - words, pa.int64(), sheet) else pa.float64()


def _read_as(cells: Collection[str], kind: pa.DataType, sheet: Sheet) -> bool:
    try:
        cast(pa.array(list(cells), pa.large_string()), kind, sheet.delimiter)
    except ValueError:
        return False
    return True
