"""Lanes: fixed runs of positions in the global batch, each fed from chunks of its own."""

from typing import Any, NoReturn

import numpy as np

from raydl.errors import ArgumentTypeError, warn
from raydl.samplers.base import BuiltInSampler, Epoch

_MOST_BY_DEFAULT = 64


def default_lanes(batch_size: int, chunks: int) -> int:
    """It never depends on the cluster, or the order would."""
    return 1 << max(min(_MOST_BY_DEFAULT, batch_size, chunks // 4), 1).bit_length() - 1


def lane_bounds(batch_size: int, lanes: int) -> np.ndarray:
    """Lane `n` has the positions from `bounds[n]` up to `bounds[n + 1]`."""
    return np.arange(lanes + 1) * batch_size // lanes


def lanes_of(positions: np.ndarray, batch_size: int, lanes: int) -> np.ndarray:
    return np.searchsorted(lane_bounds(batch_size, lanes), positions, side="right") - 1


def divide(positions: np.ndarray, batch_size: int, lanes: int, readers: int) -> list[int]:
    """Where to cut a rank's positions so that each reader gets whole lanes. Few lanes, few cuts."""
    owners = lanes_of(positions, batch_size, lanes)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    count = min(readers, len(starts))
    return [*starts[np.arange(count) * len(starts) // count].tolist(), len(positions)]


class StreamLanes(BuiltInSampler):
    """Stands where a sampler would for a stream, whose order comes from reading its lanes."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes

    def num_steps(self, epoch: Epoch) -> NoReturn:
        raise ArgumentTypeError("A stream has no indices, and so no plan or dataset of an epoch.")

    def _parameters(self) -> dict[str, Any]:
        return {"lanes": self._lanes}

    def _batches(self, epoch: Epoch, start: int, stop: int) -> NoReturn:
        self.num_steps(epoch)

    def _check_world(self, batch_size: int, world_size: int) -> None:
        if world_size > self._lanes:
            warn(
                f"{world_size} ranks share {self._lanes} lanes, so several read the same files, "
                "though each gets rows of its own. More files, or Stream(lanes=...), avoid it."
            )
