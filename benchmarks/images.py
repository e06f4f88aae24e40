"""Images a second from a folder, against DataLoader, DALI and Ray Data."""

import os
import pwd
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import raydl
from benchmarks import image_peers as peers
from benchmarks.harness import CORES, Comparison, compare, steady_rate
from examples.shapes import draw_folder
from raydl import sources
from raydl import transforms as T

BATCH_SIZE = 64
SKIPPED = 4 * CORES  # Twice what any contender prefetches.
PEER, CEILING = "DataLoader, tuned", "The ceiling: decoding alone"


def augmentation(normalize: bool = False, field: str = "image") -> list:
    steps = [T.Decode(field), T.RandomResizedCrop(peers.SIDE, field=field)]
    steps.append(T.RandomHorizontalFlip(field=field))
    return [*steps, T.Normalize(peers.MEAN, peers.STD, field=field)] if normalize else steps


def raydl_epoch(
    source: sources.Source, work: peers.Work, cache: str | None = None, max_side: int | None = None
) -> peers.Epoch:
    steps = (
        [T.Resize(256), T.CenterCrop(peers.SIDE)]
        if work.validation
        else augmentation(work.normalize)[1:]
    )
    loader = raydl.Loader(
        source,
        global_batch_size=work.batch_size,
        transform=[T.Decode(max_side=max_side), *steps],
        readers=raydl.Readers(cache=cache),
    )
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


def repeated(
    photos: sources.Source, batches: int, batch_size: int = BATCH_SIZE, **kind: bool
) -> tuple[sources.Source, peers.Work]:
    source = photos.subset(np.arange(batches * batch_size) % len(photos))
    labels = [0] * len(source) if source.labels is None else source.labels.tolist()
    return source, peers.Work(list(source.paths), labels, batch_size, **kind)


def uint8(photos: sources.Source, options: Namespace) -> Comparison:
    source, work = repeated(photos, options.batches + 2 * SKIPPED)
    ours = {
        "raydl": raydl_epoch(source, work),
        "raydl, cached": raydl_epoch(source, work, cache="2GB"),
    }
    return _race("Random crops, uint8", _peers(work, options) | ours, options)


def float32(photos: sources.Source, options: Namespace) -> Comparison:
    source, work = repeated(photos, options.batches + 2 * SKIPPED, normalize=True)
    epochs = _peers(work, options) | {"raydl": raydl_epoch(source, work)}
    return _race("Random crops, normalized float32", epochs, options)


def validation(photos: sources.Source, options: Namespace) -> Comparison:
    source, work = repeated(photos, options.batches + 2 * SKIPPED, validation=True)
    epochs = {PEER: peers.data_loader(work), "raydl": raydl_epoch(source, work)}
    return _race("Resize and centre crop", {CEILING: peers.decoding_alone(work), **epochs}, options)


def large(photos: sources.Source, options: Namespace) -> Comparison:
    with tempfile.TemporaryDirectory() as scratch:
        enlarged = _enlarged(photos, Path(scratch))
        source, work = repeated(enlarged, options.batches + 2 * SKIPPED, batch_size=4)
        epochs = {
            CEILING: peers.drafting_alone(work),
            PEER: peers.data_loader(work),
            "DataLoader, Pillow's draft mode": peers.data_loader(work, peers.open_draft),
            "raydl, max_side=1024": raydl_epoch(source, work, max_side=1024),
        }
        return _race("12-megapixel JPEGs", epochs, options)


def _peers(work: peers.Work, options: Namespace) -> dict[str, peers.Epoch]:
    makers = {
        CEILING: peers.decoding_alone,
        "DataLoader, Pillow": lambda work: peers.data_loader(work, peers.open_whole),
        PEER: peers.data_loader,
        "DALI alone": peers.dali_alone,
        "Ray Data, as documented": peers.ray_data_as_documented,
        "Ray Data, tuned": peers.ray_data_tuned,
    }
    return {name: makers[name](work) for name in ([PEER] if options.quick else makers)}


def _race(title: str, epochs: dict[str, peers.Epoch], options: Namespace) -> Comparison:
    def rate(name: str) -> float:
        return steady_rate(
            epochs[name](), len if name == CEILING else touch, SKIPPED, options.batches
        )

    for name in epochs:
        if "cached" in name:
            rate(name)  # The first epoch fills the cache.
    contenders = {name: partial(rate, name) for name in epochs}
    return compare(title, contenders, PEER, options.rounds, "images a second")


def _enlarged(photos: sources.Source, folder: Path) -> sources.ImageFolder:
    """A sensor's grain brings them to about 3 MB each, as from a phone."""
    grain = np.random.default_rng(0).normal(0, 4, (3024, 4032, 1))
    for number, path in enumerate(list(photos.paths)[:: len(photos) // 8 + 1]):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((4032, 3024))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=92
        )
    return sources.ImageFolder(folder)
