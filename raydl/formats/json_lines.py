"""JSON Lines: an object on each line."""

import re
from collections.abc import Iterator

import numpy as np

from raydl.core.columns import Row
from raydl.errors import DataError
from raydl.formats.blocks import Record
from raydl.formats.skipping import Piece
from raydl.formats.text import TextFormat, parse_json, require_utf8
from raydl.storage.listing import File


class JsonLinesFormat(TextFormat):
    """A blank line is no row."""

    is_text = rows_may_differ = True

    def _records(self, file: File, text: Iterator[str], first: int) -> Iterator[Record]:
        for number, line in enumerate(text, first):
            if number == 1 and re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", line):
                raise DataError(f"{file} is one JSON document, not JSON Lines with a row a line.")
            if not line.isspace():
                yield Record(number, len(line), line)

    def _starts(self, piece: Piece) -> np.ndarray:
        is_filled = piece.bytes[piece.bounds[:-1]] == ord("{")
        for line in np.flatnonzero(~is_filled).tolist():
            is_filled[line] = not piece.text(line, line + 1).isspace()
        return np.flatnonzero(is_filled)

    def _parse(self, line: str) -> Row:
        require_utf8(line)
        row = parse_json(line)
        if not isinstance(row, dict):
            raise DataError(f"it holds {line[:80].strip()!r:.40}, not an object")
        return row
