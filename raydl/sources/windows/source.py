"""The public source of windows over time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raydl.errors import ArgumentError
from raydl.sources.base import BuiltInSource, data_of
from raydl.sources.map_style import as_source
from raydl.sources.windows.data import WindowsData
from raydl.sources.windows.episodes import lengths_of


class Windows(BuiltInSource):
    """Each row of an indexed source, with some fields taken from the rows before and after it.

    Such a field gains a leading axis, with an entry for each offset. A nested one gains it at its
    leaves. No window crosses an episode: it repeats the first or last row, and `<field>_is_pad`
    marks those entries. All images of a window get one random draw, and a dataset of your own makes
    all its rows with one seed. `split` keeps each episode whole.

    Args:
        episodes: The column that tells the episodes apart, or the number of rows in each. An
            episode's rows must follow one another, in the order of time.
        offsets: For each field, the rows to take, counted from the sample's own. A name may be a
            dotted path. For tuples it is a position, and the masks are appended in this order.
        pad: With False, the samples whose windows would need padding are left out.

    Example:
        steps = sources.Table({"episode": [0, 0, 0, 1], "action": [1.0, 2.0, 3.0, 4.0]})
        windows = sources.Windows(steps, "episode", {"action": range(3)})
        assert windows[1]["action"].tolist() == [2.0, 3.0, 3.0]
        assert windows[1]["action_is_pad"].tolist() == [False, False, True]
    """

    def __init__(
        self,
        source: object,
        episodes: str | ArrayLike,
        offsets: Mapping[Any, Sequence[int] | np.ndarray],
        pad: bool = True,
    ) -> None:
        rows = data_of(as_source(source))
        if rows.traits.has_random_gaps:
            raise ArgumentError(
                "The source is a part from split(), which took rows at random, so windows would "
                "skip steps. Give Windows the whole source and split the windows, which keeps "
                "each episode whole."
            )
        self._windows = WindowsData(rows, lengths_of(rows, episodes), offsets, pad)
        super().__init__(self._windows)

    @property
    def lengths(self) -> np.ndarray:
        """The number of samples in each episode that has any, as `samplers.Sequences` takes it."""
        counts = self._windows.episodes.counts
        return np.asarray(counts[counts > 0])
