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
_SMALLEST_PIECE, _LARGEST_PIECE = 1 << 18, 64 << 20
_LF, _CR = b"\n\r"


class Piece:
    """The whole lines at the start of some bytes. Line `n` is from `bounds[n]` to the next."""

    def __init__(self, data: bytes) -> None:
        self.data, self.bytes = data, np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(self.bytes == _LF)
        if b"\r" in data:  # The last byte's line feed may be yet to come.
            returns = np.flatnonzero(self.bytes[:-1] == _CR)
            if (alone := returns[self.bytes[returns + 1] != _LF]).size:
                ends = np.sort(np.concatenate([ends, alone]))
        self.bounds = np.concatenate([[0], ends + 1])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def text(self, start: int, stop: int) -> str:
        """Of a range of lines."""
        return self.data[self.bounds[start] : self.bounds[stop]].decode(errors="surrogateescape")


class Grammar(NamedTuple):
    """How a format makes records of lines."""

    # Its reader, given some lines and the number of the first.
    records: Callable[[Iterator[str], int], Iterator[Record]]
    # The lines at which a piece's records begin, or `None` if only the reader can tell.
    starts: Callable[[Piece], np.ndarray | None]


class Rest(NamedTuple):
    plain: io.BufferedReader
    line: int  # The number of its first.
    blocks: int  # How many came before it.


class _PieceEnded(Exception):
    """Not the end of the file, which would end a record."""


def skip_blocks(
    file: File, fetcher: Fetcher, options: Options, grammar: Grammar, count: int, line: int = 1
) -> Rest | None:
    """Pass up to `count` blocks, of which the first begins at `line`.

    Whatever is wrong with the file is left for its reader to report. With `None`, that must start
    from the top.
    """
    if not count:
        return None
    plain, longest = open_plain(file, fetcher), options.max_record_bytes
    held, at, skipped, wanted = b"", 1, 0, _SMALLEST_PIECE  # What is held begins at line `at`.
    try:
        while skipped < count and wanted <= _LARGEST_PIECE:
            if not (more := plain.read(max((wanted - len(held)) // _PAGE + 1, 1) * _PAGE)):
                break
            piece = Piece(held + more if held or at > 1 else more.removeprefix(codecs.BOM_UTF8))
            if (passed := min(line - at, len(piece))) > 0:
                piece, at = Piece(piece.data[piece.bounds[passed] :]), at + passed
            held = piece.data
            if len(held) > longest and np.diff(piece.bounds, append=len(held)).max() > longest:
                break
            if firsts := _later_blocks(piece, grammar)[: count - skipped]:
                passed, skipped = firsts[-1], skipped + len(firsts)
                # A little over a block, so that little is looked at twice.
                wanted = max(int(piece.bounds[passed]) // len(firsts) * 9 // 8, _SMALLEST_PIECE)
            else:
                passed, wanted = 0, wanted * 3 // 2
            held, at = held[piece.bounds[passed] :], at + passed
    except DataError:
        return None
    return Rest(io.BufferedReader(_Resumed(held, plain)), at, skipped) if skipped else None


def _later_blocks(piece: Piece, grammar: Grammar) -> list[int]:
    """The first lines of some blocks after the one that the piece begins with."""
    starts = grammar.starts(piece) if len(piece) else None
    if starts is not None:
        # A record's size is at most its bytes, so few bytes mean that the count ends the block.
        firsts = starts[ROWS_A_BLOCK::ROWS_A_BLOCK]
        if len(piece.data) < BYTES_A_BLOCK:
            return firsts.tolist()
        is_small = np.diff(piece.bounds[firsts], prepend=0) < BYTES_A_BLOCK
        if sure := firsts[np.logical_and.accumulate(is_small)].tolist():
            return sure

    def lines() -> Iterator[str]:
        for start, stop in itertools.pairwise(piece.bounds.tolist()):
            yield piece.data[start:stop].decode(errors="surrogateescape")
        raise _PieceEnded

    def records() -> Iterator[Record]:
        with contextlib.suppress(_PieceEnded):  # From line 2, as the first has checks of its own.
            yield from grammar.records(lines(), 2)

    return [block[0].number - 2 for block in grouped(records())][1:]


class _Resumed(io.RawIOBase):
    """Bytes that were read already, and then the rest of their file."""

    def __init__(self, held: bytes, plain: io.BufferedReader) -> None:
        self._held, self._plain = io.BytesIO(held), plain

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._held.readinto(buffer):
            return count
        self._held = io.BytesIO()
        data = self._plain.read1(len(buffer))
        buffer[: len(data)] = data
        return len(data)
