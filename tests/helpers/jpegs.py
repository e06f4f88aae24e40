"""Random JPEGs of the ordinary kinds, and random ways to frame them."""

import numpy as np
from PIL import Image

from raydl.core import schema
from raydl.imaging import ops
from raydl.imaging.encoded import CHANNELS, read_header
from raydl.imaging.lazy_image import LazyImage
from tests.helpers.support import encode, photo


def between(chance, low, high):
    return int(chance.integers(low, high + 1))


def random_jpeg(chance, smallest=5, largest=150):
    height, width = (
        between(chance, smallest, chance.choice([smallest + 15, largest])) for _ in range(2)
    )
    image = photo(height, width, between(chance, 0, 1000))
    if chance.random() < 0.2:  # Hard edges and noise give the longest codes, and full blocks.
        image = Image.fromarray(255 * chance.integers(0, 2, (height, width, 3), np.uint8))
    restarts = [
        {},
        {},
        {"restart_marker_rows": 1},
        {"restart_marker_blocks": between(chance, 1, 9)},
    ]
    return encode(
        image.convert("L") if chance.random() < 0.15 else image,
        quality=int(chance.choice([1, 30, 75, 90, 95, 100])),
        subsampling=between(chance, 0, 2),
        optimize=chance.random() < 0.5,
        progressive=chance.random() < 0.35,
        **restarts[between(chance, 0, 3)],
    )


def random_window(chance, size):
    """Often at an edge, and often one pixel wide or high."""
    sides = []
    for side in size:
        length = int(chance.choice([1, side, between(chance, 1, side), between(chance, 1, side)]))
        start = int(chance.choice([0, side - length, between(chance, 0, side - length)]))
        sides.append((start, length))
    (top, height), (left, width) = sides
    return ops.Crop(top, left, height, width)


def random_steps(chance, size, filters=("bilinear", "bicubic")):
    steps = [random_window(chance, size)]
    if chance.random() < 0.7:
        new = tuple(between(chance, 1, chance.choice([6, 100])) for _ in range(2))
        steps.append(ops.Resize(*new, str(chance.choice(filters)), chance.random() < 0.7))
        steps += [random_window(chance, new)] if chance.random() < 0.3 else []
    return [*steps, ops.Flip(chance.random() < 0.5, chance.random() < 0.3)]


def picture(origin, steps, mode="RGB", shrink=1):
    if isinstance(origin, bytes):
        file = read_header(origin)
        made = LazyImage(file, mode, file.size, schema.Image(CHANNELS[mode]))
        if shrink > 1:
            made = made.shrunk(ops.Shrink(file.size, shrink))
    else:
        made = LazyImage(origin, "", origin.shape[:2], schema.Image(origin.shape[2]))
    for op in steps:
        made = made.then(op)
    return made
