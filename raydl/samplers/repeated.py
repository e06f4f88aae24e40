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

    _meaning = "puts the copies of a sample into one batch"

    def __init__(self, times: int = 3) -> None:
        self._times = arguments.integer("times", times, 1)

    def _parameters(self) -> dict[str, object]:
        return {"times": self._times}

    def _length(self, epoch: Epoch) -> int:
        return epoch.size

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        size, times = epoch.batch_size, self._times
        sets = size // times if size >= 2 * times else 0  # One set alone would be neighbours.
        single = size - sets * times
        steps, rows = np.divmod(places, size)
        rounds, turns = np.divmod(steps, times)  # A round draws `size` samples.
        # A short last step has fewer sets.
        room = np.minimum(epoch.size - steps * size, size) - single
        period = np.maximum(-(-room // times), 2)
        drawn = np.where(rows < single, rows, single + turns * sets + (rows - single) % period)
        return permute(rounds * size + drawn, epoch.size, key("repeated", epoch.seed, epoch.number))
