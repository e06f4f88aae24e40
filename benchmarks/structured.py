"""`collate.Images`, six cameras against a tuned DataLoader, and what a 3D scene adds to those."""

import io
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.images import BURST, PEER, SKIPPED
from benchmarks.normalizing import MEAN, STD, Normalizer, one_thread
from benchmarks.rates import repeated_rate, steady_rate
from benchmarks.settings import Settings
from raydl import collate
from raydl import transforms as T

CAMERAS, BATCH_SIZE, BATCHES = 6, 4, 200 * CORES
STORED, WANTED = (900, 1600), (256, 704)
CROP = {"scale": (0.4, 0.64), "ratio": (2.6, 2.9)}
POINTS, BOXES, CLASSES = 30_000, 40, 10
RANGE, CELL = (-51.2, -51.2, -5, 51.2, 51.2, 3), 0.8


def races(settings: Settings) -> list[Comparison]:
    return [collation(settings), six_cameras(settings)]


def collation(settings: Settings) -> Comparison:
    images = [torch.rand(3, 224, 224) for _ in range(64)]
    collators = {
        "default_collate": default_collate,
        "torch.stack into reused memory": partial(torch.stack, out=torch.stack(images)),
        "raydl, Images()": collate.Images(),
        "raydl, Images(buffers=0)": collate.Images(buffers=0),
    }

    def rate(collator: Callable[[list], torch.Tensor]) -> float:
        return repeated_rate(lambda: len(collator(images)), settings.seconds)

    contenders = {name: partial(rate, collator) for name, collator in collators.items()}
    title = "Collating 64x3x224x224 float32"
    return compare(title, contenders, "default_collate", settings.few_rounds, "images a second")


class Frames:
    def __init__(self, jpegs: list[bytes]) -> None:
        self.jpegs = jpegs

    def __len__(self) -> int:
        return BATCHES * BATCH_SIZE

    def __getitem__(self, index: int) -> dict[str, Any]:
        chance = np.random.default_rng(index)
        cams = []
        for camera in range(CAMERAS):
            corners = chance.uniform(0, 700, (chance.integers(1, 20), 2)).astype(np.float32)
            cam = {"image": self.jpegs[(index * CAMERAS + camera) % len(self.jpegs)]}
            cam |= {"boxes": np.hstack([corners, corners + 150]), "K": np.eye(3, dtype=np.float32)}
            cams.append(cam | {"labels": np.arange(len(corners))})
        return {"cams": cams, "scene": f"scene-{index}"}


class Scenes(Frames):
    """Adds a lidar sweep, 3D boxes and calibrated cameras, of the sizes that nuScenes has."""

    def __init__(self, jpegs: list[bytes]) -> None:
        super().__init__(jpegs)
        chance = np.random.default_rng(0)
        self.points = chance.normal(0, (25, 25, 1.5, 1, 1), (16, POINTS, 5)).astype(np.float32)
        low = (-55, -55, -2, 0.5, 0.5, 1, -math.pi, -10, -10)
        high = (55, 55, 0, 10, 3, 3, math.pi, 10, 10)
        self.boxes = chance.uniform(low, high, (64, BOXES, 9)).astype(np.float32)
        self.labels = chance.integers(CLASSES, size=(64, BOXES))
        self.lens = np.array([[1266, 0, 816], [0, 1266, 491], [0, 0, 1]], np.float32)
        headings = np.linspace(0, math.tau, CAMERAS, endpoint=False)
        poses = [
            [[sin, -cos, 0, 0], [0, 0, -1, -0.3], [cos, sin, 0, -0.5], [0, 0, 0, 1]]
            for sin, cos in zip(np.sin(headings), np.cos(headings), strict=True)
        ]
        self.poses = np.array(poses, np.float32)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = super().__getitem__(index)
        for cam, pose in zip(sample["cams"], self.poses, strict=True):
            cam |= {"K": self.lens, "lidar2cam": pose}
        objects = {"boxes": self.boxes[index % 64], "labels": self.labels[index % 64]}
        return {**sample, **objects, "points": self.points[index % 16]}


class TransformedFrames(Frames):
    """The same work with torchvision: one crop and flip for all views, and all that follows it."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample, F = super().__getitem__(index), v2.functional
        top, left, height, width = v2.RandomResizedCrop.get_params(torch.empty(0, *STORED), **CROP)
        flip = bool(torch.rand(()) < 0.5)
        x, y = WANTED[1] / width, WANTED[0] / height
        matrix = torch.tensor([[x, 0, -left * x], [0, y, -top * y], [0, 0, 1]])
        if flip:
            matrix = torch.tensor([[-1.0, 0, WANTED[1]], [0, 1, 0], [0, 0, 1]]) @ matrix
        for cam in sample["cams"]:
            image = decode_image(
                torch.frombuffer(bytearray(cam["image"]), dtype=torch.uint8), "RGB"
            )
            boxes = tv_tensors.BoundingBoxes(cam["boxes"], format="XYXY", canvas_size=STORED)
            image, boxes = (
                F.resized_crop(v, top, left, height, width, WANTED) for v in (image, boxes)
            )
            if flip:
                image, boxes = F.horizontal_flip(image), F.horizontal_flip(boxes)
            boxes, kept = F.sanitize_bounding_boxes(boxes)
            cam["image"] = image
            cam["boxes"], cam["labels"] = boxes.data, torch.from_numpy(cam["labels"])[kept]
            cam["K"] = matrix @ torch.from_numpy(cam["K"])
        return sample


def collate_with_lists(samples: list[dict[str, Any]]) -> dict[str, Any]:
    uneven = [[{k: cam.pop(k) for k in ("boxes", "labels")} for cam in s["cams"]] for s in samples]
    return {**default_collate(samples), "targets": uneven}


def touch(batch: dict[str, Any]) -> int:
    for cam in batch["cams"]:
        assert cam["image"].shape[1:] == (3, *WANTED)
        cam["image"].numpy()[:, :, :, 0].sum()
    return len(batch["scene"])


def make_loader(frames: Frames, *more: T.Transform, **options: Any) -> raydl.Loader:
    uneven = ["boxes", "labels", "points"] if isinstance(frames, Scenes) else ["boxes", "labels"]
    return raydl.Loader(
        frames,
        global_batch_size=BATCH_SIZE,
        transform=[
            T.Decode(boxes="boxes", per_box=["labels"], intrinsics="K"),
            T.RandomResizedCrop(WANTED, **CROP),
            T.RandomHorizontalFlip(),
            T.SanitizeBoundingBoxes(),
            T.Normalize(MEAN, STD),
            *more,
        ],
        collate=dict.fromkeys(uneven, collate.List()),
        **options,
    )


def six_cameras(settings: Settings) -> Comparison:
    jpegs = camera_files(settings)
    workers = {"num_workers": CORES, "persistent_workers": True, "collate_fn": collate_with_lists}
    theirs = DataLoader(TransformedFrames(jpegs), BATCH_SIZE, shuffle=True, **workers)
    ours, normalizers = make_loader(Frames(jpegs)), [Normalizer() for _ in range(CAMERAS)]

    def normalized() -> Iterator[dict[str, Any]]:
        with one_thread():
            for batch in theirs:
                for cam, normalize in zip(batch["cams"], normalizers, strict=True):
                    cam["image"] = normalize(cam["image"])
                yield batch

    contenders = {
        PEER: lambda: steady_rate(normalized(), touch, SKIPPED, BURST, settings.seconds),
        "raydl": lambda: steady_rate(ours, touch, SKIPPED, BURST, settings.seconds),
    }
    title = "Six 1600x900 cameras to 704x256"
    return compare(title, contenders, PEER, settings.few_rounds, "samples a second")


def scene_steps() -> list[T.Transform]:
    names = {"boxes": "boxes", "points": "points", "extrinsics": "lidar2cam"}
    return [
        T.RandomScene3D(22.5, (0.95, 1.05), 0.5, (0.5, 0.5), **names),
        T.Filter3D(RANGE, visible=True),
        T.Heatmap("boxes", num_classes=CLASSES, stride=CELL),
    ]


def with_a_scene(settings: Settings) -> list[Comparison]:
    jpegs = camera_files(settings)
    peer = "The scene as it is stored"
    loaders = {
        peer: make_loader(Scenes(jpegs)),
        "The cameras alone": make_loader(Frames(jpegs)),
        "raydl, moved, filtered and with a heatmap": make_loader(Scenes(jpegs), *scene_steps()),
    }
    contenders = {
        name: partial(steady_rate, loader, touch, SKIPPED, BURST, settings.seconds)
        for name, loader in loaders.items()
    }
    title = f"Six cameras with {POINTS:,} points and {BOXES} 3D boxes"
    return [compare(title, contenders, peer, settings.rounds, "samples a second")]


def camera_files(settings: Settings) -> list[bytes]:
    photos = settings.photos
    return [enlarged(photos[n * len(photos) // 48]["image"]) for n in range(48)]


def enlarged(data: bytes) -> bytes:
    file = io.BytesIO()
    Image.open(io.BytesIO(data)).convert("RGB").resize(STORED[::-1]).save(file, "JPEG", quality=90)
    return file.getvalue()
