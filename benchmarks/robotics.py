"""Shuffled windows of a LeRobot dataset, against a DataLoader with torchcodec."""

import io
import os
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.rates import endless, steady_rate
from benchmarks.settings import Settings
from examples.reaching import DATA_PATH, KEYFRAME_INTERVAL, VIDEO_PATH, write_dataset
from raydl import sources
from raydl import transforms as T

EPISODES, LENGTH, FPS = 4, 96, 30
WARM_UP_SECONDS = 3
CACHE = "800MB"  # It holds all frames of the larger dataset.
PEER = "DataLoader, torchcodec"
FRAMES, ACTIONS = [-1, 0], list(range(16))


class Setup(NamedTuple):
    title: str
    cameras: list[str]
    size: tuple[int, int]
    batch_size: int
    ours: T.Transform
    theirs: Any


SETUPS = [
    Setup(
        "Windows of two 640x480 cameras",
        ["observation.images.front", "observation.images.wrist"],
        (480, 640),
        8,
        T.RandomResizedCrop(224, scale=(0.8, 1)),
        v2.RandomResizedCrop(224, scale=(0.8, 1)),
    ),
    Setup(
        "Windows of one 96x96 camera",
        ["observation.images.top"],
        (96, 96),
        64,
        T.RandomCrop(84),
        v2.RandomCrop(84),
    ),
]


def write(setup: Setup, root: Path, settings: Settings) -> Path:
    """The cameras pan over photos, with some noise. The videos are LeRobot's default: AV1."""
    os.environ.setdefault("SVT_LOG", "1")
    chance = np.random.default_rng(0)
    height, width = setup.size
    noise = chance.integers(0, 8, (7, height, width, 3), np.uint8)

    def frames(number: int) -> Iterator[np.ndarray]:
        file = settings.photos[37 * number % len(settings.photos)]["image"]
        photo = Image.open(io.BytesIO(file)).convert("RGB")
        scene = np.asarray(photo.resize((width + LENGTH, height + LENGTH))).clip(0, 248)
        for time in range(LENGTH):
            yield scene[time // 2 : time // 2 + height, time : time + width] + noise[time % 7]

    episodes = []
    for number in range(EPISODES):
        state, action = chance.normal(size=(2, LENGTH, 14)).astype(np.float32)
        videos = {name: frames(2 * number + n) for n, name in enumerate(setup.cameras)}
        episodes.append({"observation.state": state, "action": action, **videos})
    return write_dataset(root, episodes, task="Look around.", fps=FPS)


class ByTorchcodec(Dataset):
    """It holds the rows in tensors, trusts the frame rate, and keeps a decoder for each file.

    Approximate seeks are no faster, since a decoder scans its file only once.
    """

    def __init__(self, root: Path, setup: Setup) -> None:
        table = pq.read_table(root / DATA_PATH.format(chunk_index=0, file_index=0))
        self._states = torch.from_numpy(np.stack(table["observation.state"].to_numpy()))
        self._actions = torch.from_numpy(np.stack(table["action"].to_numpy()))
        self._root = root
        self._setup = setup
        self._decoders: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._actions)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        past, past_is_pad = _rows(index, FRAMES)
        future, future_is_pad = _rows(index, ACTIONS)
        sample = {"action": self._actions[future], "action_is_pad": future_is_pad}
        sample["observation.state"] = self._states[past]
        sample["observation.state_is_pad"] = past_is_pad
        for name in self._setup.cameras:
            sample[name] = self._setup.theirs(self._decoder(name).get_frames_at(past).data)
            sample[f"{name}_is_pad"] = past_is_pad
        return sample

    def _decoder(self, camera: str) -> Any:
        from torchcodec.decoders import VideoDecoder

        if camera not in self._decoders:
            path = _video_of(self._root, camera)
            self._decoders[camera] = VideoDecoder(path, seek_mode="exact", num_ffmpeg_threads=1)
        return self._decoders[camera]


class OnlyDecoding(Dataset):
    """The work that no loader can avoid: it decodes a window's packets, and drops the frames."""

    def __init__(self, root: Path, setup: Setup) -> None:
        self._paths = [_video_of(root, name) for name in setup.cameras]

    @cached_property
    def _videos(self) -> list[tuple[Any, list[av.Packet]]]:
        videos = []
        for path in self._paths:
            codec: Any = av.CodecContext.create("libdav1d", "r")
            codec.thread_count = 1
            with av.open(path) as container:
                packets = [av.Packet(bytes(each)) for each in container.demux() if each.size]
            videos.append((codec, packets))
        return videos

    def __getitem__(self, index: int) -> int:
        first = max(index + FRAMES[0], index - index % LENGTH)
        for codec, packets in self._videos:
            for packet in packets[first - first % KEYFRAME_INTERVAL : index + 1]:
                codec.decode(packet)
        return index


def _video_of(root: Path, camera: str) -> Path:
    return root / VIDEO_PATH.format(video_key=camera, chunk_index=0, file_index=0)


def _rows(index: int, offsets: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    first = index - index % LENGTH
    wanted = np.add(index, offsets)
    rows = wanted.clip(first, first + LENGTH - 1)
    return torch.from_numpy(rows), torch.from_numpy(rows != wanted)


def make_loader(root: Path, setup: Setup, **options: Any) -> raydl.Loader:
    offsets = {"action": ACTIONS, **dict.fromkeys(["observation.state", *setup.cameras], FRAMES)}
    windows = sources.LeRobot(root, offsets, fields=list(offsets))
    return raydl.Loader(
        windows, global_batch_size=setup.batch_size, transform=[setup.ours], **options
    )


def races(settings: Settings) -> list[Comparison]:
    return [_race(setup, settings.scratch / str(n), settings) for n, setup in enumerate(SETUPS)]


def _race(setup: Setup, root: Path, settings: Settings) -> Comparison:
    def touch(batch: Any) -> int:
        if isinstance(batch, torch.Tensor):
            return len(batch)
        for name in setup.cameras:
            batch[name].numpy().reshape(-1)[::1024].sum()
        return len(batch["action"])

    def rate(loader: Iterable[Any]) -> float:
        return steady_rate(endless(loader), touch, 4, 4, settings.seconds)

    write(setup, root, settings)
    # An epoch of the peer never ends, so that its workers never pause.
    sampler = RandomSampler(range(EPISODES * LENGTH), num_samples=10**9)
    options = {"sampler": sampler, "num_workers": CORES, "persistent_workers": True}
    with (
        make_loader(root, setup) as ours,
        make_loader(root, setup, readers=raydl.Readers(cache=CACHE)) as cached,
    ):
        loaders = {
            PEER: DataLoader(ByTorchcodec(root, setup), setup.batch_size, **options),
            "raydl": ours,
            "raydl, cache=": cached,
            "Ceiling: only decoding": DataLoader(
                OnlyDecoding(root, setup), setup.batch_size, **options
            ),
        }
        for batch in cached:  # What is measured is the epochs after the first.
            touch(batch)
        # Ray's processes are still starting, and would take the cores in the first rounds.
        steady_rate(endless(ours), touch, 1, 1, WARM_UP_SECONDS)
        contenders = {name: partial(rate, loader) for name, loader in loaders.items()}
        return compare(setup.title, contenders, PEER, settings.few_rounds, "windows a second")
