"""A stream's rows travel as columns, together with where each row came from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import numpy as np
from typing_extensions import NamedTuple

from raydl.core import columns
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns
from raydl.core.failure import Failure
from raydl.errors import SampleError

ROW_BITS = 40  # A row's ID holds its number in these low bits, and its file's number above them.

# The values that `Rows.drawn` has for each row and source.
COUNT = 0
PASS = 1
TOKENS = 2

# Reduces rows to what the next stage needs. One that it cannot use becomes a `Failure`.
Narrow = Callable[[Columns], Columns]
# Is told how many rows were read, and which of them were bad.
OnScan = Callable[[int, list[SampleError]], None]
At = TypeVar("At", covariant=True)


class Rows(NamedTuple):
    """Some rows of a lane.

    Attributes:
        columns: Their values.
        ids: Each row's file and number, by which an error names it.
        drawn: Only in a mix, for its statistics. For each row and source, it holds the `COUNT` of
            the source's rows that begin in this row, the source's `PASS`, counted from 1, and how
            many `TOKENS` it has in a packed row.
    """

    columns: Columns
    ids: np.ndarray
    drawn: np.ndarray | None = None

    @classmethod
    def none(cls) -> Rows:
        return cls(Columns.of_rows([]), np.empty(0, np.int64))

    @classmethod
    def join(
        cls, parts: Sequence[Rows], order: np.ndarray | None = None, pool: BufferPool | None = None
    ) -> Rows:
        """Concatenates the parts. With `order`, keeps only those rows, in that order."""
        if not parts:
            return cls.none()
        values = columns.join([part.columns for part in parts], pool, order)
        ids = _joined([part.ids for part in parts], order)
        if parts[0].drawn is None:
            return cls(values, ids)
        drawn = _joined([part.drawn for part in parts if part.drawn is not None], order)
        return cls(values, ids, drawn)

    def pick(self, rows: slice | np.ndarray) -> Rows:
        drawn = None if self.drawn is None else self.drawn[rows]
        return Rows(self.columns[rows], self.ids[rows], drawn)

    def without_failures(self, narrow: Narrow | None) -> tuple[Rows, list[tuple[int, Failure]]]:
        """Returns the good rows, narrowed, and the ID and failure of each other one."""
        narrowed = narrow(self.columns) if narrow else self.columns
        failures = narrowed.failures()
        if not failures:
            return self._replace(columns=narrowed), []
        others = np.delete(np.arange(len(self.ids)), list(failures))
        good, later = self.pick(others).without_failures(narrow)
        return good, [(int(self.ids[row]), failure) for row, failure in failures.items()] + later


class Chunk(NamedTuple, Generic[At]):
    """Consecutive rows of a lane, and the cursor at which they are found again."""

    rows: Rows
    cursor: At


def count_rows(parts: Sequence[Rows]) -> int:
    return sum(len(part.ids) for part in parts)


def drawn_once(count: int, pass_number: int = 0) -> np.ndarray:
    """Returns `Rows.drawn` for rows that each are one row of one source."""
    drawn = np.zeros((count, 1, 3), np.int32)
    drawn[..., COUNT] = 1
    drawn[..., PASS] = pass_number + 1
    return drawn


def ignore_scan(count: int, bad: list[SampleError]) -> None:
    """The `OnScan` of a look at some rows outside a run."""


def _joined(arrays: list[np.ndarray], order: np.ndarray | None) -> np.ndarray:
    whole = np.concatenate(arrays)
    return whole if order is None else whole.take(order, axis=0)
