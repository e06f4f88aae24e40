"""One field of `ArrayFiles`: the rows of an array from each file, one after another."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydl.errors import DataError
from raydl.formats.arrays.base import StoredArray
from raydl.storage.access import Storage
from raydl.storage.listing import Listing

_ROWS_MEASURED = 8
_MOST_BYTES_KEPT = 64 << 20  # Of a remote field. A request for each label would be a waste.


class Field:
    """`files` has one file for each of the `parts`, unless the user has opened those."""

    def __init__(
        self, parts: Sequence[StoredArray], files: Listing | None, storage: Storage
    ) -> None:
        self.parts = parts
        self.files = files
        self.starts = np.cumsum([0, *map(len, parts)], dtype=np.int64)
        # A writer that has no rows often does not know their shape.
        filled = [part for part in parts if len(part)] or parts
        self._first = filled[0]
        for part in filled:
            if _kind_of(part) != self.kind:
                raise DataError(
                    f"The rows of {part.place} are {_kind_of(part)}, but those of "
                    f"{self._first.place} are {self.kind}. If the files are different fields, name "
                    'them, as in ArrayFiles({"image": "x.npy", "label": "y.npy"}).'
                )
        self.row_bytes = _row_bytes(self._first, storage)
        self._is_kept = self._first.is_remote and self.row_bytes * len(self) <= _MOST_BYTES_KEPT

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def kind(self) -> str:
        return _kind_of(self._first)

    def part_at(self, index: int) -> tuple[StoredArray, int]:
        """Returns the array that has this row, and the row's number in it."""
        number = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[number], index - int(self.starts[number])

    def read(self, start: int, stop: int, storage: Storage) -> np.ndarray:
        """Returns consecutive rows of one part."""
        part, row = self.part_at(start)
        return part.read(row, row + stop - start, storage)

    def take(self, indices: np.ndarray, storage: Storage) -> np.ndarray:
        """Returns any rows, if no part has chunks."""
        if len(self.parts) == 1:
            return self._take_from(self._first, indices, storage)
        places = []
        values = []
        for part, own, rows in self._by_part(indices):
            places.append(own)
            values.append(self._take_from(part, rows, storage))
        join = np.ma.concatenate if any(map(np.ma.isMA, values)) else np.concatenate
        return join(values)[np.argsort(np.concatenate(places))]

    def prefetch(self, indices: np.ndarray, storage: Storage) -> None:
        if self._first.is_remote and not self._is_kept:
            for part, _, rows in self._by_part(indices):
                part.prefetch(rows, storage)

    def as_column(self, values: np.ndarray) -> object:
        if not self._first.is_bfloat16:
            return values
        import torch

        return torch.from_numpy(values.copy()).view(torch.bfloat16)

    def _take_from(self, part: StoredArray, rows: np.ndarray, storage: Storage) -> np.ndarray:
        if not self._is_kept or storage.is_a_trial:
            return part.take(rows, storage)
        if part not in storage.shared:
            storage.shared[part] = part.read(0, len(part), storage)
        return storage.shared[part][rows]

    def _by_part(self, indices: np.ndarray) -> Iterator[tuple[StoredArray, np.ndarray, np.ndarray]]:
        """Yields each part, the places of its rows among the indices, and their numbers in it."""
        numbers = np.searchsorted(self.starts, indices, side="right") - 1
        order = np.argsort(numbers, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            number = numbers[places[0]]
            yield self.parts[number], places, indices[places] - self.starts[number]


def _kind_of(array: StoredArray) -> str:
    """Describes a row, except for what no batch shows: the byte order, and the width of text."""
    name = "bfloat16" if array.is_bfloat16 else _name_of(array.dtype)
    return f"{name} of shape {array.shape[1:]}"


def _name_of(dtype: np.dtype) -> str:
    if dtype.names:
        return str({name: _name_of(dtype[name]) for name in dtype.names})
    return {"U": "text", "T": "text", "S": "bytes"}.get(dtype.kind, dtype.name)


def _row_bytes(array: StoredArray, storage: Storage) -> int:
    """Values of varying length are judged from the first few."""
    if array.dtype.kind not in "OT" or not len(array):
        return math.prod(array.shape[1:]) * array.dtype.itemsize
    rows = array.read(0, min(len(array), _ROWS_MEASURED), storage)
    sizes = (np.asarray(value).nbytes for value in rows.ravel().tolist())
    return sum(sizes) // len(rows)
