"""The sampler that draws only some indices."""

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.core.permutation import permute
from raydl.core.randomness import key
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler, some_indices


class Subset(FlatSampler):
    """Just these indices, once an epoch.

    Example:
        samplers.Subset(numpy.flatnonzero(photos.labels == 3), shuffle=True)
    """

    _takes_any_places = True

    def __init__(self, indices: ArrayLike, shuffle: bool = False) -> None:
        self._indices = some_indices("indices", indices)
        self._shuffle = arguments.flag("shuffle", shuffle)

    def _parameters(self) -> dict[str, object]:
        return {"indices": self._indices, "shuffle": self._shuffle}

    def _check(self, size: int, batch_size: int) -> None:
        arguments.check_in_range("Subset", self._indices, size)

    def _length(self, epoch: Epoch) -> int:
        return len(self._indices)

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        if self._shuffle:
            places = permute(places, len(self._indices), key("subset", epoch.seed, epoch.number))
        return self._indices[places]
