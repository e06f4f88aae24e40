"""Aspect-ratio buckets against one fixed size, and what it costs to learn the ratios."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.images import BURST, SKIPPED
from benchmarks.rates import duration, steady_rate
from benchmarks.settings import Settings
from examples.diffusion import sizes_around
from raydl import samplers, sources
from raydl import transforms as T

SIDE = 512
STORED_SIDE = 768  # Of a square with the photos' area.
RATIOS = (1, 4 / 3, 3 / 4, 3 / 2, 2 / 3, 16 / 9, 9 / 16, 5 / 4, 4 / 5, 2)
PHOTOS = 100
BATCH_SIZE = 16
BATCHES = 500 * CORES
HEADERS = 5000
PEER = "One size, from square photos of the same area"


def races(settings: Settings) -> list[Comparison]:
    shapes = _saved_with(RATIOS, settings.photos, settings.scratch / "shapes")
    squares = _saved_with((1,), settings.photos, settings.scratch / "squares")
    copies = _copies(shapes, settings.scratch / "copies")
    comparison = _against_one_size(shapes, squares, settings)
    for run in ("from the headers", "from the cache"):
        seconds = duration(partial(getattr, sources.ImageFolder(copies), "aspect_ratios"))
        print(f"  aspect_ratios {run}: {HEADERS / seconds:,.0f} images a second")
    return [comparison]


def _against_one_size(
    shapes: sources.ImageFolder, squares: sources.ImageFolder, settings: Settings
) -> Comparison:
    resize = T.ResizeToBucket(sizes_around(SIDE, step=32))
    square = [T.Resize(SIDE), T.RandomCrop(SIDE)]
    repeats = np.arange(BATCHES * BATCH_SIZE) % PHOTOS
    grouped = samplers.Grouped(resize.assign(shapes.aspect_ratios[repeats]))
    # A square crop leaves a part of most photos undecoded, which no bucket does.
    setups = {
        PEER: (squares, None, square),
        "One size, cut from the same photos": (shapes, None, square),
        "raydl, buckets": (shapes, grouped, [resize]),
    }
    loaders = {
        name: raydl.Loader(
            photos.subset(repeats),
            global_batch_size=BATCH_SIZE,
            sampler=sampler,
            transform=[T.Decode(), *steps, T.RandomHorizontalFlip(), T.Normalize(0.5, 0.5)],
        )
        for name, (photos, sampler, steps) in setups.items()
    }
    contenders = {
        name: partial(steady_rate, loader, _touch, SKIPPED, BURST, settings.seconds)
        for name, loader in loaders.items()
    }
    title = f"Photos of {len(RATIOS)} shapes to buckets of {SIDE}x{SIDE} pixels"
    return compare(title, contenders, PEER, settings.rounds, "images a second")


def _touch(batch: raydl.Batch) -> int:
    images = batch["image"]
    assert abs(images[0, 0].numel() / SIDE**2 - 1) < 0.05
    images.numpy()[:, :, :, 0].sum()
    return len(images)


def _saved_with(
    ratios: tuple[float, ...], photos: sources.ImageFolder, folder: Path
) -> sources.ImageFolder:
    folder.mkdir()
    for number in range(PHOTOS):
        stretch = math.sqrt(ratios[number % len(ratios)])
        size = (round(STORED_SIDE * stretch), round(STORED_SIDE / stretch))
        image = Image.open(photos.paths[number * len(photos) // PHOTOS]).convert("RGB")
        image.resize(size).save(folder / f"{number}.jpg", quality=90)
    return sources.ImageFolder(folder)


def _copies(photos: sources.ImageFolder, folder: Path) -> Path:
    folder.mkdir()
    for number in range(HEADERS):
        (folder / f"{number}.jpg").hardlink_to(photos.paths[number % PHOTOS])
    return folder
