"""A six-camera car with lidar, and a bird's-eye detector of centres. It needs no download.

python -m examples.driving [PICTURE.png]
"""

import io
import itertools
import math
import sys
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import raydl
from raydl import collate
from raydl import transforms as T

SIZES = {"car": (4.5, 1.9, 1.6), "bus": (10, 2.8, 3.2)}
COLOURS = {"car": (200, 60, 50), "bus": (230, 190, 40)}
CAMERAS, WIDTH, HEIGHT = 6, 400, 224
RANGE, CELL = (-25.6, -25.6, -3, 25.6, 25.6, 5), 0.8
SIGNS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))
FACES = [(0, 1, 3, 2), (4, 5, 7, 6), (0, 1, 5, 4), (2, 3, 7, 6), (1, 3, 7, 5)]


class Streets:
    """Stands in for a recording: vehicles stand around a car, which sees and scans them."""

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> dict[str, Any]:
        chance = np.random.default_rng(index)
        names = chance.choice(list(SIZES), index % 9, p=(0.8, 0.2)).tolist()
        boxes = np.zeros((len(names), 9), np.float32)
        for number, (box, name) in enumerate(zip(boxes, names, strict=True)):
            bearing = math.tau * (number + chance.uniform(0, 0.5)) / len(names)
            box[:2] = chance.uniform(9, 30) * np.array([math.cos(bearing), math.sin(bearing)])
            box[2:7] = SIZES[name][2] / 2, *SIZES[name], chance.uniform(-math.pi, math.pi)
            box[7:] = chance.uniform(0, 10) * np.array([math.cos(box[6]), math.sin(box[6])])

        road = np.column_stack([chance.uniform(-30, 30, (1000, 2)), np.zeros(1000)])
        hits = [in_scene(box, chance.uniform(-0.5, 0.5, (150, 3))) for box in boxes]
        points = np.concatenate([road, *hits]).astype(np.float32)
        cams = [camera(math.tau * number / CAMERAS, boxes, names) for number in range(CAMERAS)]
        return {"cams": cams, "boxes": boxes, "labels": names, "points": points}


def in_scene(box: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Places points that are given in shares of a box's length, width and height."""
    cos, sin = math.cos(box[6]), math.sin(box[6])
    return box[:3] + (shares * box[3:6]) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def camera(heading: float, boxes: np.ndarray, names: list[str]) -> dict[str, Any]:
    cos, sin = math.cos(heading), math.sin(heading)
    ego2cam = np.array([[sin, -cos, 0, 0], [0, 0, -1, 1.8], [cos, sin, 0, -1], [0, 0, 0, 1]])
    intrinsics = np.array([[300, 0, WIDTH / 2], [0, 300, HEIGHT / 2], [0, 0, 1]])
    image = Image.new("RGB", (WIDTH, HEIGHT), (150, 190, 230))
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, HEIGHT / 2, WIDTH, HEIGHT), (90, 90, 95))
    faces = []
    for box, name in zip(boxes, names, strict=True):
        corners = (in_scene(box, SIGNS) @ ego2cam[:3, :3].T + ego2cam[:3, 3]) @ intrinsics.T
        for shade, face in zip((0.6, 1, 0.7, 0.8, 0.9), corners[np.array(FACES)], strict=True):
            if (face[:, 2] > 0.1).all():
                colour = tuple(int(shade * level) for level in COLOURS[name])
                faces.append((face[:, 2].mean(), (face[:, :2] / face[:, 2:]).ravel(), colour))
    for _, outline, colour in sorted(faces, key=lambda face: -face[0]):
        pen.polygon(outline.tolist(), colour)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return {"image": file.getvalue(), "K": intrinsics, "ego2cam": ego2cam}


def make_loader(streets: Streets, **options: Any) -> raydl.Loader:
    scene = {"boxes": "boxes", "points": "points", "extrinsics": "ego2cam"}
    steps = [
        T.Lookup(list(SIZES), field="labels"),
        T.Decode(intrinsics="K"),
        T.RandomResizedCrop((96, 192), scale=(0.6, 0.9), ratio=(1.9, 2.1), shared=False),
        T.RandomHorizontalFlip(shared=False),
        T.Normalize(0.5, 0.25),
        T.RandomScene3D(rotate=22.5, scale=(0.95, 1.05), flip=(0.5, 0.5), **scene),
        T.Filter3D(RANGE, visible=True),
        T.Heatmap(num_classes=len(SIZES), stride=CELL),
    ]
    uneven = dict.fromkeys(["boxes", "labels", "points"], collate.List())
    stacked = {"cams": collate.Images(), **uneven}
    return raydl.Loader(streets, global_batch_size=4, transform=steps, collate=stacked, **options)


def heights(points: torch.Tensor) -> torch.Tensor:
    """Gives each cell of the bird's-eye view the height of its highest point."""
    side = round((RANGE[3] - RANGE[0]) / CELL)
    x, y = ((points[:, :2] - RANGE[0]) / CELL).long().clamp(0, side - 1).T
    cells = torch.zeros(side * side).scatter_reduce(0, y * side + x, points[:, 2], "amax")
    return cells.view(1, side, side)


def loss_of(output: torch.Tensor, batch: raydl.Batch) -> torch.Tensor:
    logits, regressed = output.split([len(SIZES), 2], dim=1)
    x, y = batch["heatmap_cell"].unbind(-1)
    offsets = regressed[torch.arange(len(x))[:, None], :, y, x]
    errors = (offsets - batch["heatmap_offset"])[batch["heatmap_mask"]].abs()
    heat = nn.functional.binary_cross_entropy_with_logits(logits, batch["heatmap"], reduction="sum")
    return (heat + errors.sum()) / max(len(errors), 1)


def main(steps: int = 48, readers: raydl.Readers | None = None) -> list[float]:
    """Trains on the lidar alone, which keeps the model small. Returns the losses."""
    torch.manual_seed(0)
    head = nn.Conv2d(8, len(SIZES) + 2, 5, padding=2)
    nn.init.constant_(head.bias[: len(SIZES)], -5)  # Nearly all cells are empty.
    model = nn.Sequential(nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), head)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    epochs = itertools.repeat(make_loader(Streets(), readers=readers))
    losses = []
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        loss = loss_of(model(torch.stack(list(map(heights, batch["points"])))), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    if sys.argv[1:]:
        make_loader(Streets()).show(4).save(sys.argv[1])
    losses = main()
    print(f"The loss fell from {np.mean(losses[:8]):.1f} to {np.mean(losses[-8:]):.1f}.")
