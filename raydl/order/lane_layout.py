"""Lanes: fixed runs of positions in the global batch, each fed from chunks of its own."""

from functools import lru_cache

import numpy as np

_MOST_BY_DEFAULT = 64


def default_lanes(batch_size: int, chunks: int) -> int:
    """It never depends on the cluster, or the order would."""
    return 1 << max(min(_MOST_BY_DEFAULT, batch_size, chunks // 4), 1).bit_length() - 1


def lane_bounds(batch_size: int, lanes: int) -> np.ndarray:
    """Lane `n` has the positions from `bounds[n]` up to `bounds[n + 1]`."""
    return np.arange(lanes + 1) * batch_size // lanes


@lru_cache
def lane_widths(batch_size: int, lanes: int) -> tuple[int, ...]:
    return tuple(np.diff(lane_bounds(batch_size, lanes)).tolist())


def lanes_of(positions: np.ndarray, batch_size: int, lanes: int) -> np.ndarray:
    return np.searchsorted(lane_bounds(batch_size, lanes), positions, side="right") - 1


def divide(positions: np.ndarray, batch_size: int, lanes: int, readers: int) -> list[int]:
    """Where to cut a rank's positions so that each reader gets whole lanes. Few lanes, few cuts."""
    owners = lanes_of(positions, batch_size, lanes)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    count = min(readers, len(starts))
    return [*starts[np.arange(count) * len(starts) // count].tolist(), len(positions)]
