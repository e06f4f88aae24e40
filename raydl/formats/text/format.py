"""Plain text has a row for each line, in the field `text`."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

from raydl.core.columns import Row
from raydl.data.traits import Traits
from raydl.formats.base import BY_OFFSET, Format, LazyBlock, Record, in_blocks, one_by_one
from raydl.formats.opening import can_open_within, open_plain, open_within
from raydl.formats.options import Options
from raydl.formats.text.lines import lines, require_utf8
from raydl.formats.text.offsets import LineCounter, LinesWithin
from raydl.formats.text.skipping import Excerpt, Grammar, Rest, skip_blocks
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File, Listing

_BYTES_A_GRAIN = 16 << 10
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".zz", ".z", ".zlib")


class TextFormat(Format):
    """Every line is a row, a blank one too."""

    traits = Traits(row_noun="line")

    def __init__(self, files: Listing, options: Options) -> None:
        super().__init__(files, options)
        self._counters: dict[int, LineCounter] = {}

    def stored_blocks(self, number: int, fetcher: Fetcher, start: int = 0) -> Iterator[LazyBlock]:
        file = self.files[number]
        grammar = Grammar(partial(self._records, file), self._starts)
        # That passes only blocks of the usual size.
        rest = skip_blocks(file, fetcher, self.options, grammar, start if self.thinning == 1 else 0)
        rest = rest or Rest(open_plain(file, fetcher, self.thinning), line=1, blocks=0)
        records = grammar.records(lines(rest.plain, file, self.options, rest.line), rest.line)
        return itertools.islice(self._in_blocks(records), start - rest.blocks, None)

    def grains(self) -> np.ndarray:
        grains = super().grains()
        large = np.flatnonzero(self.files.sizes > _BYTES_A_GRAIN).tolist()
        grains[large] = list(map(self._grains_of, large))
        return grains

    def true_number(self, file: int, number: int) -> int:
        if number < BY_OFFSET:
            return number
        with closing(Fetcher()) as fetcher:
            return self._counter(file).number_at(number - BY_OFFSET, fetcher)

    def given_numbers(self, file: int, number: int) -> list[int]:
        with closing(Fetcher()) as fetcher:
            if self._grains_of(file) == 1 or not can_open_within(self.files[file], fetcher):
                return [number]
            offset = self._counter(file).offset_of(number, fetcher)
        return [number] if offset is None else [number, BY_OFFSET + offset]

    def _counter(self, file: int) -> LineCounter:
        return self._counters.setdefault(file, LineCounter(self.files[file]))

    def _grains_of(self, number: int) -> int:
        size = int(self.files.sizes[number])
        if size >= BY_OFFSET or self.files.paths[number].lower().endswith(_COMPRESSED):
            return 1
        return max(size // _BYTES_A_GRAIN, 1)

    def _stored_within(self, number: int, grains: range, fetcher: Fetcher) -> Iterator[LazyBlock]:
        file = self.files[number]
        count = self._grains_of(number)
        if len(grains) == count or not can_open_within(file, fetcher):
            # Its name may not have told that it is compressed. The first stretch then has it all.
            return iter(()) if grains.start else self.stored_blocks(number, fetcher)
        size = int(self.files.sizes[number])
        span = range(size * grains.start // count, size * grains.stop // count)
        plain = open_within(file, fetcher, range(max(span.start - 1, 0), span.stop), self.thinning)
        text = LinesWithin(plain, file, self.options, span)
        if not span.start:
            return self._in_blocks(self._records(file, iter(text), 1))
        records = self._records(file, iter(text), BY_OFFSET)
        return self._in_blocks(
            Record(BY_OFFSET + text.offset, record.size, record.raw) for record in records
        )

    def _in_blocks(self, records: Iterator[Record]) -> Iterator[LazyBlock]:
        return in_blocks(records, one_by_one(self._parse, self.traits.row_noun), self.thinning)

    def _records(self, file: File, text: Iterator[str], first: int) -> Iterator[Record]:
        return (Record(number, len(line), line) for number, line in enumerate(text, first))

    def _starts(self, excerpt: Excerpt) -> np.ndarray:
        return np.arange(len(excerpt))

    def _parse(self, line: str) -> Row:
        require_utf8(line)
        return {"text": line.rstrip("\r\n")}
