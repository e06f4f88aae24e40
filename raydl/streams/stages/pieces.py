"""Inside a `Mix` or `Pack`, a lane takes its share of each block, in small pieces.

Lanes that outnumber a source's files divide its rows here, before `preprocess`, so that no row is
tokenized twice. Small pieces keep a lane from tokenizing thousands of documents for one step.
"""

import math
from collections.abc import Iterator

import numpy as np

from raydl.core.randomness import key
from raydl.formats.base import Parsed
from raydl.streams.cursors import Cursor
from raydl.streams.stages.base import Stage
from raydl.streams.stages.files import FileCursor, FileRows

# Saved cursors count pieces, so these never change.
_PIECES_A_BLOCK = 32
_ROWS_A_PIECE = 256


class Pieces:
    """Keeps one in every `parts` rows. In its cursors, `block` counts pieces."""

    def __init__(self, files: Stage[FileRows], part: int, parts: int) -> None:
        self._files = files
        self._part = part
        self._parts = parts

    def open(self, cursor: Cursor) -> Iterator[FileRows]:
        at = FileCursor(*cursor)
        first_block, first_piece = divmod(at.block, _PIECES_A_BLOCK)
        for block in self._files.open(at._replace(block=first_block)):
            yield from self._pieces_of(block, first_piece)
            first_piece = 0

    def _pieces_of(self, block: FileRows, first_piece: int) -> Iterator[FileRows]:
        # The share rotates, so that even a file of one row reaches every lane in turn.
        first_row = (self._part + sum(block.cursor)) % self._parts
        own_rows = range(first_row, len(block.parsed.numbers), self._parts)
        size = max(_ROWS_A_PIECE, math.ceil(len(own_rows) / _PIECES_A_BLOCK))
        count = max(math.ceil(len(own_rows) / size), 1)
        for piece in range(first_piece, count):
            rows = own_rows[piece * size : (piece + 1) * size]
            number = block.cursor.block * _PIECES_A_BLOCK + piece
            yield FileRows(
                parsed=_pick(block.parsed, rows),
                file=block.file,
                pass_key=key(block.pass_key, self._part),
                cursor=block.cursor._replace(block=number),
            )


class Head:
    """Yields one piece alone: the first rows of the first block that has any."""

    def __init__(self, files: Stage[FileRows], rows: int) -> None:
        self._files = files
        self._rows = rows

    def open(self, cursor: Cursor) -> Iterator[FileRows]:
        for block in self._files.open(cursor):
            if count := min(len(block.parsed.numbers), self._rows):
                yield block._replace(parsed=_pick(block.parsed, range(count)))
                return


def _pick(parsed: Parsed, rows: range) -> Parsed:
    cut = slice(rows.start, rows.stop, rows.step)
    if isinstance(parsed.rows, list) or rows.step == 1:
        return Parsed(parsed.rows[cut], parsed.numbers[cut])
    return Parsed(parsed.rows.take(np.array(rows, np.int64)), parsed.numbers[cut])
