"""Says which positions of a global batch belong to which lane.

A lane is a fixed stretch of positions that is fed from chunks of its own. So a rank or a reader
that has whole lanes reads only their chunks. A batch of 10 rows in 4 lanes:

    position   0 1 | 2 3 4 | 5 6 | 7 8 9
    lane        0  |   1   |  2  |   3
"""

from functools import lru_cache

import numpy as np

USUAL_LANES = 64  # A stream with more makes each hold less, so that memory stays the same.
MOST_LANES_OF_A_STREAM = 1024
_FEWEST_CHUNKS_PER_LANE = 4


def default_lanes(batch_size: int, chunks: int) -> int:
    """Returns a power of two. It never depends on the cluster, or the order would."""
    most = min(USUAL_LANES, batch_size, chunks // _FEWEST_CHUNKS_PER_LANE)
    exponent = max(most, 1).bit_length() - 1
    return 2**exponent


def lane_bounds(batch_size: int, lanes: int) -> np.ndarray:
    """Returns bounds such that lane `n` has the positions from `bounds[n]` to `bounds[n + 1]`."""
    return np.arange(lanes + 1) * batch_size // lanes


@lru_cache
def lane_widths(batch_size: int, lanes: int) -> tuple[int, ...]:
    """Returns how many positions each lane has."""
    return tuple(np.diff(lane_bounds(batch_size, lanes)).tolist())


def lanes_of(positions: np.ndarray, batch_size: int, lanes: int) -> np.ndarray:
    """Returns the lane of each position."""
    return np.searchsorted(lane_bounds(batch_size, lanes), positions, side="right") - 1


def divide(positions: np.ndarray, batch_size: int, lanes: int, readers: int) -> list[int]:
    """Returns where to cut a rank's positions so that each reader gets whole lanes.

    The cuts begin with 0 and end with `len(positions)`. With few lanes, some readers get no part.
    """
    lane_at = lanes_of(positions, batch_size, lanes)
    lane_starts = np.flatnonzero(np.diff(lane_at, prepend=-1))
    parts = min(readers, len(lane_starts))
    first_lanes = np.arange(parts) * len(lane_starts) // parts
    return [*lane_starts[first_lanes].tolist(), len(positions)]
