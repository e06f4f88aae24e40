"""JSON Lines: an object on each line."""

import re
from collections.abc import Iterator

from raydl.core.columns import Row
from raydl.errors import DataError
from raydl.formats.blocks import Block, Format, Record, in_blocks, one_by_one
from raydl.formats.opening import open_plain
from raydl.formats.text import lines, parse_json, require_utf8
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File


class JsonLinesFormat(Format):
    is_text = rows_may_differ = True
    unit = "line"

    def _stored_blocks(self, number: int, fetcher: Fetcher) -> Iterator[Block]:
        records = self._records(self.files[number], fetcher)
        return in_blocks(records, one_by_one(self._parse, self.unit))

    def _records(self, file: File, fetcher: Fetcher) -> Iterator[Record]:
        for number, line in enumerate(lines(open_plain(file, fetcher), file, self.options), 1):
            if number == 1 and re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", line):
                raise DataError(f"{file} is one JSON document, not JSON Lines with a row a line.")
            if not line.isspace():
                yield Record(number, len(line), line)

    def _parse(self, line: str) -> Row:
        require_utf8(line)
        row = parse_json(line)
        if not isinstance(row, dict):
            raise DataError(f"it holds {line[:80].strip()!r:.40}, not an object")
        return row
