"""Images a second from a folder, against the other loaders."""

import itertools
import os
import pwd
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import raydl
from benchmarks import ceilings, threaded_peers
from benchmarks import image_peers as peers
from benchmarks.harness import CEILING, CORES, Comparison, compare
from benchmarks.normalizing import MEAN, STD
from benchmarks.rates import steady_rate
from benchmarks.ray_data import warm_workers
from benchmarks.settings import Settings
from examples.shapes import draw_folder
from raydl import sources
from raydl import transforms as T

BATCH_SIZE = 64
BATCHES = 512 * CORES  # In an epoch, which outlasts the fastest contender's round.
SKIPPED = 4 * CORES  # Twice what a DataLoader prefetches.
BURST = 2 * CORES  # Batches that may arrive together.
MOST_PHOTOS = 2048  # These fit a cache, decoded.
PEER, RAY_DATA = "DataLoader, tuned", "Ray Data, tuned"
RIVALS = {
    f"{CEILING}: DALI's decoding alone": ceilings.dali,
    f"{CEILING}: native decoding alone": ceilings.native,
    PEER: peers.data_loader,
    "DALI alone": peers.dali_alone,
    "SPDL": threaded_peers.spdl,
    "Grain": threaded_peers.grain,
    "torchdata nodes": threaded_peers.torchdata,
    RAY_DATA: peers.ray_data,
}


class DecodeUnseen(T.Decode):
    """Gives each file a new ending, so that raydl has no index for it, as in a first epoch."""

    def _open(self, value: bytes) -> tuple:
        return super()._open(value + os.urandom(8))


# The photos repeat, so the second of these is timed with an index for each.
OURS_BY_EPOCH = {"raydl, first epoch": DecodeUnseen, "raydl, later epochs": T.Decode}


def augmentation(normalize: bool = False, field: str = "image") -> list:
    steps = [T.Decode(field), T.RandomResizedCrop(peers.SIDE, field=field)]
    steps.append(T.RandomHorizontalFlip(field=field))
    return [*steps, T.Normalize(MEAN, STD, field=field)] if normalize else steps


def raydl_epoch(
    source: sources.Source,
    work: peers.Work,
    decode: T.Decode | None = None,
    cache: str | None = None,
) -> peers.Epoch:
    steps = (
        [T.Resize(256), T.CenterCrop(peers.SIDE)]
        if work.validation
        else augmentation(work.normalize)[1:]
    )
    loader = raydl.Loader(
        source,
        global_batch_size=work.batch_size,
        transform=[decode or T.Decode(), *steps],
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
    distinct = min(len(photos), MOST_PHOTOS)
    source = photos.subset(np.arange(batches * batch_size) % distinct * (len(photos) // distinct))
    labels = [0] * len(source) if source.labels is None else source.labels.tolist()
    return source, peers.Work(list(source.paths), labels, batch_size, **kind)


def uint8(settings: Settings) -> list[Comparison]:
    return [_uncached("Random crops, uint8", RIVALS, settings, settings.rounds)]


def float32(settings: Settings) -> list[Comparison]:
    title = "Random crops, normalized float32"
    return [_uncached(title, RIVALS, settings, settings.few_rounds, normalize=True)]


def other_jpegs(settings: Settings) -> list[Comparison]:
    """The same photos as cameras and as websites store them."""
    comparisons = []
    for kind, is_progressive in [("4:2:0", False), ("progressive 4:2:0", True)]:
        folder = settings.scratch / kind.replace(":", "")
        own = replace(settings, photos=_saved_again(settings.photos, folder, is_progressive))
        title = f"Random crops of {kind} files, uint8"
        comparisons.append(_uncached(title, {PEER: peers.data_loader}, own, own.few_rounds))
    return comparisons


def validation(settings: Settings) -> list[Comparison]:
    # One stands for the threaded peers, which run the same kernels. Ray Data is behind them.
    rivals = {k: v for k, v in RIVALS.items() if k not in ("Grain", "torchdata nodes", RAY_DATA)}
    title = "Resize and centre crop"
    return [_uncached(title, rivals, settings, settings.few_rounds, validation=True)]


def cached(settings: Settings) -> list[Comparison]:
    def race(kind: str, rounds: int) -> Comparison:
        source, work = repeated(settings.photos, BATCHES, normalize=kind != "uint8")
        ours = raydl_epoch(source, work, cache="2GB")
        # Ten draws a photo leave next to none of them out of the cache.
        for _ in itertools.islice(ours(), 10 * len(set(work.paths)) // BATCH_SIZE):
            pass
        epochs = {
            PEER: peers.data_loader(work),
            "DataLoader, decoded images in memory": peers.data_loader_from_memory(work),
            'raydl, cache="2GB"': ours,
        }
        return _race(f"Random crops, cached, {kind}", epochs, PEER, settings, rounds)

    return [race("uint8", settings.rounds), race("normalized float32", settings.few_rounds)]


def large(settings: Settings) -> list[Comparison]:
    source, work = repeated(_enlarged(settings.photos, settings.scratch), BATCHES, batch_size=4)
    peer = "DataLoader, decoding at a quarter scale"
    epochs = {
        peer: peers.data_loader_drafting(work),
        **_ours(source, work, max_side=1024),
    }
    return [_race("12-megapixel JPEGs, max_side=1024", epochs, peer, settings, settings.few_rounds)]


def _ours(source: sources.Source, work: peers.Work, **options: int) -> dict[str, peers.Epoch]:
    return {
        name: raydl_epoch(source, work, decode(**options)) for name, decode in OURS_BY_EPOCH.items()
    }


def _uncached(
    title: str,
    rivals: dict[str, Callable[[peers.Work], peers.Epoch]],
    settings: Settings,
    rounds: int,
    **kind: bool,
) -> Comparison:
    source, work = repeated(settings.photos, BATCHES, **kind)
    epochs = {name: rivals[name](work) for name in ([PEER] if settings.quick else rivals)}
    # raydl goes first, or its readers would take over Ray Data's warm workers.
    return _race(title, _ours(source, work) | epochs, PEER, settings, rounds)


def _race(
    title: str, epochs: dict[str, peers.Epoch], peer: str, settings: Settings, rounds: int
) -> Comparison:
    def rate(name: str) -> float:
        if name == RAY_DATA:
            warm_workers(peers.TASKS_A_CORE * CORES, ["ray.data", "torchvision"])
        use = len if name.startswith(CEILING) else touch
        return steady_rate(epochs[name](), use, SKIPPED, BURST, settings.seconds)

    contenders = {name: partial(rate, name) for name in epochs}
    return compare(title, contenders, peer, rounds, "images a second")


def _saved_again(photos: sources.Source, folder: Path, progressive: bool) -> sources.ImageFolder:
    folder.mkdir()
    for number, path in enumerate(list(photos.paths)[:: len(photos) // MOST_PHOTOS + 1]):
        image = Image.open(path).convert("RGB")
        image.save(folder / f"{number}.jpg", quality=90, subsampling=2, progressive=progressive)
    return sources.ImageFolder(folder)


def _enlarged(photos: sources.Source, folder: Path) -> sources.ImageFolder:
    """A sensor's grain brings them to about 3 MB each, as from a phone."""
    grain = np.random.default_rng(0).normal(0, 4, (3024, 4032, 1))
    for number, path in enumerate(list(photos.paths)[:: len(photos) // 8 + 1]):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((4032, 3024))) + grain
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.jpg", quality=92
        )
    return sources.ImageFolder(folder)
