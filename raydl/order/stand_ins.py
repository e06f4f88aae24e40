"""Says which samples may take the place of a bad or excluded one, and in what order."""

import numpy as np

from raydl.order.schedule import Schedule


class StandIns:
    """The samples that follow one in the source, or in its group if the sampler has groups.

    After a whole group comes the whole source, in one order for all members of the group. So if
    none of them can serve, all rows of their batch get the same stand-in, and still fit together.

    Attributes:
        alike: The distance at which the sample itself comes again.
        count: The greatest distance that is worth trying.
    """

    def __init__(self, index: int, schedule: Schedule, size: int) -> None:
        self._size = size
        self._group = schedule.members_beside(index) if schedule.members_beside else None
        if self._group is None:
            self._place = index
            self.alike = size
            self.count = size
        else:
            # With another type, the search would first convert the whole group.
            self._place = int(self._group.searchsorted(self._group.dtype.type(index)))
            self.alike = len(self._group)
            self.count = len(self._group) + size

    def at(self, distances: np.ndarray) -> np.ndarray:
        places = (self._place + distances) % self.alike
        if self._group is None:
            return places
        beyond = (int(self._group[0]) + distances - self.alike) % self._size
        return np.where(distances <= self.alike, self._group[places].astype(np.int64), beyond)
