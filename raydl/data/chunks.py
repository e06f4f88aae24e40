from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import compiled


class Chunks(NamedTuple):
    """How a source's samples are stored together."""

    sizes: np.ndarray
    members: np.ndarray | None = None  # The indices, chunk after chunk, unless they just count up.

    @classmethod
    def joined(cls, parts: Sequence[Chunks]) -> Chunks:
        sizes = np.concatenate([part.sizes for part in parts])
        if all(part.members is None for part in parts):
            return cls(sizes)
        starts = np.cumsum([0, *(part.sizes.sum() for part in parts)])
        return cls(
            sizes, np.concatenate([p.indices() + s for p, s in zip(parts, starts, strict=False)])
        )

    def subset(self, indices: np.ndarray) -> Chunks:
        places = indices if self.members is None else np.argsort(self.members)[indices]
        chunks = np.searchsorted(np.cumsum(self.sizes), places, side="right")
        in_order = bool((np.diff(chunks) >= 0).all())
        return Chunks(np.bincount(chunks), None if in_order else np.argsort(chunks, kind="stable"))

    def indices(self) -> np.ndarray:
        return np.arange(self.sizes.sum()) if self.members is None else self.members


def chunk_of(ends: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """For each index, how many of the chunks' `ends` it has reached. None reaches the last."""
    if not compiled.IS_BUILT:
        return np.searchsorted(ends, indices, side="right")
    from raydl import _native

    chunks = np.empty(len(indices), np.int64)
    _native.find_chunks(ends, indices, chunks)
    return chunks
