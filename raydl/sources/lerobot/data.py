"""Gives the engine the steps of a LeRobot dataset, one row each."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import fingerprint, schema
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.failure import Failure
from raydl.core.tree import Tree
from raydl.data.base import IndexedData, no_such_column
from raydl.data.chunks import Chunks
from raydl.data.origins import Origin
from raydl.errors import DataError
from raydl.formats.lerobot.folder import Folder
from raydl.formats.lerobot.metadata import INFO, EpisodeTable, Feature, Metadata
from raydl.formats.options import Options
from raydl.formats.parquet.format import ParquetFormat
from raydl.sources.frames import undecoded
from raydl.sources.lerobot.camera import Camera
from raydl.sources.parquet import ParquetData
from raydl.sources.table.source import TableData
from raydl.storage.context import CHUNK_BYTES_KEPT, ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import Listing

TASK = "task"
_ALWAYS_READ = ("episode_index", "timestamp", "task_index")


class LeRobotData(IndexedData):
    """Rows that fit in memory are held there, so that they can be shuffled fully."""

    _leaves_frames_undecoded = False

    def __init__(
        self,
        folder: Folder,
        metadata: Metadata,
        episodes: EpisodeTable,
        names: list[str],
        tolerance: float,
    ) -> None:
        self._place = str(folder)
        self._names = names
        self._tasks = metadata.tasks
        self._numbers = episodes.numbers
        self._ends = np.cumsum(episodes.lengths)
        features = metadata.features
        in_videos = [name for name in names if name in episodes.footage]
        stored = [name for name in names if name in features and name not in in_videos]
        self._columns = list(dict.fromkeys([*stored, *_ALWAYS_READ]))
        self._adds_tasks = TASK not in features

        self._parquet = _open_rows(folder, metadata, episodes, self._columns)
        self._rows: IndexedData = self._parquet
        if _fit_in_memory([features[name] for name in stored], len(self._parquet)):
            self._rows = TableData(self._parquet.whole_columns(self._columns).combine_chunks())
        self._cameras = {
            name: Camera(folder, episodes.footage[name], features[name], tolerance)
            for name in in_videos
        }
        self._check_episodes(episodes)
        self._stored_fields = self._checked_fields({name: features[name] for name in stored})
        self.traits = replace(
            self._rows.traits,
            is_fixed_by_files=not in_videos,
            video_fields=tuple(in_videos),
            clip_fields=tuple(name for name in in_videos if not features[name].is_depth),
            listed_fields=tuple(name for name in stored if _holds_records(features[name])),
        )

    def _check_episodes(self, episodes: EpisodeTable) -> None:
        found = self._rows.column("episode_index").ravel()
        stated = np.repeat(episodes.numbers, episodes.lengths)
        if np.array_equal(found, stated):
            return
        common = min(len(found), len(stated))
        row = int(np.append(np.flatnonzero(found[:common] != stated[:common]), common)[0])
        (origin,) = self._parquet.origins_of(np.array([min(row, len(found) - 1)]))

        def episode_in(numbers: np.ndarray) -> str:
            return f"a row of episode {numbers[row]}" if row < len(numbers) else "no further row"

        raise DataError(
            f"The rows of {self._place} are not those of its episodes. At row {origin.row:,} of "
            f"{origin.file}, the lengths in meta/ call for {episode_in(stated)}, but there is "
            f"{episode_in(found)}. Repair the dataset, or choose sound episodes with episodes=."
        )

    def _checked_fields(self, features: dict[str, Feature]) -> dict[str, Tree]:
        """Returns the schema of the stored columns, whose shapes must be as the dataset says."""
        fields = self._rows.schema()
        if not isinstance(fields, dict):
            raise DataError(f"The first rows of {self._place} cannot be read.")
        for name, feature in features.items():
            kind = fields[name]
            if not (feature.is_numeric and isinstance(kind, schema.Array)):
                continue
            if (kind.shape or (1,)) != (feature.shape or (1,)):
                raise DataError(
                    f"{self._place}/{INFO} gives {name!r} the shape {feature.shape}, but its rows "
                    f"have {kind.shape}. Correct that file, or leave the field out with fields=."
                )
        return fields

    def __len__(self) -> int:
        return len(self._parquet)

    def __repr__(self) -> str:
        return f"LeRobot({self._place!r}, {len(self):,} steps in {len(self._ends):,} episodes)"

    def fingerprint(self) -> str:
        episodes = fingerprint.digest(self._numbers, self._ends)
        return f"LeRobot({self._parquet.files.fingerprint()}, episodes #{episodes})"

    def schema(self) -> dict[str, Tree]:
        fields = {TASK: schema.TEXT, **self._stored_fields}
        for name, camera in self._cameras.items():
            dtype, channels = ("float32", 1) if camera.is_depth else ("uint8", 3)
            fields[name] = schema.Array(dtype, (channels, None, None))
        return {name: fields[name] for name in self._names}

    def arrow_types(self) -> dict[str, pa.DataType]:
        stored = self._parquet.arrow_types()
        return {name: stored[name] for name in self._names if name in stored}

    def listings(self) -> list[Listing]:
        return [self._parquet.files, *(camera.files for camera in self._cameras.values())]

    def chunks(self) -> Chunks:
        if self.traits.is_chunked:
            return self._parquet.chunks()
        return Chunks(np.diff(self._ends, prepend=0))

    def episode_numbers(self) -> np.ndarray:
        return self._episodes_of(np.arange(len(self)))

    def stored_column(self, name: str) -> np.ndarray | None:
        if name in self._cameras:
            return None
        if name == TASK and self._adds_tasks:
            tasks = map(self._tasks.get, self._rows.column("task_index").ravel().tolist())
            return np.fromiter(tasks, object, len(self))
        if name not in self._columns:
            raise no_such_column(name, self._names)
        return self._rows.column(name)

    def file_of(self, index: int) -> str:
        (episode,) = self._episodes_of(np.array([index])).tolist()
        videos = [str(camera.file_of(episode)) for camera in self._cameras.values()]
        return ", ".join([self._parquet.file_of(index), *videos])

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return self._parquet.files_of(indices)

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        return self._parquet.origins_of(ids)

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        return self._parquet.ids_of(wanted)

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        names = [name for name in self._names if name not in unwanted]
        needed = set(names)
        if not needed.isdisjoint(self._cameras):
            needed.add("timestamp")
        if TASK in names:
            needed.add("task_index")
        rows = self._rows.for_windows(set(self._columns) - needed)
        view = copy.copy(self)
        vars(view).update(_names=names, _rows=rows, _leaves_frames_undecoded=True)
        return view

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        self._rows.prefetch(indices, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        stored = self._rows.read(indices, keys, context).fields
        added = {}
        for name in self._names:
            if name in self._cameras:
                episodes = self._episodes_of(indices)
                frames = self._cameras[name].frames(episodes, _flat(stored["timestamp"]), context)
                added[name] = PerSample(frames)
            elif name == TASK and self._adds_tasks:
                added[name] = PerSample(list(map(self._task, _flat(stored["task_index"]).tolist())))
        fields = stored | added
        samples = Columns({name: fields[name] for name in self._names}, len(indices))
        samples = undecoded.with_failures_as_rows(samples, list(added))
        if self._leaves_frames_undecoded:
            return samples
        return undecoded.decoded(samples, self.traits.video_fields, context)

    def _task(self, number: int) -> str | Failure:
        if number not in self._tasks:
            return Failure(DataError(f"its task_index {number} is not among the tasks in meta/"))
        return self._tasks[number]

    def _episodes_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._ends, indices, side="right")


def _open_rows(
    folder: Folder, metadata: Metadata, episodes: EpisodeTable, columns: list[str]
) -> ParquetData:
    names = list(dict.fromkeys(episodes.data_files))
    in_these_files = np.isin(metadata.episodes.data_files, names).sum()
    chosen = None
    if in_these_files > len(episodes.numbers):
        chosen = pc.field("episode_index").isin(episodes.numbers)
    options = Options(dict.fromkeys(columns), filter=chosen)
    return ParquetData(ParquetFormat(folder.listing(names), options, True, partitions={}))


def _fit_in_memory(features: list[Feature], rows: int) -> bool:
    if any(feature.dtype == "image" for feature in features):
        return False
    return rows * sum(feature.row_bytes for feature in features) <= CHUNK_BYTES_KEPT


def _holds_records(feature: Feature) -> bool:
    """As annotations in language do, whose number differs from row to row."""
    return not feature.is_numeric and feature.dtype not in ("image", "string")


def _flat(column: Tree) -> np.ndarray:
    """Some writers store a single number as a list of one."""
    return np.ravel(column.values if isinstance(column, Jagged) else column)
