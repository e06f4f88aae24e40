"""Counts the bytes that leave a spread reader's host for each image, on its network interface."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import raydl
from examples.deit import MEAN, STD, augmentation
from examples.shapes import draw_folder
from raydl import sources
from raydl import transforms as T
from testbed.hosts import Hosts, obstacle, start_head

SIDE, BATCH_SIZE, CLASSES = 224, 64, 1000


def recipes() -> dict[str, list[T.Transform]]:
    crop = [T.Decode(), T.RandomResizedCrop(SIDE), T.RandomHorizontalFlip()]
    normalized = [*crop, T.Normalize(MEAN, STD)]
    return {
        "Crop and flip": crop,
        "Normalize": normalized,
        "Normalize, RandomErasing": [*normalized, T.RandomErasing(0.25)],
        "Normalize, MixUp": [*normalized, T.MixUp(num_classes=CLASSES)],
        "DeiT: noise patches, MixUp or CutMix": augmentation(CLASSES, SIDE),
        "Normalize, then a Map that takes floats": [*normalized, T.Map(abs, "image")],
    }


def measure(folder: Path, images: int, hosts: Hosts) -> dict[str, float]:
    (host,) = hosts.add(1, {"reader": 1})
    photos = sources.ImageFolder(folder)
    source = photos.subset([number % len(photos) for number in range(images)])
    readers = raydl.Readers(per_shard=1, placement="spread", resources={"reader": 1})
    options: dict[str, Any] = {"global_batch_size": BATCH_SIZE, "readers": readers}
    sent = {}
    for name, transform in recipes().items():
        with raydl.Loader(source, transform=transform, **options) as loader:
            before = host.bytes_sent()
            delivered = sum(len(batch["image"]) for batch in loader)
            sent[name] = (host.bytes_sent() - before) / delivered
    return sent


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wire", description=__doc__)
    parser.add_argument("--data", type=Path, help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--images", type=int, default=2048, help="for each recipe")
    options = parser.parse_args()
    if reason := obstacle():
        sys.exit(f"This benchmark needs hosts, but {reason}.")
    with tempfile.TemporaryDirectory() as scratch, start_head() as head:
        folder = options.data.resolve() if options.data else draw_folder(Path(scratch), 25)
        sent = head.run(partial(measure, folder, options.images))
    pixels = 3 * SIDE * SIDE
    print(f"\nBytes on the wire an image; its uint8 pixels are {pixels:,}")
    for name, count in sent.items():
        print(f"  {name:44}{count:10,.0f}{count / pixels:7.2f}x")


if __name__ == "__main__":
    main()
