"""Reads a stretch from the middle of a text file, where the numbers of the lines are not known.

Such a line is numbered by its byte offset, with the bit `BY_OFFSET`. Its true number is counted
only when an error or a question needs it.
"""

import bisect
import codecs
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raydl.formats.base import BY_OFFSET
from raydl.formats.options import Options
from raydl.formats.text.lines import lines
from raydl.formats.text.skipping import Excerpt
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File

_BYTES_AT_ONCE = 4 << 20


class LinesWithin:
    """The lines that begin in a range of bytes. `plain` starts at the byte before that, if any."""

    def __init__(self, plain: io.BufferedReader, file: File, options: Options, span: range) -> None:
        self._span = span
        self.offset = 0  # Of the latest line.
        if span.start:
            self._lines = lines(plain, file, options, first=BY_OFFSET)
            # The stretch before has the line that holds the byte before this one.
            self._next_offset = span.start - 1 + _size_of(next(self._lines, ""))
        else:
            has_bom = plain.peek(len(codecs.BOM_UTF8)).startswith(codecs.BOM_UTF8)
            self._lines = lines(plain, file, options)
            self._next_offset = len(codecs.BOM_UTF8) if has_bom else 0

    def __iter__(self) -> Iterator[str]:
        while self._next_offset < self._span.stop and (line := next(self._lines, "")):
            self.offset = self._next_offset
            self._next_offset += _size_of(line)
            yield line


def _size_of(line: str) -> int:
    return len(line) if line.isascii() else len(line.encode(errors="surrogateescape"))


class _Mark(NamedTuple):
    offset: int
    number: int  # Of the first line that begins at the offset or later.


class LineCounter:
    """Turns offsets into line numbers and back. It remembers how far it has counted."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._marks = [_Mark(offset=1, number=2)]

    def number_at(self, offset: int, fetcher: Fetcher) -> int:
        while True:
            mark = self._marks[bisect.bisect(self._marks, offset, key=lambda m: m.offset) - 1]
            starts = self._starts_from(mark, fetcher)
            if offset < mark.offset + _BYTES_AT_ONCE:
                return mark.number + int(np.searchsorted(starts, offset))

    def offset_of(self, number: int, fetcher: Fetcher) -> int | None:
        """Returns `None` for the first line, and for one that the file lacks."""
        while number > 1:
            mark = self._marks[bisect.bisect(self._marks, number, key=lambda m: m.number) - 1]
            if mark.offset >= (self._file.size or 0):
                break
            starts = self._starts_from(mark, fetcher)
            if number - mark.number < len(starts):
                return int(starts[number - mark.number])
        return None

    def _starts_from(self, mark: _Mark, fetcher: Fetcher) -> np.ndarray:
        """Returns where lines begin between a mark and the next."""
        first = mark.offset - 1
        length = min(_BYTES_AT_ONCE + 1, (self._file.size or 0) - first)
        bounds = Excerpt(fetcher.read_one(Span(self._file, first, length))).bounds[1:]
        starts = first + bounds[bounds <= _BYTES_AT_ONCE]
        if mark == self._marks[-1]:
            self._marks.append(_Mark(mark.offset + _BYTES_AT_ONCE, mark.number + len(starts)))
        return starts
