"""Where fixed costs show: small batches, the end of an epoch, and the first batch."""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np
import ray
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import raydl
from benchmarks import image_peers as peers
from benchmarks import images
from benchmarks.harness import CORES, Comparison, compare, start_ray, steady_rate, whole_rate
from raydl import sources

SMALL_BATCH = 32


class _Rows:
    """Takes an index, or a list of them."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["label"])

    def __getitem__(self, index: int | list[int]) -> dict[str, np.ndarray]:
        return {name: column[index] for name, column in self.columns.items()}


def small_batches(_: sources.Source, options: Namespace) -> Comparison:
    skipped, count = 1000, 100 * options.batches
    rows, chance = (2 * skipped + count) * SMALL_BATCH, np.random.default_rng(0)
    columns = {
        "features": chance.random((rows, 32), np.float32),
        "user": chance.integers(1 << 20, size=rows),
        "label": chance.integers(2, size=rows),
    }
    data, workers = _Rows(columns), {"num_workers": 2, "persistent_workers": True}
    plain = DataLoader(data, SMALL_BATCH, shuffle=True, **workers)
    # Whole batches are indexed at once, and small arrays cross a pipe faster than tensors do.
    batches = BatchSampler(RandomSampler(data), SMALL_BATCH, drop_last=False)
    tuned = DataLoader(data, None, sampler=batches, collate_fn=dict, prefetch_factor=8, **workers)
    loader = raydl.Loader(sources.Table(columns), global_batch_size=SMALL_BATCH)
    epochs = {
        "DataLoader": lambda: plain,
        images.PEER: lambda: ({k: torch.from_numpy(v) for k, v in b.items()} for b in tuned),
        "raydl": lambda: loader,
    }
    contenders = {
        name: lambda epoch=epoch: steady_rate(epoch(), lambda b: len(b["label"]), skipped, count)
        for name, epoch in epochs.items()
    }
    return compare("A table, batch 32", contenders, images.PEER, options.rounds, "rows a second")


def pause(photos: sources.Source, options: Namespace) -> Comparison:
    """The training step takes a quarter longer than the tuned DataLoader needs for a batch."""
    source, work = images.repeated(photos, 6 * CORES)
    epochs = {images.PEER: peers.data_loader(work), "raydl": images.raydl_epoch(source, work)}
    for epoch in epochs.values():
        list(epoch())
    step = 1.25 * images.BATCH_SIZE / whole_rate(epochs[images.PEER](), len)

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
    return compare("The pause between epochs", contenders, images.PEER, options.rounds, "steps")


def first_batch(photos: sources.Source, options: Namespace) -> Comparison:
    source, work = images.repeated(photos, 4 * CORES)

    def seconds(build: Callable[[], peers.Epoch], runs: int) -> float:
        ray.shutdown()
        start_ray()
        time.sleep(3)  # Ray's own processes finish starting.
        for _ in range(runs):
            started = time.perf_counter()
            batches = iter(build()())
            next(batches)
            took = time.perf_counter() - started
            list(batches)
        return took

    ray_data, ours = partial(peers.ray_data_tuned, work), partial(images.raydl_epoch, source, work)
    contenders = {
        "Ray Data, tuned": partial(seconds, ray_data, 1),
        "raydl": partial(seconds, ours, 1),
        "Ray Data, tuned, a second time": partial(seconds, ray_data, 2),
        "raydl, a second time": partial(seconds, ours, 2),
    }
    rounds = min(options.rounds, 3)
    return compare("The first batch", contenders, "Ray Data, tuned", rounds, "seconds")
