"""Draws photos with objects, and their COCO annotations, so that detection needs no download."""

import json
import math
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

# Like COCO's own, the ids start at 1 and have gaps. Each class is a star with this many tips.
CLASSES = {1: "triangle", 2: "star", 4: "burst"}
_TIPS = {1: 3, 2: 5, 4: 12}
_INNER_RADIUS = {1: 0.5, 2: 0.45, 4: 0.8}
KEYPOINTS = ("nose", "left_eye", "right_eye", "left_ear", "right_ear")
FLIP_PAIRS = [(1, 2), (3, 4)]
_FACE = ((0, 0.1), (0.12, -0.15), (-0.12, -0.15), (0.3, 0), (-0.3, 0))  # In radii.
_MOST_OBJECTS = 14  # So 7 on average, as in COCO.


def draw_coco(folder: Path, count: int, size: tuple[int, int] = (128, 96)) -> tuple[Path, Path]:
    """The folder of images and the annotation file, with boxes, polygons and keypoints.

    `size` is the width and height. Every third photo is upright, and every tenth has no objects.
    """
    chance, images, annotations = random.Random(0), [], []
    (folder / "images").mkdir(parents=True)
    for number in range(1, count + 1):
        width, height = size if number % 3 else size[::-1]
        photo, name = _background(width, height, chance), f"{number:06}.jpg"
        for _ in range(chance.randint(1, _MOST_OBJECTS) if number % 10 else 0):
            drawn = _draw_object(photo, chance)
            annotations.append({"id": len(annotations) + 1, "image_id": number, **drawn})
        photo.save(folder / "images" / name, quality=90)
        images.append({"id": number, "file_name": name, "width": width, "height": height})
    categories = [{"id": id, "name": name, "keypoints": KEYPOINTS} for id, name in CLASSES.items()]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(document))
    return folder / "images", folder / "annotations.json"


def _background(width: int, height: int, chance: random.Random) -> Image.Image:
    """Smooth shapes with some grain, which cost about as much to decode as a photograph."""
    noise = np.random.default_rng(chance.getrandbits(32))
    coarse = Image.fromarray(noise.integers(20, 140, (9, 12, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(smooth + noise.integers(0, 24, (height, width, 1), np.uint8))


def _draw_object(photo: Image.Image, chance: random.Random) -> dict:
    category, radius = chance.choice(list(CLASSES)), min(photo.size) * chance.uniform(0.06, 0.3)
    x, y = (chance.uniform(radius, side - radius) for side in photo.size)
    tips, inner, turn = _TIPS[category], _INNER_RADIUS[category], chance.uniform(0, math.tau)
    angles = turn + np.arange(2 * tips) * math.pi / tips
    radii = radius * np.tile([1, inner], tips)
    corners = np.stack([x + radii * np.cos(angles), y + radii * np.sin(angles)], axis=1).round(2)
    points = (np.array(_FACE) * radius + (x, y)).round(2).tolist()

    pen, polygon = ImageDraw.Draw(photo), corners.ravel().tolist()
    pen.polygon(polygon, tuple(chance.sample([255, chance.randint(140, 255), 60], 3)))
    for point in points:
        pen.circle(point, radius / 20, "black")
    low, high = corners.min(axis=0), corners.max(axis=0)
    return {
        "category_id": category,
        "bbox": [*low.tolist(), *(high - low).round(2).tolist()],
        "area": round(tips * inner * radius**2 * math.sin(math.pi / tips), 2),
        "iscrowd": 0,
        "segmentation": [polygon],
        "keypoints": [value for point in points for value in (*point, 2)],
        "num_keypoints": len(points),
    }
