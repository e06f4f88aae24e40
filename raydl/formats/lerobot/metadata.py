"""Reads what a LeRobot dataset says about itself in `meta/`, into one form for all versions.

Version 2 has a Parquet file and a video for each episode, and its metadata is JSON Lines. Version 3
has many episodes in each file, and Parquet tables say where each begins.
"""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raydl.errors import DataError, PathError
from raydl.formats.lerobot.folder import Folder

INFO = "meta/info.json"
_EPISODES = "meta/episodes/chunk-{:03d}/file-{:03d}.parquet"
_VERSION = re.compile(r"v?([23])\.\d+")


@dataclass(frozen=True)
class Feature:
    dtype: str  # A type of number, or "video", "image", "string" or another name.
    shape: tuple[int, ...]
    details: dict[str, Any]

    @property
    def is_depth(self) -> bool:
        return bool(self.details.get("is_depth_map") or self.details.get("video.is_depth_map"))

    @property
    def is_numeric(self) -> bool:
        return bool(re.fullmatch(r"(u?int|float)\d+|bool", self.dtype))

    @property
    def row_bytes(self) -> int:
        """Text counts as a few words."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize if self.is_numeric else 64


class Footage(NamedTuple):
    """Where one camera's frames of each episode lie."""

    files: list[str]
    starts: np.ndarray  # In seconds.
    ends: np.ndarray


@dataclass(frozen=True)
class EpisodeTable:
    numbers: np.ndarray
    lengths: np.ndarray
    data_files: list[str]
    footage: dict[str, Footage]

    def take(self, places: np.ndarray) -> "EpisodeTable":
        def taken(files: list[str]) -> list[str]:
            return [files[place] for place in places.tolist()]

        footage = {
            name: Footage(taken(own.files), own.starts[places], own.ends[places])
            for name, own in self.footage.items()
        }
        data_files = taken(self.data_files)
        return EpisodeTable(self.numbers[places], self.lengths[places], data_files, footage)


@dataclass(frozen=True)
class Metadata:
    version: int
    fps: float
    features: dict[str, Feature]
    episodes: EpisodeTable  # By ascending number.
    tasks: dict[int, str]

    @classmethod
    def read(cls, folder: Folder) -> "Metadata":
        if folder.find(INFO) is None:
            raise PathError(
                f"{folder} has no {INFO}, so it is no LeRobot dataset of version 2 or 3. For one "
                'on the Hub, write "hf://datasets/owner/name".'
            )
        try:
            return cls._of_info(folder, folder.json(INFO))
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            lacking = f"lacks {error}" if isinstance(error, KeyError) else f"is malformed: {error}"
            raise DataError(f"The metadata in {folder}/meta {lacking}.") from error

    @classmethod
    def _of_info(cls, folder: Folder, info: dict[str, Any]) -> "Metadata":
        version = _major_version(folder, info)
        features = {name: _feature(own) for name, own in info["features"].items()}
        cameras = [name for name, own in features.items() if own.dtype == "video"]
        if version == 2:
            episodes = _episodes_of_version_2(folder, info, cameras)
            lines = folder.json_lines("meta/tasks.jsonl")
            tasks = {line["task_index"]: line["task"] for line in lines}
        else:
            episodes = _episodes_of_version_3(folder, info, cameras)
            tasks = _tasks_of_version_3(folder)
        numbers, places = np.unique(episodes.numbers, return_index=True)
        if len(numbers) < len(episodes.numbers):
            twice = np.delete(episodes.numbers, places)[0]
            raise DataError(f"The metadata in {folder}/meta lists episode {twice} twice.")
        return cls(version, info["fps"], features, episodes.take(places), tasks)


def _major_version(folder: Folder, info: dict[str, Any]) -> int:
    version = _VERSION.fullmatch(str(info["codebase_version"]))
    if version is None:
        raise DataError(
            f"{folder} has the codebase_version {info['codebase_version']!r}, but raydl reads "
            "versions 2 and 3. Convert it with LeRobot's scripts."
        )
    if info.get("storage_format") not in (None, "lerobot"):
        raise DataError(
            f"{folder} has the storage_format {info['storage_format']!r}, but raydl reads only "
            "LeRobot's Parquet and MP4 files."
        )
    return int(version[1])


def _feature(stated: dict[str, Any]) -> Feature:
    details = {**(stated.get("video_info") or {}), **(stated.get("info") or {})}
    return Feature(stated["dtype"], tuple(stated["shape"]), details)


def _episodes_of_version_2(
    folder: Folder, info: dict[str, Any], cameras: list[str]
) -> EpisodeTable:
    lines = folder.json_lines("meta/episodes.jsonl")
    numbers = [line["episode_index"] for line in lines]

    def files(template: str, **more: str) -> list[str]:
        return [
            template.format(episode_chunk=n // info["chunks_size"], episode_index=n, **more)
            for n in numbers
        ]

    starts = np.zeros(len(lines))
    ends = np.full(len(lines), np.inf)
    return EpisodeTable(
        np.array(numbers, np.int64),
        np.array([line["length"] for line in lines], np.int64),
        files(info["data_path"]),
        {
            name: Footage(files(info["video_path"], video_key=name), starts, ends)
            for name in cameras
        },
    )


def _episodes_of_version_3(
    folder: Folder, info: dict[str, Any], cameras: list[str]
) -> EpisodeTable:
    tables = _episode_tables(folder, info["total_episodes"])

    def column(name: str, dtype: type) -> np.ndarray:
        if any(name not in table.column_names for table in tables):
            raise KeyError(name)
        return np.concatenate([np.asarray(table[name], dtype) for table in tables])

    def files(template: str, prefix: str, **more: str) -> list[str]:
        chunks = column(f"{prefix}/chunk_index", np.int64).tolist()
        numbers = column(f"{prefix}/file_index", np.int64).tolist()
        return [
            template.format(chunk_index=chunk, file_index=number, **more)
            for chunk, number in zip(chunks, numbers, strict=True)
        ]

    footage = {
        name: Footage(
            files(info["video_path"], f"videos/{name}", video_key=name),
            column(f"videos/{name}/from_timestamp", np.float64),
            column(f"videos/{name}/to_timestamp", np.float64),
        )
        for name in cameras
    }
    data_files = files(info["data_path"], "data")
    return EpisodeTable(
        column("episode_index", np.int64), column("length", np.int64), data_files, footage
    )


def _episode_tables(folder: Folder, total: int) -> list[pa.Table]:
    """Reads the numbered files in turn, until they have all the episodes."""
    tables: list[pa.Table] = []
    for chunk in itertools.count():
        for number in itertools.count():
            name = _EPISODES.format(chunk, number)
            if tables and folder.find(name) is None:
                break
            tables.append(folder.parquet(name, without_prefix="stats/"))
            if sum(map(len, tables)) >= total:
                return tables
        if number == 0:
            break
    raise DataError(
        f"{folder}/{INFO} counts {total:,} episodes, but meta/episodes has only "
        f"{sum(map(len, tables)):,}. Its recording or its copy is incomplete."
    )


def _tasks_of_version_3(folder: Folder) -> dict[int, str]:
    table = folder.parquet("meta/tasks.parquet")
    # The text is the index of a data frame, which early releases left without a name.
    name = "task" if "task" in table.column_names else "__index_level_0__"
    return dict(zip(table["task_index"].to_pylist(), table[name].to_pylist(), strict=True))
