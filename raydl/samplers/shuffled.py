"""The sampler that is the default for sources with random access."""

import numpy as np

from raydl.core.permutation import permute
from raydl.core.randomness import key
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler


class Shuffled(FlatSampler):
    """Every sample once an epoch, in a new order each time, using constant memory.

    Example:
        raydl.Loader(photos, global_batch_size=256, sampler=samplers.Shuffled(), seed=7)
    """

    _is_quick = True
    _takes_any_places = True

    def _length(self, epoch: Epoch) -> int:
        return epoch.size

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        return permute(places, epoch.size, key("shuffled", epoch.seed, epoch.number))
