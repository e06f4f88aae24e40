"""Plain text has a row for each line, in the field `text`."""

import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np

from raydl.core.columns import Row
from raydl.data.traits import Traits
from raydl.formats.base import Format, LazyBlock, Record, in_blocks, one_by_one
from raydl.formats.opening import open_plain
from raydl.formats.text.lines import lines, require_utf8
from raydl.formats.text.skipping import Excerpt, Grammar, Rest, skip_blocks
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File


class TextFormat(Format):
    """Every line is a row, a blank one too."""

    traits = Traits(row_noun="line")

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        file = self.files[number]
        grammar = Grammar(partial(self._records, file), self._starts)
        rest = skip_blocks(file, fetcher, self.options, grammar, start)
        rest = rest or Rest(open_plain(file, fetcher), line=1, blocks=0)
        records = grammar.records(lines(rest.plain, file, self.options, rest.line), rest.line)
        blocks = in_blocks(records, one_by_one(self._parse, self.traits.row_noun))
        return itertools.islice(blocks, start - rest.blocks, None)

    def _records(self, file: File, text: Iterator[str], first: int) -> Iterator[Record]:
        return (Record(number, len(line), line) for number, line in enumerate(text, first))

    def _starts(self, excerpt: Excerpt) -> np.ndarray:
        return np.arange(len(excerpt))

    def _parse(self, line: str) -> Row:
        require_utf8(line)
        return {"text": line.rstrip("\r\n")}
