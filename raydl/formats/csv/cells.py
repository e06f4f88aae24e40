"""Arrow turns a CSV column's cells into values. This refuses those that it would misread."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import exact
from raydl.formats.csv.layout import NULLS

INTEGER = re.compile(r"[+-]?\d+")
# Postcodes, phone numbers and the like are not numbers.
CODE = r"^([+-]?0(\d+|[xX]\w+)|\+\d+)$"
_MAY_BE_THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}$"
_DECIMAL_POINT = r"^-?\d*\.\d+([eE][+-]?\d+)?$"
_NULLS = pa.array(sorted(NULLS), pa.large_string())


class Misfit(ValueError):
    """A cell does not fit its column. The message goes on from "column 'age'"."""


@dataclass(frozen=True)
class Column:
    """Says how to read one column.

    Attributes:
        is_stated: Whether the user gave the type, so that nothing about it is in doubt.
        is_filled: Whether `fill_null` has a value for it, so that empty text is a null too.
        has_points: Whether the first rows show that the file's numbers have decimal points.
    """

    kind: pa.DataType
    is_stated: bool
    is_filled: bool
    has_points: bool

    def convert(self, cells: Sequence[str], delimiter: str, block: Sequence[str]) -> pa.Array:
        """Returns the values of some cells of a block, or raises a `Misfit`."""
        try:
            text = pa.array(cells, pa.large_string())
        except UnicodeEncodeError:
            raise Misfit("holds text that is not UTF-8. Save the file as UTF-8") from None
        if pa.types.is_string(self.kind) or pa.types.is_large_string(self.kind):
            if self.is_filled:
                text = pc.if_else(pc.equal(text, ""), None, text)
            return text.cast(self.kind)

        text = pc.utf8_trim_whitespace(text)
        if not self.is_stated and (codes := _matching(text, CODE)):
            raise Misfit(
                f"holds {codes[0]!r:.40}, which is no plain number; columns= can state its type"
            )
        try:
            values = cast(text, self.kind, delimiter)
        except pa.ArrowException:
            raise Misfit(
                f"holds {text[0].as_py()!r:.40}, not {self.kind}; columns= can state another type"
            ) from None
        if pa.types.is_floating(self.kind):
            is_large = exact.is_large(values.to_numpy(zero_copy_only=False))
            doubtful = text.filter(is_large).to_pylist()
            if delimiter == ";":
                doubtful += _matching(text, _MAY_BE_THOUSANDS)
            for cell in doubtful:
                self.refuse_if_in_doubt(cell, delimiter, block)
        return values

    def refuse_if_in_doubt(self, cell: str, delimiter: str, block: Sequence[str]) -> None:
        """Raises a `Misfit` if the float that a cell gives may not be what the cell means."""
        if INTEGER.fullmatch(cell) and int(cell) != self.kind.to_pandas_dtype()(cell).item():
            raise Misfit(
                f"holds {cell:.40}, which {self.kind} would round. If that type is due to gaps, "
                "use fill_null=; or state another in columns="
            )
        if self.is_stated or delimiter != ";" or not re.match(_MAY_BE_THOUSANDS, cell):
            return
        has_commas = any("," in other for other in block)
        if has_commas or not (self.has_points or shows_decimal_points(block)):
            raise Misfit(
                f"holds {cell!r}. Between semicolons, is the point a thousands mark? If so, remove "
                "it. If it is a decimal point, state the column's type in columns="
            )


def cast(text: pa.Array, kind: pa.DataType, delimiter: str) -> pa.Array:
    text = pc.if_else(pc.is_in(text, _NULLS), None, text)
    if delimiter == ";":  # Where semicolons part the cells, commas are decimal points.
        text = pc.replace_substring(text, ",", ".")
    return text.cast(kind)


def shows_decimal_points(cells: Sequence[str]) -> bool:
    with_points = (cell for cell in map(str.strip, cells) if re.match(_DECIMAL_POINT, cell))
    return any(not re.match(_MAY_BE_THOUSANDS, cell) for cell in with_points)


def _matching(text: pa.Array, pattern: str) -> list[str]:
    return text.filter(pc.match_substring_regex(text, pattern)).to_pylist()
