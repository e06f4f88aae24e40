"""The sampler that keeps the source's order."""

import numpy as np

from raydl.order.schedule import Epoch, Schedule
from raydl.samplers.base import FlatSampler


class Sequential(FlatSampler):
    """Every sample once an epoch, in the source's order.

    Example:
        raydl.Loader(held_out, global_batch_size=256, sampler=samplers.Sequential())
    """

    _is_quick = True
    _takes_any_places = True

    def _as_schedule(self) -> Schedule:
        return super()._as_schedule()._replace(shuffles=False)

    def _length(self, epoch: Epoch) -> int:
        return epoch.size

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        return places
