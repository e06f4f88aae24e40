"""Where fixed costs show: small batches, the end of an epoch, and the first batch."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import raydl
from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import CORES, Comparison, compare, start_ray, turns
from benchmarks.rates import duration, endless, steady_rate
from benchmarks.settings import Settings
from raydl import sources

SMALL_BATCH, TABLE_ROWS = 32, 2_000_000
IMPORTING = "import torch, in a new process"


class _Rows:
    """Takes a list of indices."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["label"])

    def __getitem__(self, indices: list[int]) -> dict[str, np.ndarray]:
        rows = np.array(indices)
        return {name: column.take(rows, 0) for name, column in self.columns.items()}


def small_batches(settings: Settings) -> list[Comparison]:
    chance = np.random.default_rng(0)
    columns = {
        "features": chance.random((TABLE_ROWS, 32), np.float32),
        "user": chance.integers(1 << 20, size=TABLE_ROWS),
        "label": chance.integers(2, size=TABLE_ROWS),
    }
    data, workers = _Rows(columns), {"persistent_workers": True, "prefetch_factor": 8}
    # Whole batches are indexed at once, and small arrays cross a pipe faster than tensors do.
    batches = BatchSampler(RandomSampler(data), SMALL_BATCH, drop_last=False)
    theirs = partial(DataLoader, data, None, sampler=batches, collate_fn=dict)
    ours = partial(raydl.Loader, sources.Table(columns), global_batch_size=SMALL_BATCH)
    peer = f"DataLoader, {CORES} workers"
    loaders = {
        peer: theirs(num_workers=CORES, **workers),
        "DataLoader, no workers": theirs(),
        "raydl": ours(),
        "raydl, per_shard=0": ours(readers=raydl.Readers(per_shard=0)),
    }

    def rate(loader: DataLoader | raydl.Loader) -> float:
        batches = endless(loader)
        if isinstance(loader, DataLoader):
            batches = ({k: torch.from_numpy(v) for k, v in batch.items()} for batch in batches)
        return steady_rate(batches, lambda batch: len(batch["label"]), 1000, 1000, settings.seconds)

    contenders = {name: partial(rate, loader) for name, loader in loaders.items()}
    return [compare("A table, batch 32", contenders, peer, settings.few_rounds, "rows a second")]


def pause(settings: Settings) -> list[Comparison]:
    """The training step takes a quarter longer than the tuned DataLoader needs for a batch."""
    source, work = images.repeated(settings.photos, 6 * CORES)
    epochs = {images.PEER: peers.data_loader(work), "raydl": images.raydl_epoch(source, work)}
    for epoch in epochs.values():
        list(epoch())
    step = 1.25 * duration(lambda: list(epochs[images.PEER]())) / (6 * CORES)

    def steps_waited(epoch: peers.Epoch) -> float:
        for _ in epoch():
            time.sleep(step)
            ended = time.perf_counter()
        batches = iter(epoch())
        next(batches)
        waited = time.perf_counter() - ended
        list(batches)
        return waited / step

    contenders = {name: partial(steps_waited, epoch) for name, epoch in epochs.items()}
    title = "The pause between epochs"
    return [compare(title, contenders, images.PEER, settings.few_rounds, "steps")]


def first_batch(settings: Settings) -> list[Comparison]:
    """From building a loader to its first batch: on an unused Ray, and then beside that loader."""
    source, work = images.repeated(settings.photos, 4 * CORES)
    builders = {
        # Fewer workers, to import torch sooner.
        images.RAY_DATA: partial(peers.ray_data, work, tasks_a_core=1),
        "raydl": partial(images.raydl_epoch, source, work),
    }
    first: dict[str, list[float]] = {name: [] for name in builders}
    second: dict[str, list[float]] = {name: [] for name in [IMPORTING, *builders]}
    for name in turns(list(builders), settings.few_rounds):
        start_ray()
        time.sleep(2)  # Ray's own processes finish starting.
        if name == "raydl":
            second[IMPORTING].append(_importing_torch())
        alive = []
        for times in (first, second):
            took, epoch = _first_batch(builders[name])
            times[name].append(took)
            alive.append(epoch)
            time.sleep(0.5)  # Lets its prefetching finish.
        del alive, epoch  # While their Ray still runs.
    return [
        Comparison("The first batch", "seconds", images.RAY_DATA, first).show(),
        Comparison("A second loader's first batch", "seconds", IMPORTING, second).show(),
    ]


def _first_batch(build: Callable[[], peers.Epoch]) -> tuple[float, peers.Epoch]:
    started = time.perf_counter()
    epoch = build()
    batches = iter(epoch())
    next(batches)
    took = time.perf_counter() - started
    list(batches)
    return took, epoch


def _importing_torch() -> float:
    """Without the interpreter's own start."""
    code = "from time import perf_counter as now; at = now(); import torch; print(now() - at)"
    return float(subprocess.check_output([sys.executable, "-c", code]))
