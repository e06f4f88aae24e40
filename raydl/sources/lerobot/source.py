"""The public source of LeRobot's datasets."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from raydl import media
from raydl.core import arguments
from raydl.data.base import IndexedData, require_columns
from raydl.errors import ArgumentError
from raydl.formats.lerobot import stats
from raydl.formats.lerobot.folder import Folder
from raydl.formats.lerobot.metadata import EpisodeTable, Metadata
from raydl.sources.base import BuiltInSource
from raydl.sources.lerobot.data import TASK, LeRobotData
from raydl.sources.other_formats import reads
from raydl.sources.windows.data import WindowsData


class LeRobot(BuiltInSource):
    """The steps of a LeRobot dataset of version 2.0, 2.1 or 3.0. Videos need `raydl[video]`.

    A sample has the dataset's features and the text of its `task`. A video gives the uint8 CHW
    frame at the step's timestamp, or float32 millimetres if it holds depth. An image that is stored
    in Parquet gives its file, for `Decode`. `split` keeps each episode whole.

    Args:
        root: The folder that holds `meta/`, or a URI such as "hf://datasets/owner/name".
        offsets: For each field, the steps to take, as in `Windows`.
        episodes: The numbers of the episodes to read. They come in ascending order.
        fields: The features to read, and "task". Other cameras are not decoded, and need not exist.
        pad: With False, the steps whose windows would need padding are left out.
        tolerance: A step with no frame within so many seconds of its timestamp is a bad sample.

    Attributes:
        fps: The steps in a second.
        cameras: The fields that hold colour images.
        episodes: The number of each episode that has samples.
        lengths: How many each of those has, as `samplers.Sequences` takes it.

    Example:
        steps = sources.LeRobot("robot", {"observation.images.top": [-1, 0], "action": range(16)})
        raydl.Loader(steps, global_batch_size=8, transform=[T.RandomCrop(56)])
    """

    @reads()
    def __init__(
        self,
        root: str | os.PathLike[str],
        offsets: Mapping[str, Sequence[int] | np.ndarray] | None = None,
        *,
        episodes: ArrayLike | None = None,
        fields: str | Sequence[str] | None = None,
        pad: bool = True,
        tolerance: float = 1e-4,
        filesystem: object = None,
    ) -> None:
        tolerance = arguments.number("tolerance", tolerance, 0)
        self._folder = Folder(root, filesystem)
        metadata = Metadata.read(self._folder)
        chosen = _chosen_episodes(metadata.episodes, episodes)
        names = _chosen_fields(metadata, fields)
        if any(name in chosen.footage for name in names):
            media.require_pyav("Reading the videos of LeRobot")

        self._version = metadata.version
        self.fps = metadata.fps
        self.cameras = [name for name in names if _is_camera(metadata, name)]
        counts = chosen.lengths
        data: IndexedData = LeRobotData(self._folder, metadata, chosen, names, tolerance)
        if offsets is not None:
            data = WindowsData(data, chosen.lengths, offsets, pad)
            counts = data.episodes.counts
        self.episodes = chosen.numbers[counts > 0]
        self.lengths = counts[counts > 0]
        super().__init__(data)

    @cached_property
    def stats(self) -> stats.Stats:
        """For each feature, the "mean", "std", "min" and "max" that the dataset has stored.

        They are of all its episodes. Those of images have the shape (3, 1, 1), for values up to 1.
        """
        return stats.read(self._folder, self._version)


def _chosen_episodes(stored: EpisodeTable, episodes: ArrayLike | None) -> EpisodeTable:
    wanted = stored.numbers if episodes is None else arguments.integers("episodes", episodes)
    if not len(wanted):
        raise ArgumentError("There are no episodes to read.")
    if (unknown := np.setdiff1d(wanted, stored.numbers)).size:
        raise ArgumentError(
            f"There is no episode {unknown[0]}. The dataset has "
            f"{arguments.listed(stored.numbers.tolist(), 6)}."
        )
    return stored.take(np.flatnonzero(np.isin(stored.numbers, wanted)))


def _chosen_fields(metadata: Metadata, fields: object) -> list[str]:
    existing = list(dict.fromkeys([*metadata.features, TASK]))
    if fields is None:
        return existing
    names = list(dict.fromkeys(arguments.names("fields", fields)))
    if not names:
        raise ArgumentError("fields is empty. To read all of them, leave it out.")
    return require_columns(names, existing)


def _is_camera(metadata: Metadata, name: str) -> bool:
    feature = metadata.features.get(name)
    return feature is not None and feature.dtype in ("video", "image") and not feature.is_depth
