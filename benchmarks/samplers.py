"""What index arithmetic costs: seeking, memory, and indices a second at two sizes."""

import itertools
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import raydl
from benchmarks.harness import compare, whole_rate
from raydl import samplers

SIZE, BATCH_SIZE = 1_280_000, 4096
PEER = "torch RandomSampler, batched"


def plan(sampler: samplers.Sampler, size: int, batch_size: int = BATCH_SIZE):
    return raydl.Loader(range(size), global_batch_size=batch_size, sampler=sampler).plan(epoch=1)


def builders(size: int) -> dict[str, Callable[[], samplers.Sampler]]:
    chance = np.random.default_rng(0)
    labels, weights = chance.integers(0, 1000, size), chance.random(size)
    return {
        "Sequential": samplers.Sequential,
        "Shuffled": samplers.Shuffled,
        "Subset": partial(samplers.Subset, range(size), shuffle=True),
        "Cycle": partial(samplers.Cycle, range(size)),
        "Balanced, 1,000 classes": partial(samplers.Balanced, labels),
        "Weighted": partial(samplers.Weighted, weights),
        "Domains, 8": partial(samplers.Domains, [size // 8] * 8),
        "Domains, 16 of 1,000": partial(samplers.Domains, [size // 1000] * 1000, per_batch=16),
        "Sequences of 40": partial(samplers.Sequences, [40] * (size // 40)),
    }


def epoch_rate(make: Callable[[], samplers.Sampler], size: int) -> float:
    """Building the sampler is part of the cost."""
    steps = size // BATCH_SIZE
    took = seconds(lambda: sum(map(len, itertools.islice(plan(make(), size), steps))))
    return steps * BATCH_SIZE / took


def throughput() -> None:
    """Under n log n, a rate at ten times the size is at least 0.86 of the rate before."""
    shuffled = torch.utils.data.RandomSampler(range(SIZE))
    peer = torch.utils.data.BatchSampler(shuffled, BATCH_SIZE, drop_last=True)
    contenders = {PEER: partial(whole_rate, peer, len)}
    small, large = builders(SIZE), builders(10 * SIZE)
    for name in small:
        contenders[name] = partial(epoch_rate, small[name], SIZE)
        contenders[f"{name}, 10x the size"] = partial(epoch_rate, large[name], 10 * SIZE)
    compare(f"{SIZE:,} samples, batch {BATCH_SIZE}", contenders, PEER, 3, "indices a second")


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def seeking() -> None:
    huge = plan(samplers.Shuffled(), 10**9)
    steps = np.random.default_rng(0).integers(0, len(huge), 200).tolist()
    slowest = max(seconds(partial(huge.__getitem__, step)) for step in steps)
    tracemalloc.start()
    plan(samplers.Shuffled(), 10**9)[steps[0]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"Shuffled, 10^9 samples: slowest of 200 seeks {slowest * 1e3:.1f} ms, {peak / 1e6:.1f} MB"
    )

    print("Reaching step 10^6 at batch 256:")
    domains = plan(samplers.Domains([10**7] * 100, per_batch=4), 10**9, 256)
    print(f"  Domains, 4 of 100: {seconds(lambda: domains[10**6]):.3f} s")
    for shortest, longest in [(20, 200), (20, 60), (5, 15)]:
        lengths = np.random.default_rng(0).integers(shortest, longest + 1, 5000)
        played = plan(samplers.Sequences(lengths), int(lengths.sum()), 256)
        took = seconds(partial(played.__getitem__, 10**6))
        print(f"  Sequences of {shortest} to {longest} frames: {took:.1f} s", flush=True)


if __name__ == "__main__":
    seeking()
    throughput()
