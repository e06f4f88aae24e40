"""Finds the episodes of a source, and the rows that each window takes from its episode."""

from typing import NamedTuple

import numpy as np

from raydl.core import arguments, labels
from raydl.data.base import IndexedData
from raydl.errors import ArgumentError


class Steps(NamedTuple):
    """Where some windows' steps lie. Both arrays have the shape (windows, offsets)."""

    rows: np.ndarray
    is_pad: np.ndarray


class Episodes:
    """Numbers the samples: one for each row, less `before` and `after` at each episode's ends."""

    def __init__(self, lengths: np.ndarray, before: int = 0, after: int = 0) -> None:
        self.lengths = lengths
        self.counts = np.maximum(lengths - before - after, 0)  # Of each episode's samples.
        self._before = before
        self._first_rows = np.cumsum(lengths) - lengths
        self._ends = np.cumsum(self.counts)
        self._shifts = self._first_rows + before - (self._ends - self.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def numbers_of(self, indices: np.ndarray) -> np.ndarray:
        """Returns the episode of each sample."""
        return np.searchsorted(self._ends, indices, side="right")

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        """Returns each sample's own row, which is the one at offset 0."""
        return np.asarray(indices + self._shifts[self.numbers_of(indices)])

    def rows_with_margins(self, indices: np.ndarray) -> np.ndarray:
        """Returns the samples' own rows, and those before a first sample or after a last one."""
        numbers = self.numbers_of(indices)
        rows = self.rows_of(indices)
        first_rows = self._first_rows[numbers]
        is_first = rows == first_rows + self._before
        is_last = indices == self._ends[numbers] - 1
        starts = np.where(is_first, first_rows, rows)
        stops = np.where(is_last, first_rows + self.lengths[numbers], rows + 1)
        counts = stops - starts
        return np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)

    def samples_at(self, rows: np.ndarray) -> np.ndarray:
        """Undoes `rows_of`, and leaves out the rows that have no sample."""
        numbers = np.searchsorted(self._first_rows, rows, side="right") - 1
        within = rows - self._first_rows[numbers] - self._before
        has_sample = (within >= 0) & (within < self.counts[numbers])
        return np.asarray((rows - self._shifts[numbers])[has_sample])

    def samples_before(self, rows: np.ndarray, offset: int) -> np.ndarray:
        """Counts the samples whose step at this offset lies before each of the rows."""
        numbers = np.searchsorted(self._first_rows, rows, side="right") - 1
        counts = self.counts[numbers]
        within = rows - self._first_rows[numbers]
        earlier = np.clip(within - offset - self._before, 0, counts)
        earlier = np.where(within == 0, 0, earlier)
        earlier = np.where(within == self.lengths[numbers], counts, earlier)
        return np.asarray(self._ends[numbers] - counts + earlier)

    def steps(self, indices: np.ndarray, offsets: np.ndarray) -> Steps:
        numbers = self.numbers_of(indices)[:, None]
        wanted = indices[:, None] + self._shifts[numbers] + offsets
        first = self._first_rows[numbers]
        rows = np.minimum(np.maximum(wanted, first), first + self.lengths[numbers] - 1)
        return Steps(rows, is_pad=rows != wanted)


def lengths_of(source: IndexedData, episodes: object) -> np.ndarray:
    """Checks the argument `episodes`, and returns each episode's number of rows."""
    if isinstance(episodes, str):
        return _runs_of_column(source, episodes)
    lengths = arguments.integers("episodes", episodes)
    if (lengths < 0).any():
        raise ArgumentError(f"episodes has the length {lengths.min()}, which is negative.")
    if lengths.sum() != len(source):
        raise ArgumentError(
            f"The lengths in episodes add up to {lengths.sum():,}, but the source has "
            f"{len(source):,} rows.{_advice_on(lengths, len(source))}"
        )
    return lengths


def _advice_on(lengths: np.ndarray, rows: int) -> str:
    if len(lengths) == rows:
        return " If these say which episode each row is of, give the name of their column."
    if len(lengths) and lengths[-1] == rows:
        return " If these are the episodes' ends, pass numpy.diff(ends, prepend=0)."
    return ""


def _runs_of_column(source: IndexedData, name: str) -> np.ndarray:
    values = source.column(name)
    if values.shape[1:] == (1,):  # TFRecord has only lists.
        values = values[:, 0]
    episodes = labels.group(f"The column {name!r}", values)
    numbers = np.empty(len(values), np.int64)
    numbers[episodes.members] = np.repeat(np.arange(len(episodes.sizes)), episodes.sizes)
    parts = source.part_numbers()
    if parts is not None:  # Each source of a `Concat` counts its episodes by itself.
        numbers += parts * len(episodes.sizes)

    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    _, first_runs = np.unique(numbers[starts], return_index=True)
    if len(first_runs) < len(starts):
        again = int(np.delete(starts, first_runs)[0])
        last = int(np.flatnonzero(numbers[:again] == numbers[again])[-1])
        (episode,) = values[again : again + 1].tolist()
        raise ArgumentError(
            f"The rows of an episode must follow one another, but {name!r} is {episode!r} in row "
            f"{last:,} and then again in row {again:,}. Sort the rows by episode and time, as "
            "source.subset(order) does. Shuffle and split the windows, and not their source."
        )
    return np.diff(starts, append=len(values))
