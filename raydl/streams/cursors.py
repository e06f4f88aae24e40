"""Cursors say where a lane can resume. Saved states hold them, so their forms never change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

# JSON values that only the stream or stage which made them can read. An empty one is the beginning.
Cursor = tuple[Any, ...]


class LaneCursor(NamedTuple):
    """Describes consecutive rows of a lane, and how to read them again.

    The rows form one or more windows, and the lane can resume at the start of each.

    Attributes:
        start: The number of the first row in the lane.
        length: How many rows there are.
        size: How many rows a window has.
        first: The stream's own cursor of the first row, or `None` at the end of the lane. If there
            are several windows, its last value counts rows, so it gives their cursors too.
        are_last: Whether the lane is known to end after these rows.
        note: JSON values that a mix needs to go on in another way. See `StreamData.saved_note`.
    """

    start: int = 0
    length: int = 0
    size: int = 0
    first: Cursor | None = ()
    are_last: bool = False
    note: Any = None

    @classmethod
    def one(cls, start: int, length: int, first: Cursor, note: Any = None) -> LaneCursor:
        """Returns the cursor of a single window."""
        return cls(start, length, size=length, first=first, note=note)

    @classmethod
    def end(cls, start: int) -> LaneCursor:
        """Returns the cursor at the end of a lane that has `start` rows."""
        return cls(start, first=None, are_last=True)

    @classmethod
    def restored(cls, saved: Sequence[Any], row: int) -> LaneCursor:
        """Reads what `saved` wrote. The window was saved because it holds `row`."""
        start, *first = saved
        if not first:
            return cls.end(start)
        if first == [None]:
            return cls(start)
        return cls.one(start, length=row - start + 1, first=tuple(first))

    @property
    def stop(self) -> int:
        return self.start + self.length

    @property
    def is_end(self) -> bool:
        return self.first is None

    def saved(self) -> list[Any]:
        """Returns the JSON values that a state holds of it."""
        if self.first == ():  # A lane that has just been added, and has read nothing.
            return [self.start, None]
        return [self.start, *(self.first or ())]

    def holding(self, row: int) -> LaneCursor | None:
        """Returns the one window that holds a row, or the lane's end if the row lies beyond it."""
        if self.first is None:
            return self if row >= self.start else None
        if not self.start <= row < self.stop:
            return None
        rows_before = (row - self.start) // self.size * self.size
        return LaneCursor(
            start=self.start + rows_before,
            length=min(self.size, self.length - rows_before),
            size=self.size,
            first=advanced(self.first, rows_before),
            note=self.note,
        )


def advanced(cursor: Cursor, rows: int) -> Cursor:
    """Moves on a cursor whose last value counts rows."""
    if not rows:
        return cursor
    return (*cursor[:-1], cursor[-1] + rows)


def check_counts(values: Sequence[object], length: int) -> None:
    """Raises a `ValueError` unless the values are that many counts."""
    are_counts = all(type(each) is int and each >= 0 for each in values)
    if len(values) != length or not are_counts:
        raise ValueError(values)
