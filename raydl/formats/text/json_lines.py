"""JSON Lines has an object on each line."""

import re
from collections.abc import Iterator

import numpy as np

from raydl.core import arguments
from raydl.core.columns import Row, SparseRow, names_in
from raydl.data.traits import Traits
from raydl.errors import DataError
from raydl.formats.base import Found, Record
from raydl.formats.options import Options
from raydl.formats.text import survey
from raydl.formats.text.format import TextFormat
from raydl.formats.text.json_values import parse_json
from raydl.formats.text.lines import require_utf8
from raydl.formats.text.skipping import Excerpt
from raydl.storage.listing import File, Listing


class JsonLinesFormat(TextFormat):
    """A blank line is no row, and a key that only other rows have is a null."""

    traits = Traits(
        row_noun="line", untyped_values=True, fields_may_differ=True, missing_is_null=True
    )
    stored_names: dict[str, None]

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        self.stored_names = {}

    def survey(self) -> list[Found]:
        blocks = survey.first_blocks(self)
        rows = (row for block in blocks for row in block.parsed.rows if isinstance(row, dict))
        self.stored_names = dict.fromkeys(names_in(rows))
        self._check_columns()
        for block in blocks:
            block.parsed.rows[:] = map(self._marked_if_sparse, block.parsed.rows)
        return survey.examples(self, blocks)

    def _check_columns(self) -> None:
        """A misspelt name must not become a column of nulls."""
        known = {*self.stored_names, *(self.options.fill_null or ())}
        columns = self.options.columns or {}
        unknown = [name for name, kind in columns.items() if name not in known and kind is None]
        if unknown and self.stored_names:
            raise DataError(
                f"There is no column {arguments.listed(unknown)} in the first rows of "
                f"{self.files}. They have {arguments.listed(self.stored_names, 40)}. If only later "
                "rows have it, state its type in columns=, or give fill_null= a value for it."
            )

    def _marked_if_sparse(self, row: Row) -> Row:
        if not isinstance(row, dict) or row.keys() >= self.stored_names.keys():
            return row
        sparse = SparseRow(row)
        sparse.all_names = self.stored_names
        return sparse

    def _refine_row(self, row: Row) -> Row:
        assert isinstance(row, dict)
        if self.options.columns is None:
            return self._marked_if_sparse(super()._refine_row(row))
        return super()._refine_row(dict.fromkeys(self.options.columns) | row)

    def _records(self, file: File, text: Iterator[str], first: int) -> Iterator[Record]:
        for number, line in enumerate(text, first):
            if number == 1 and re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", line):
                raise DataError(
                    f"{file} is one JSON document, not JSON Lines with a row a line. If all the "
                    'files are arrays of rows, set format="json".'
                )
            if not line.isspace():
                yield Record(number, len(line), line)

    def _starts(self, excerpt: Excerpt) -> np.ndarray:
        is_filled = excerpt.bytes[excerpt.bounds[:-1]] == ord("{")
        for line in np.flatnonzero(~is_filled).tolist():
            is_filled[line] = not excerpt.text(line, line + 1).isspace()
        return np.flatnonzero(is_filled)

    def _parse(self, line: str) -> Row:
        require_utf8(line)
        row = parse_json(line)
        if not isinstance(row, dict):
            raise DataError(f"it holds {line[:80].strip()!r:.40}, not an object")
        return self._marked_if_sparse(row)
