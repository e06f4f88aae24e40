"""The same shard with readers that are its own children, as under torchrun, and with Ray's."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import raydl
from benchmarks import images
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.rates import Touch, endless, steady_rate
from benchmarks.settings import Settings
from benchmarks.small_batches import SMALL_BATCH, TABLE_ROWS
from raydl import sources
from raydl.runtime.spec import ShardSpec

CHILDREN, ACTORS = "raydl, no Ray", "Ray's actors"
SLOW_SECONDS = 0.05  # Of each read, and of each training step.


def races(settings: Settings) -> list[Comparison]:
    photos, _ = images.repeated(settings.photos, images.BATCHES)
    features = np.random.default_rng(0).random((TABLE_ROWS, 32), np.float32)
    of_photos = partial(
        raydl.Loader, photos, global_batch_size=images.BATCH_SIZE, transform=images.augmentation()
    )
    of_rows = partial(raydl.Loader, sources.Table({"x": features}), global_batch_size=SMALL_BATCH)

    def slow_read(index: int) -> int:  # Nested, so that readers need not import the benchmarks.
        time.sleep(SLOW_SECONDS)
        return index

    slow = partial(raydl.Loader, sources.Function(slow_read, 10_000), global_batch_size=1)
    return [
        _race("Photos", of_photos, lambda b: images.touch(b["image"]), 2 * CORES, settings),
        _race("A table, batch 32", of_rows, lambda batch: len(batch["x"]), 4096 * CORES, settings),
        _race("A slow read beside a slow step", slow, _slow_step, 4, settings),
    ]


def _race(
    title: str, build: Callable[[], raydl.Loader], touch: Touch, burst: int, settings: Settings
) -> Comparison:
    def rate(name: str, shard: Iterable[Any]) -> float:
        # Both run beside the same Ray, so that its own processes weigh on both alike.
        with mock.patch.object(ShardSpec, "uses_ray", lambda _: name == ACTORS):
            return steady_rate(endless(shard), touch, 2 * burst, burst, settings.seconds)

    with build() as loader:
        contenders = {name: partial(rate, name, loader.shard(0, 1)) for name in (ACTORS, CHILDREN)}
        title = f"{title}, without Ray"
        return compare(title, contenders, ACTORS, settings.rounds, "samples a second")


def _slow_step(batch: Any) -> int:
    time.sleep(SLOW_SECONDS)
    return len(batch["item"])
