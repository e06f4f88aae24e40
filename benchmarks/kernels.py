"""The native pixel back end against the reference, on the same crops in one thread.

raydl's private modules are imported late, so that `regression` can run beside any release.
"""

from __future__ import annotations

import itertools
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from benchmarks.harness import Comparison, compare
from benchmarks.image_peers import SIDE
from benchmarks.normalizing import one_thread
from benchmarks.rates import repeated_rate
from benchmarks.settings import Settings

if TYPE_CHECKING:
    from raydl.imaging.backends.base import Backend
    from raydl.imaging.lazy_image import LazyImage
    from raydl.imaging.ops import Crop, Size

BATCH_SIZE, PICTURES = 64, 512


def races(settings: Settings) -> list[Comparison]:
    photos = settings.photos
    paths = [photos.paths[number * len(photos) // PICTURES] for number in range(PICTURES)]
    files, pixels = cropped_files(paths, BATCH_SIZE), _resized_pixels(paths)
    return [
        _race("Decoding random crops' regions", "Reference: DALI", files, settings),
        _race("Crop, resize and flip of decoded pixels", "Reference: torch", pixels, settings),
    ]


def cropped_files(
    paths: list[str], batch_size: int, centred: bool = False
) -> list[list[LazyImage]]:
    """Batches of pictures that record nothing but a crop."""
    from raydl.core import schema
    from raydl.imaging.encoded import read_header
    from raydl.imaging.lazy_image import LazyImage

    torch.manual_seed(0)
    headers = {path: read_header(Path(path).read_bytes()) for path in set(paths)}
    window, kind = _centre if centred else _random_window, schema.Image(3, "uint8")
    files = [headers[path] for path in paths]
    pictures = [LazyImage(file, "RGB", file.size, kind).then(window(file.size)) for file in files]
    return _in_batches(pictures, batch_size)


def rendered(backend: Backend, pictures: list[LazyImage]) -> int:
    """Asking for each array finishes any work that was put off, and trips over a failure."""
    return len([pixels.array for pixels in backend.render(pictures)])


def _resized_pixels(paths: list[str]) -> list[list[LazyImage]]:
    from raydl.imaging import ops
    from raydl.imaging.lazy_image import LazyImage

    decoded = {path: LazyImage.of(np.array(Image.open(path).convert("RGB"))) for path in set(paths)}
    resize = ops.Resize(SIDE, SIDE, "bilinear", antialias=True)
    pictures = [
        decoded[path].then(_random_window(decoded[path].size)).then(resize).then(flip)
        for path, flip in zip(paths, itertools.cycle(ops.Flip(x, False) for x in (True, False)))
    ]
    return _in_batches(pictures, BATCH_SIZE)


def _race(title: str, peer: str, batches: list[list[LazyImage]], settings: Settings) -> Comparison:
    from raydl.imaging.backends.native import NativeBackend
    from raydl.imaging.backends.reference import ReferenceBackend

    def render_all(backend: Backend) -> int:
        return sum(rendered(backend, batch) for batch in batches)

    backends = {peer: ReferenceBackend(), "raydl, native": NativeBackend()}
    contenders = {
        name: partial(repeated_rate, partial(render_all, backend), settings.seconds)
        for name, backend in backends.items()
    }
    with one_thread():
        for backend in backends.values():
            rendered(backend, batches[0])  # Imports, and DALI's pipeline.
        return compare(f"{title}, one thread", contenders, peer, settings.rounds, "images a second")


def _random_window(size: Size) -> Crop:
    from raydl.imaging.ops import Crop

    return Crop(**v2.RandomResizedCrop(SIDE).make_params([torch.empty(0, *size)]))


def _centre(size: Size) -> Crop:
    """What is left after resizing to 256 and cutting out 224."""
    from raydl.imaging.ops import Crop

    side = min(size) * SIDE // 256
    return Crop((size[0] - side) // 2, (size[1] - side) // 2, side, side)


def _in_batches(pictures: list[LazyImage], size: int) -> list[list[LazyImage]]:
    return [pictures[start : start + size] for start in range(0, len(pictures), size)]
