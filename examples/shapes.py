"""Draws labelled JPEGs, so that the demo and the benchmarks need no download."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SHAPES = ("cross", "disc", "ring", "triangle")


def draw_folder(root: Path, per_class: int, size: tuple[int, int] = (128, 96)) -> Path:
    """A subfolder for each shape. Colour and place are random, so only the form tells the class."""
    chance = random.Random(0)
    for shape in SHAPES:
        (root / shape).mkdir(parents=True)
        for number in range(per_class):
            _draw(shape, size, chance).save(root / shape / f"{number:04}.jpg", quality=90)
    return root


def _draw(shape: str, size: tuple[int, int], chance: random.Random) -> Image.Image:
    width, height = size
    noise = np.random.default_rng(chance.getrandbits(32)).integers(0, 200, (height, width, 3))
    image = Image.fromarray(noise.astype(np.uint8)).filter(ImageFilter.GaussianBlur(0.8))
    radius = min(size) * chance.uniform(0.2, 0.32)
    x, y = width * chance.uniform(0.42, 0.58), height * chance.uniform(0.42, 0.58)
    colour = tuple(chance.sample([255, chance.randint(140, 255), chance.randint(0, 255)], 3))
    pen, stroke = ImageDraw.Draw(image), round(radius / 3)
    if shape == "cross":
        pen.line([x - radius, y, x + radius, y], colour, stroke)
        pen.line([x, y - radius, x, y + radius], colour, stroke)
    elif shape == "disc":
        pen.circle((x, y), radius, fill=colour)
    elif shape == "ring":
        pen.circle((x, y), radius, outline=colour, width=stroke)
    else:
        pen.regular_polygon((x, y, radius * 1.2), 3, chance.uniform(0, 360), fill=colour)
    return image
