"""Demonstrations in LeRobot's layout: a hand moves to a goal that only the camera sees."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SIDE = 64
CAMERA = "observation.images.top"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
KEYFRAME_INTERVAL = 2  # As in LeRobot.
CODEC_OPTIONS = {"libsvtav1": {"preset": "12"}, "h264": {"preset": "veryfast"}}

Episode = Mapping[str, Any]  # For each field, a value for each step. A camera's are RGB frames.


def draw_demonstrations(root: Path, count: int, seed: int = 0) -> Path:
    chance = np.random.default_rng(seed)
    episodes = []
    for _ in range(count):
        start, goal = chance.uniform(12, SIDE - 12, (2, 2))
        shares_left = 0.85 ** np.arange(chance.integers(12, 20) + 1)
        hands = (goal + np.outer(shares_left, start - goal)).astype(np.float32)
        frames = [np.maximum(_disc(goal, (255, 0, 0)), _disc(hand, 160)) for hand in hands[:-1]]
        episodes.append({"observation.state": hands[:-1], "action": hands[1:], CAMERA: frames})
    return write_dataset(root, episodes, task="Reach the red disc.", fps=10, codec="h264")


def _disc(centre: np.ndarray, colour: Any) -> np.ndarray:
    rows, columns = np.mgrid[:SIDE, :SIDE]
    is_inside = np.hypot(columns - centre[0], rows - centre[1]) < 6
    return (is_inside[..., None] * np.broadcast_to(colour, 3)).astype(np.uint8)


def write_dataset(
    root: Path, episodes: Sequence[Episode], task: str, fps: int, codec: str = "libsvtav1"
) -> Path:
    """Writes version 3.0, with all episodes in one Parquet file and one video for each camera."""
    cameras = [name for name in episodes[0] if name.startswith("observation.images.")]
    lengths = np.array([len(episode["action"]) for episode in episodes])
    ends = np.cumsum(lengths)
    steps = np.concatenate([np.arange(length) for length in lengths])
    vectors = {
        name: np.concatenate([episode[name] for episode in episodes])
        for name in episodes[0]
        if name not in cameras
    }
    numbers = {
        "timestamp": (steps / fps).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.repeat(np.arange(len(episodes)), lengths),
        "index": np.arange(len(steps)),
        "task_index": np.zeros_like(steps),
    }
    lists = {
        name: pa.FixedSizeListArray.from_arrays(own.ravel(), own.shape[1])
        for name, own in vectors.items()
    }
    _write_table(root / DATA_PATH.format(chunk_index=0, file_index=0), lists | numbers)

    features = {name: _feature(own.dtype.name, own.shape[1:]) for name, own in vectors.items()}
    zeros = np.zeros_like(lengths)
    places = {"episode_index": np.arange(len(episodes)), "length": lengths}
    places |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
    places |= {"data/chunk_index": zeros, "data/file_index": zeros}
    for name in cameras:
        path = root / VIDEO_PATH.format(video_key=name, chunk_index=0, file_index=0)
        frames = (frame for episode in episodes for frame in episode[name])
        features[name] = _feature("video", _write_video(path, frames, fps, codec))
        places |= {f"videos/{name}/chunk_index": zeros, f"videos/{name}/file_index": zeros}
        places[f"videos/{name}/from_timestamp"] = (ends - lengths) / fps
        places[f"videos/{name}/to_timestamp"] = ends / fps
    features |= {name: _feature(own.dtype.name, (1,)) for name, own in numbers.items()}

    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", places)
    _write_table(root / "meta/tasks.parquet", {"task_index": [0], "task": [task]})
    info = {"codebase_version": "v3.0", "fps": fps, "total_episodes": len(episodes)}
    info |= {"data_path": DATA_PATH, "video_path": VIDEO_PATH, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    stats = {
        name: {kind: getattr(own, kind)(axis=0).tolist() for kind in ("mean", "std", "min", "max")}
        for name, own in vectors.items()
    }
    (root / "meta/stats.json").write_text(json.dumps(stats))
    return root


def _feature(dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "names": None}


def _write_table(path: Path, columns: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def _write_video(path: Path, frames: Iterable[np.ndarray], fps: int, codec: str) -> tuple[int, ...]:
    """Returns the shape of a frame."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        options = {"g": str(KEYFRAME_INTERVAL), "crf": "30", **CODEC_OPTIONS[codec]}
        stream = container.add_stream(codec, rate=fps, options=options)
        for number, frame in enumerate(frames):
            if number == 0:
                stream.height, stream.width, _ = frame.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return frame.shape
