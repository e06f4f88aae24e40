"""Turns the excluded samples of a global batch into fillers."""

from typing import NamedTuple

import numpy as np

from raydl.data.origins import are_among
from raydl.order.schedule import IDLE, GlobalBatch


class Thinned(NamedTuple):
    """A global batch without its excluded samples."""

    indices: np.ndarray  # Another sample stands in for each of them.
    is_excluded: np.ndarray
    lost_rows: int  # How many of them would have been real rows.


def thinned(batch: GlobalBatch, excluded: np.ndarray, size: int) -> Thinned:
    """A filler repeats its nearest neighbour, which the sampler has found fit for this batch."""
    is_excluded = are_among(batch.indices, excluded)
    if not is_excluded.any():
        return Thinned(batch.indices, is_excluded, lost_rows=0)
    kept = np.flatnonzero(~is_excluded)
    if len(kept):
        before = np.searchsorted(kept, np.arange(len(is_excluded)), side="right") - 1
        indices = batch.indices[kept[np.maximum(before, 0)]]
    else:
        indices = np.full_like(batch.indices, _next_kept(int(batch.indices[0]), excluded, size))
    is_real = True if batch.began is None else batch.began != IDLE
    return Thinned(indices, is_excluded, lost_rows=int(np.count_nonzero(is_excluded & is_real)))


def _next_kept(index: int, excluded: np.ndarray, size: int) -> int:
    following = (index + np.arange(len(excluded) + 1)) % size
    return int(following[are_among(following, excluded).argmin()])
