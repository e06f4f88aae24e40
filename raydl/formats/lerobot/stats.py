"""Reads the statistics that LeRobot has stored with a dataset."""

from collections import defaultdict
from typing import Any

import numpy as np

from raydl.errors import PathError
from raydl.formats.lerobot.folder import Folder

Stats = dict[str, dict[str, np.ndarray]]
_OF_ALL = "meta/stats.json"
_BY_EPISODE = "meta/episodes_stats.jsonl"


def read(folder: Folder, version: int) -> Stats:
    # Version 2.1 has those of each episode. A file of 2.0 that is left beside them may be stale.
    if version == 2 and folder.find(_BY_EPISODE):
        by_field = defaultdict(list)
        for line in folder.json_lines(_BY_EPISODE):
            for name, own in line["stats"].items():
                by_field[name].append(_as_arrays(own))
        return {name: _pooled(episodes) for name, episodes in by_field.items()}
    if folder.find(_OF_ALL) is None:
        raise PathError(f"{folder} has no {_OF_ALL}. source.statistics(fields) computes them.")
    return {name: _as_arrays(own) for name, own in folder.json(_OF_ALL).items()}


def _as_arrays(stated: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: np.atleast_1d(np.array(value)) for name, value in stated.items()}


def _pooled(episodes: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    def stacked(name: str) -> np.ndarray:
        return np.stack([episode[name] for episode in episodes])

    counts = stacked("count").ravel()
    means = stacked("mean")
    mean = np.average(means, axis=0, weights=counts)
    variance = np.average(stacked("std") ** 2 + (means - mean) ** 2, axis=0, weights=counts)
    return {
        "min": stacked("min").min(axis=0),
        "max": stacked("max").max(axis=0),
        "mean": mean,
        "std": np.sqrt(variance),
        "count": counts.sum(keepdims=True),
    }
