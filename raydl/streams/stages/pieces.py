"""Inside a `Mix` or `Pack`: a lane's share of each block, in small pieces.

Lanes that outnumber a source's files divide its rows here, before `preprocess`, so that no row is
tokenized twice. Small pieces keep a lane from tokenizing thousands of documents for one step.
"""

from collections.abc import Iterator

import numpy as np

from raydl.core.randomness import key
from raydl.formats.base import Parsed
from raydl.streams.stages.base import FileCursor, Stage
from raydl.streams.stages.files import FileBlock

# Saved cursors count pieces, so these never change.
_PIECES_A_BLOCK = 32
_ROWS_A_PIECE = 256


class Pieces:
    def __init__(self, files: Stage[FileCursor, FileBlock], part: int, parts: int) -> None:
        self._files, self._part, self._parts = files, part, parts

    def open(self, cursor: FileCursor) -> Iterator[FileBlock]:
        stored, skipped = divmod(cursor.block, _PIECES_A_BLOCK)
        first = cursor._replace(block=stored)
        for parsed, file, run, at in self._files.open(first):
            # It rotates, so that even a file of one row reaches every lane in turn.
            own = range((self._part + sum(at)) % self._parts, len(parsed.numbers), self._parts)
            size = max(_ROWS_A_PIECE, -(-len(own) // _PIECES_A_BLOCK))
            for piece in range(skipped if at == first else 0, max(-(-len(own) // size), 1)):
                yield FileBlock(
                    _pick(parsed, own[piece * size : (piece + 1) * size]),
                    file,
                    key(run, self._part),
                    at._replace(block=at.block * _PIECES_A_BLOCK + piece),
                )


class Head:
    """One piece alone: the first rows of the first block that has any."""

    def __init__(self, files: Stage[FileCursor, FileBlock], rows: int) -> None:
        self._files = files
        self._rows = rows

    def open(self, cursor: FileCursor) -> Iterator[FileBlock]:
        for block in self._files.open(cursor):
            if count := min(len(block.parsed.numbers), self._rows):
                yield block._replace(parsed=_pick(block.parsed, range(count)))
                return


def _pick(parsed: Parsed, own: range) -> Parsed:
    rows, numbers = parsed
    cut = slice(own.start, own.stop, own.step)
    if isinstance(rows, list) or own.step == 1:
        return Parsed(rows[cut], numbers[cut])
    return Parsed(rows.take(np.array(own, np.int64)), numbers[cut])
