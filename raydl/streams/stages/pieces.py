"""Inside a `Mix` or `Pack`, a lane takes its rows of each block in small pieces.

That keeps it from tokenizing thousands of documents for one step.
"""

import math
from collections.abc import Iterator

from raydl.streams.cursors import Cursor
from raydl.streams.stages.base import Stage
from raydl.streams.stages.files import FileCursor, FileRows

# Saved cursors count pieces, so these never change.
_PIECES_A_BLOCK = 32
_ROWS_A_PIECE = 256


class Pieces:
    """In its cursors, `block` counts pieces."""

    def __init__(self, files: Stage[FileRows], thinning: int) -> None:
        self._files = files
        self._rows_a_piece = max(_ROWS_A_PIECE // thinning, 1)

    def open(self, cursor: Cursor) -> Iterator[FileRows]:
        at = FileCursor(*cursor)
        first_block, first_piece = divmod(at.block, _PIECES_A_BLOCK)
        for block in self._files.open(at._replace(block=first_block)):
            yield from self._pieces_of(block, first_piece)
            first_piece = 0

    def _pieces_of(self, block: FileRows, first_piece: int) -> Iterator[FileRows]:
        own_rows = range(len(block.parsed.numbers))
        size = max(self._rows_a_piece, math.ceil(len(own_rows) / _PIECES_A_BLOCK))
        count = max(math.ceil(len(own_rows) / size), 1)
        for piece in range(first_piece, count):
            parsed = block.parsed.pick(own_rows[piece * size : (piece + 1) * size])
            number = block.cursor.block * _PIECES_A_BLOCK + piece
            yield block._replace(parsed=parsed, cursor=block.cursor._replace(block=number))


class Head:
    """Yields one piece alone: the first rows of the first block that has any."""

    def __init__(self, files: Stage[FileRows], rows: int) -> None:
        self._files = files
        self._rows = rows

    def open(self, cursor: Cursor) -> Iterator[FileRows]:
        for block in self._files.open(cursor):
            if count := min(len(block.parsed.numbers), self._rows):
                yield block._replace(parsed=block.parsed.pick(range(count)))
                return
