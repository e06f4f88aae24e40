"""Small videos of a disc that drifts in one of four directions, which no single frame shows."""

from pathlib import Path

import av
import numpy as np

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
SIDE = 64


def draw_videos(root: Path, per_class: int, seed: int = 0) -> Path:
    chance = np.random.default_rng(seed)
    rows, columns = np.mgrid[:SIDE, :SIDE]
    for name, direction in DIRECTIONS.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            start, colour = chance.integers(SIDE, size=2), chance.integers(128, 256, 3)
            frames = []
            for time in range(chance.integers(20, 40)):
                y, x = start + 2 * time * np.array(direction)
                distances = np.hypot((rows - y) % SIDE - SIDE / 2, (columns - x) % SIDE - SIDE / 2)
                frames.append((distances < 12)[..., None] * colour)
            write_video(root / name / f"{number:03}.mp4", np.array(frames, np.uint8))
    return root


def write_video(path: Path, frames: np.ndarray) -> None:
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", rate=25, options={"g": "12", "threads": "1"})
        stream.height, stream.width = frames.shape[1:3]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
