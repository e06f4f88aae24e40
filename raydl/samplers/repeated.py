"""The sampler that draws each sample several times, for repeated augmentation."""

import numpy as np

from raydl.core import arguments
from raydl.core.permutation import permute
from raydl.core.randomness import key
from raydl.order.schedule import Epoch
from raydl.samplers.base import FlatSampler


class Repeated(FlatSampler):
    """Repeated augmentation: each sample that is drawn comes `times` times, with its own draws.

    An epoch keeps the source's length, so it sees about one sample in `times`. Copies share a
    global batch, but are never neighbours, which `MixUp` would pair. Rows that do not make a whole
    set of copies are repeated over `times` steps instead. With batches of 7:

        a b c b c b c    a d e d e d e    a f g f g f g    h i j i j i j

    Example:
        raydl.Loader(photos, global_batch_size=1024, sampler=samplers.Repeated(times=3))
    """

    _takes_any_places = True
    _batch_structure = "puts the copies of a sample into one batch"

    def __init__(self, times: int = 3) -> None:
        self._times = arguments.integer("times", times, 1)

    def _parameters(self) -> dict[str, object]:
        return {"times": self._times}

    def _length(self, epoch: Epoch) -> int:
        return epoch.size

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        batch_size = epoch.batch_size
        times = self._times
        # A batch has `singles` rows that recur in the next steps, and then `sets` sets of copies.
        # One set alone would be neighbours.
        sets = batch_size // times if batch_size >= 2 * times else 0
        singles = batch_size - sets * times
        steps, positions = np.divmod(places, batch_size)
        rounds, step_in_round = np.divmod(steps, times)  # A round draws `batch_size` samples.

        rows_in_step = np.minimum(epoch.size - steps * batch_size, batch_size)
        sets_in_step = np.maximum(-(-(rows_in_step - singles) // times), 2)  # Fewer if it is short.
        copied = singles + step_in_round * sets + (positions - singles) % sets_in_step
        draws = rounds * batch_size + np.where(positions < singles, positions, copied)
        return permute(draws, epoch.size, key("repeated", epoch.seed, epoch.number))
