"""Millions of names in two arrays, which Ray shares among the processes of a node."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Strings(Sequence[str]):
    """A read-only list of strings that all begin with `prefix`."""

    data: np.ndarray
    offsets: np.ndarray
    prefix: str = ""

    @classmethod
    def of(cls, strings: Iterable[str], prefix: str = "") -> Strings:
        encoded = [os.fsencode(string) for string in strings]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets, prefix)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self.prefix + self.suffix(chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 6 else f"[{self[0]!r}, ... {len(self) - 1:,} more]"

    def suffix(self, index: int) -> str:
        return os.fsdecode(self.data[self.offsets[index] : self.offsets[index + 1]].tobytes())

    def take(self, indices: Iterable[int]) -> Strings:
        return Strings.of(map(self.suffix, indices), self.prefix)
