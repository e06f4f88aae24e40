"""Defines one stored array, whose rows lie along its first axis."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError
from raydl.storage.access import Storage

UNNAMED = "array"  # The name of an array that has none, as that of a `.npy` file.
Wanted = Collection[str] | None  # The names of some arrays, or `None` for all.


@dataclass(eq=False, kw_only=True)
class StoredArray(ABC):
    """Says where an array is. It holds nothing open, so it can travel to the readers."""

    place: str  # For messages.
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int = 0  # How many rows are stored together. With 0, `take` reads any of them.
    is_remote: bool = False
    is_bfloat16: bool = False  # NumPy has no such type, so `dtype` is uint16.

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def read(self, start: int, stop: int, storage: Storage) -> np.ndarray:
        """Returns consecutive rows. Several threads may call it at once."""

    def take(self, rows: np.ndarray, storage: Storage) -> np.ndarray:
        """Returns any rows of an array without chunks."""
        raise NotImplementedError

    def prefetch(self, rows: np.ndarray, storage: Storage) -> None:
        """Starts the requests that `take` will need."""


def chosen(names: Collection[str], wanted: Wanted, place: object) -> list[str]:
    """Returns the wanted names, all of which must exist."""
    if wanted is None:
        return sorted(names)
    for name in wanted:
        if name not in names:
            raise ArgumentError(
                f"There is no array {name!r} in {place}, only "
                f"{arguments.listed(sorted(names), 40) or 'none'}."
            )
    return list(wanted)


def unreadable(place: str, reason: str) -> ArgumentError:
    return ArgumentError(f"{place} {reason}. Name the other arrays in fields= to leave it out.")
