"""Images a second from a folder, against DataLoader, DALI and Ray Data: `make bench`."""

import argparse
import os
import pwd
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import raydl
from benchmarks import image_peers as peers
from benchmarks.harness import CORES, compare, start_ray, steady_rate
from examples.shapes import draw_folder
from raydl import sources
from raydl import transforms as T

BATCH_SIZE = 64
SKIPPED = 4 * CORES  # Twice what any contender prefetches.
PEER = "DataLoader, tuned"


def augmentation(normalize: bool = False, field: str = "image") -> list:
    steps = [T.Decode(field), T.RandomResizedCrop(peers.SIDE, field=field)]
    steps.append(T.RandomHorizontalFlip(field=field))
    return [*steps, T.Normalize(peers.MEAN, peers.STD, field=field)] if normalize else steps


def raydl_epoch(source: sources.Source, normalize: bool) -> peers.Epoch:
    loader = raydl.Loader(source, global_batch_size=BATCH_SIZE, transform=augmentation(normalize))
    return lambda: (batch["image"] for batch in loader)


def touch(images: torch.Tensor) -> int:
    """Read from every page of the batch, as a copy to a GPU would."""
    assert images.shape[1:] == (3, peers.SIDE, peers.SIDE)
    images.numpy()[:, :, ::4, 0].sum()
    return len(images)


def photos_in(folder: str | None, scratch: str) -> sources.ImageFolder:
    if folder is None:
        return sources.ImageFolder(draw_folder(Path(scratch, "shapes"), 64, size=(500, 375)))
    if folder.startswith("~/"):  # HOME now points at a scratch folder.
        folder = pwd.getpwuid(os.getuid()).pw_dir + folder[1:]
    return sources.ImageFolder(folder)


def run(photos: sources.ImageFolder, normalize: bool, options: argparse.Namespace) -> None:
    indices = np.arange((options.batches + 2 * SKIPPED) * BATCH_SIZE) % len(photos)
    source = photos.subset(indices)
    labels = [0] * len(source) if source.labels is None else source.labels.tolist()
    work = peers.Work(list(source.paths), labels, BATCH_SIZE, normalize)
    makers = {
        "DataLoader, Pillow": partial(peers.data_loader, work, pillow=True),
        PEER: partial(peers.data_loader, work, pillow=False),
        "DALI alone": partial(peers.dali_alone, work),
        "Ray Data, as documented": partial(peers.ray_data_as_documented, work),
        "Ray Data, tuned": partial(peers.ray_data_tuned, work),
        "raydl": partial(raydl_epoch, source, normalize),
    }
    names = [PEER, "raydl"] if options.quick else list(makers)
    contenders = {
        name: lambda epoch=epoch: steady_rate(epoch(), touch, SKIPPED, options.batches)
        for name, epoch in ((name, makers[name]()) for name in names)
    }
    title = "Normalized float32" if normalize else "uint8"
    compare(title, contenders, PEER, options.rounds, "images a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an image folder; by default, JPEGs are drawn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=24 * CORES, help="timed in each round")
    parser.add_argument("--quick", action="store_true", help="only the tuned DataLoader and raydl")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        photos = photos_in(options.data, scratch)
        start_ray()
        for normalize in (False, True):
            run(photos, normalize, options)


if __name__ == "__main__":
    main()
