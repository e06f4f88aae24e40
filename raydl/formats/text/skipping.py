"""Finds where a later block of a text file begins, from its bytes and with few rows parsed."""

import codecs
import contextlib
import io
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import DataError
from raydl.formats.base import BYTES_A_BLOCK, ROWS_A_BLOCK, Record, grouped
from raydl.formats.opening import open_plain
from raydl.formats.options import Options
from raydl.storage.fetcher import Fetcher
from raydl.storage.listing import File

_PAGE = 1 << 16
_SMALLEST_EXCERPT = 1 << 18
_LARGEST_EXCERPT = 64 << 20
_LF = ord("\n")
_CR = ord("\r")


class Excerpt:
    """The whole lines at the start of some bytes. Line `n` is from `bounds[n]` to the next."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.bytes = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(self.bytes == _LF)
        if b"\r" in data:
            returns = np.flatnonzero(self.bytes[:-1] == _CR)  # A last one may yet get its LF.
            alone = returns[self.bytes[returns + 1] != _LF]
            if alone.size:
                ends = np.sort(np.concatenate([ends, alone]))
        self.bounds = np.concatenate([[0], ends + 1])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def text(self, start: int, stop: int) -> str:
        """Returns a range of lines."""
        return self.data[self.bounds[start] : self.bounds[stop]].decode(errors="surrogateescape")

    def bytes_from(self, line: int) -> bytes:
        return self.data[self.bounds[line] :]

    def has_line_longer_than(self, size: int) -> bool:
        if len(self.data) <= size:
            return False
        return bool(np.diff(self.bounds, append=len(self.data)).max() > size)


class Grammar(NamedTuple):
    """Says how a format makes records of lines."""

    # Its reader, given some lines and the number of the first.
    records: Callable[[Iterator[str], int], Iterator[Record]]
    # The lines at which an excerpt's records begin, or `None` if only the reader can tell.
    starts: Callable[[Excerpt], np.ndarray | None]


class Rest(NamedTuple):
    """A file from the start of some block on."""

    plain: io.BufferedReader
    line: int  # The number of its first line.
    blocks: int  # How many came before it.


class _ExcerptEnded(Exception):
    """The excerpt has no more lines. Unlike the end of the file, that ends no record."""


def skip_blocks(
    file: File, fetcher: Fetcher, options: Options, grammar: Grammar, count: int, line: int = 1
) -> Rest | None:
    """Passes up to `count` blocks, of which the first begins at `line`.

    Returns `None` if the reader must start from the top. Whatever is wrong with the file is left
    for that reader to report.
    """
    if not count:
        return None
    plain = open_plain(file, fetcher)
    held = b""
    first_held_line = 1
    skipped = 0
    wanted = _SMALLEST_EXCERPT
    try:
        while skipped < count and wanted <= _LARGEST_EXCERPT:
            pages = max((wanted - len(held)) // _PAGE + 1, 1)
            if not (more := plain.read(pages * _PAGE)):
                break
            if first_held_line == 1 and not held:
                more = more.removeprefix(codecs.BOM_UTF8)
            excerpt = Excerpt(held + more)
            header_lines = min(line - first_held_line, len(excerpt))
            if header_lines > 0:
                excerpt = Excerpt(excerpt.bytes_from(header_lines))
                first_held_line += header_lines
            held = excerpt.data
            if excerpt.has_line_longer_than(options.max_record_bytes):
                break

            first_lines = _later_blocks(excerpt, grammar)[: count - skipped]
            if not first_lines:
                wanted = wanted * 3 // 2
                continue
            held = excerpt.bytes_from(first_lines[-1])
            first_held_line += first_lines[-1]
            skipped += len(first_lines)
            # It goes on with a little over a block, so that little is looked at twice.
            bytes_a_block = (len(excerpt.data) - len(held)) // len(first_lines)
            wanted = max(bytes_a_block * 9 // 8, _SMALLEST_EXCERPT)
    except DataError:
        return None
    if not skipped:
        return None
    return Rest(io.BufferedReader(_Resumed(held, plain)), first_held_line, skipped)


def _later_blocks(excerpt: Excerpt, grammar: Grammar) -> list[int]:
    """Returns the first lines of some blocks after the one that the excerpt begins with."""
    starts = grammar.starts(excerpt) if len(excerpt) else None
    if starts is not None:
        # A record's size is at most its bytes, so with few bytes the count of rows ends a block.
        first_lines = starts[ROWS_A_BLOCK::ROWS_A_BLOCK]
        if len(excerpt.data) < BYTES_A_BLOCK:
            return first_lines.tolist()
        is_small = np.diff(excerpt.bounds[first_lines], prepend=0) < BYTES_A_BLOCK
        if certain := first_lines[np.logical_and.accumulate(is_small)].tolist():
            return certain
    return _later_blocks_by_parsing(excerpt, grammar)


def _later_blocks_by_parsing(excerpt: Excerpt, grammar: Grammar) -> list[int]:
    first_number = 2  # Line 1 has checks of its own.

    def lines() -> Iterator[str]:
        for start, stop in itertools.pairwise(excerpt.bounds.tolist()):
            yield excerpt.data[start:stop].decode(errors="surrogateescape")
        raise _ExcerptEnded

    def records() -> Iterator[Record]:
        with contextlib.suppress(_ExcerptEnded):
            yield from grammar.records(lines(), first_number)

    return [block[0].number - first_number for block in grouped(records())][1:]


class _Resumed(io.RawIOBase):
    """Gives the bytes that were read already, and then the rest of their file."""

    def __init__(self, held: bytes, plain: io.BufferedReader) -> None:
        self._held = io.BytesIO(held)
        self._plain = plain

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._held.readinto(buffer):
            return count
        self._held = io.BytesIO()  # Frees those bytes.
        data = self._plain.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)
