"""What a stage is, and the cursors of those that there are. Saved states hold these integers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from raydl.core import columns
from raydl.core.columns import Columns

Cursor = TypeVar("Cursor")
From = TypeVar("From", contravariant=True)
Item = TypeVar("Item", covariant=True)


class Stage(Protocol[From, Item]):
    def open(self, cursor: From) -> Iterator[Item]:
        """All that follows a cursor. Each item has the cursor at which it is found again."""


class FileCursor(NamedTuple):
    pass_number: int = 0
    file: int = 0  # Among the lane's files of that pass.
    block: int = 0


class RowCursor(NamedTuple):
    block: FileCursor = FileCursor()
    kept: int = 0  # The rows before this one that `preprocess` has kept of the block.

    def skip(self, rows: int) -> RowCursor:
        return RowCursor(self.block, self.kept + rows)


class Windows(NamedTuple):
    """`length` rows of a lane from `start` on, shuffled `size` at a time.

    All of these windows begin in the block of `first`. Without one, the lane ends at `start`.
    """

    start: int
    length: int
    size: int
    first: RowCursor | None
    are_last: bool = False

    @classmethod
    def end(cls, start: int) -> Windows:
        return cls(start, 0, 0, None, are_last=True)

    def holding(self, row: int) -> Windows | None:
        """The one window that holds a row, or the lane's end if the row lies beyond it."""
        if row < self.start or (self.first and row >= self.start + self.length):
            return None
        if self.first is None:
            return self
        before = (row - self.start) // self.size * self.size
        length = min(self.size, self.length - before)
        return Windows(self.start + before, length, self.size, self.first.skip(before))


class Rows(NamedTuple):
    columns: Columns
    ids: np.ndarray  # Each row's file and number.

    @classmethod
    def join(cls, parts: list[Rows], order: np.ndarray | None = None) -> Rows:
        """All their rows, or those that `order` names."""
        if not parts:
            return cls(Columns.of_rows([]), np.empty(0, np.int64))
        ids = np.concatenate([part.ids for part in parts])
        joined = columns.join([part.columns for part in parts], order=order)
        return cls(joined, ids if order is None else ids.take(order))

    def pick(self, rows: slice | np.ndarray) -> Rows:
        return Rows(self.columns[rows], self.ids[rows])


class Chunk(NamedTuple, Generic[Cursor]):
    rows: Rows
    cursor: Cursor
