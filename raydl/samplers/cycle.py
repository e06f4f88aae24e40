"""The sampler that passes over some indices again and again."""

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import arguments
from raydl.core.permutation import cycle
from raydl.core.randomness import key
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler, some_indices


class Cycle(FlatSampler):
    """Passes over the indices, each shuffled anew. An epoch goes on where the last one ended.

    An epoch has `num_samples` samples, or no end if that is `None`.

    Example:
        samplers.Cycle(range(len(photos)), num_samples=100_000)
    """

    _takes_any_places = True

    def __init__(
        self, indices: ArrayLike, num_samples: int | None = None, shuffle: bool = True
    ) -> None:
        self._indices = some_indices("indices", indices)
        self._num_samples = arguments.optional_integer("num_samples", num_samples, 1)
        self._shuffle = arguments.flag("shuffle", shuffle)

    def _parameters(self) -> dict[str, object]:
        return {
            "indices": self._indices,
            "num_samples": self._num_samples,
            "shuffle": self._shuffle,
        }

    def _check(self, size: int, batch_size: int) -> None:
        arguments.check_in_range("Cycle", self._indices, size)

    def _length(self, epoch: Epoch) -> int | None:
        return self._num_samples

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        if self._num_samples is None:  # Each endless epoch has passes of its own.
            draws = places
            passes_key = key("cycle", epoch.seed, epoch.number)
        else:
            draws = places + epoch.number * self._num_samples
            passes_key = key("cycle", epoch.seed, 0)
        drawn = cycle(draws, len(self._indices), passes_key if self._shuffle else None)
        return self._indices[drawn]
