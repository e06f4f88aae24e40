"""Turns the excluded samples of a global batch into fillers."""

from typing import NamedTuple

import numpy as np

from raydl.data.origins import are_among
from raydl.order.plan import Sampling
from raydl.order.schedule import IDLE, GlobalBatch
from raydl.order.stand_ins import StandIns


class Thinned(NamedTuple):
    """A global batch without its excluded samples."""

    indices: np.ndarray  # Another sample stands in for each of them.
    is_excluded: np.ndarray
    lost_rows: int  # How many of them would have been real rows.


def thinned(batch: GlobalBatch, sampling: Sampling) -> Thinned:
    """A filler repeats its nearest neighbour, which the sampler has found fit for this batch."""
    is_excluded = are_among(batch.indices, sampling.excluded)
    if not is_excluded.any():
        return Thinned(batch.indices, is_excluded, lost_rows=0)
    kept = np.flatnonzero(~is_excluded)
    if len(kept):
        before = np.searchsorted(kept, np.arange(len(is_excluded)), side="right") - 1
        indices = batch.indices[kept[np.maximum(before, 0)]]
    else:
        indices = np.full_like(batch.indices, _next_kept(int(batch.indices[0]), sampling))
    is_real = True if batch.began is None else batch.began != IDLE
    return Thinned(indices, is_excluded, lost_rows=int(np.count_nonzero(is_excluded & is_real)))


def _next_kept(index: int, sampling: Sampling) -> int:
    stand_ins = StandIns(index, sampling.schedule, sampling.size)
    # An excluded sample may come twice: in its group, and in the whole source.
    following = stand_ins.at(np.arange(2 * len(sampling.excluded) + 2))
    return int(following[are_among(following, sampling.excluded).argmin()])
