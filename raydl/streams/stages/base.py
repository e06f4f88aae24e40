"""What a stage is, and the cursors of those that there are. Saved states hold these integers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from typing_extensions import NamedTuple

from raydl.core import columns
from raydl.core.columns import Columns
from raydl.core.failure import Failure

Cursor = TypeVar("Cursor")
From = TypeVar("From", contravariant=True)
Item = TypeVar("Item", covariant=True)
# Reduces rows to what the next stage needs. One that it cannot use becomes a `Failure`.
Narrow = Callable[[Columns], Columns]


class Stage(Protocol[From, Item]):
    def open(self, cursor: From) -> Iterator[Item]:
        """All that follows a cursor. Each item has the cursor at which it is found again."""


class FileCursor(NamedTuple):
    pass_number: int = 0
    file: int = 0  # Among the lane's files of that pass.
    block: int = 0


class RowCursor(NamedTuple):
    pass_number: int = 0
    file: int = 0
    block: int = 0
    kept: int = 0  # The rows before this one that `preprocess` has kept of the block.

    @property
    def of_block(self) -> FileCursor:
        return FileCursor(self.pass_number, self.file, self.block)


class LaneCursor(NamedTuple):
    """`length` rows of a lane from `start` on. The lane can resume after every `size` of them.

    `first` is the cursor of the first row, as JSON values. If there are several windows, its last
    value counts rows. It is empty at the lane's beginning, and `None` at its end.
    """

    start: int = 0
    length: int = 0
    size: int = 0
    first: tuple[Any, ...] | None = ()
    are_last: bool = False

    @classmethod
    def one(cls, start: int, length: int, first: tuple[Any, ...]) -> LaneCursor:
        return cls(start, length, length, first)

    @classmethod
    def end(cls, start: int) -> LaneCursor:
        return cls(start, 0, 0, None, are_last=True)

    @classmethod
    def restored(cls, saved: Sequence[Any], row: int) -> LaneCursor:
        """The window that was saved because it holds `row`, and so is at least that long."""
        start, *first = saved
        return cls.one(start, row - start + 1, tuple(first)) if first else cls.end(start)

    def saved(self) -> list[Any]:
        return [self.start, *(self.first or ())]

    def holding(self, row: int) -> LaneCursor | None:
        """The one window that holds a row, or the lane's end if the row lies beyond it."""
        if self.first is None:
            return self if row >= self.start else None
        if not self.start <= row < self.start + self.length:
            return None
        before = (row - self.start) // self.size * self.size
        first = (*self.first[:-1], self.first[-1] + before) if before else self.first
        return LaneCursor(
            self.start + before, min(self.size, self.length - before), self.size, first
        )


class Rows(NamedTuple):
    columns: Columns
    ids: np.ndarray  # Each row's file and number.
    # In a mix, for each row and source: how many of its rows begin here, and in which pass.
    drawn: np.ndarray | None = None

    @classmethod
    def join(cls, parts: list[Rows], order: np.ndarray | None = None) -> Rows:
        """All their rows, or those that `order` names."""
        if not parts:
            return cls(Columns.of_rows([]), np.empty(0, np.int64))

        def joined(arrays: list[Any]) -> np.ndarray:
            whole = np.concatenate(arrays)
            return whole if order is None else whole.take(order, axis=0)

        return cls(
            columns.join([part.columns for part in parts], order=order),
            joined([part.ids for part in parts]),
            None if parts[0].drawn is None else joined([part.drawn for part in parts]),
        )

    def pick(self, rows: slice | np.ndarray) -> Rows:
        drawn = None if self.drawn is None else self.drawn[rows]
        return Rows(self.columns[rows], self.ids[rows], drawn)

    def sifted(self, narrow: Narrow | None) -> tuple[Rows, list[tuple[int, Failure]]]:
        """The good rows, and the ID and failure of each other one."""
        narrowed = narrow(self.columns) if narrow else self.columns
        failures = narrowed.failures()
        if not failures:
            return self._replace(columns=narrowed), []
        good, _ = self.pick(np.delete(np.arange(len(self.ids)), list(failures))).sifted(narrow)
        return good, [(int(self.ids[row]), failure) for row, failure in failures.items()]


class Chunk(NamedTuple, Generic[Cursor]):
    rows: Rows
    cursor: Cursor
