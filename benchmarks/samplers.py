"""What index arithmetic costs: seeking, memory, and indices a second at two sizes."""

import itertools
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.rates import duration, repeated_rate
from benchmarks.settings import Settings
from raydl import samplers

SIZE, BATCH_SIZE = 1_280_000, 4096
PEER = "torch RandomSampler, batched"


def plan(sampler: samplers.Sampler, size: int, batch_size: int = BATCH_SIZE) -> Sequence:
    return raydl.Loader(range(size), global_batch_size=batch_size, sampler=sampler).plan(epoch=1)


def builders(size: int) -> dict[str, Callable[[], samplers.Sampler]]:
    chance = np.random.default_rng(0)
    labels, weights = chance.integers(0, 1000, size), chance.random(size)
    return {
        "Shuffled": samplers.Shuffled,
        "Subset": partial(samplers.Subset, range(size), shuffle=True),
        "Cycle": partial(samplers.Cycle, range(size)),
        "Balanced, 1,000 classes": partial(samplers.Balanced, labels),
        "Weighted": partial(samplers.Weighted, weights),
        "Domains, 16 of 1,000": partial(samplers.Domains, [size // 1000] * 1000, per_batch=16),
        "Sequences of 40": partial(samplers.Sequences, [40] * (size // 40)),
    }


def epoch(make: Callable[[], samplers.Sampler], size: int) -> int:
    """Building the sampler is part of the cost."""
    return sum(map(len, itertools.islice(plan(make(), size), size // BATCH_SIZE)))


def throughput(size: int, rounds: int, seconds: float) -> Comparison:
    shuffled = torch.utils.data.RandomSampler(range(size))
    peer = torch.utils.data.BatchSampler(shuffled, BATCH_SIZE, drop_last=True)
    epochs = {PEER: lambda: sum(map(len, peer))}
    epochs |= {name: partial(epoch, make, size) for name, make in builders(size).items()}
    contenders = {name: partial(repeated_rate, work, seconds) for name, work in epochs.items()}
    title = f"Samplers, {size:,} samples, batch {BATCH_SIZE}"
    return compare(title, contenders, PEER, rounds, "indices a second")


def seeking() -> None:
    huge = plan(samplers.Shuffled(), 10**9)
    steps = np.random.default_rng(0).integers(0, len(huge), 200).tolist()
    slowest = max(duration(partial(huge.__getitem__, step)) for step in steps)
    tracemalloc.start()
    plan(samplers.Shuffled(), 10**9)[steps[0]]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"\nShuffled, 10^9 samples: slowest of 200 seeks {slowest * 1e3:.1f} ms, "
        f"{peak / 1e6:.1f} MB"
    )

    print("Reaching step 10^6 at batch 256:")
    domains = plan(samplers.Domains([10**7] * 100, per_batch=4), 10**9, 256)
    print(f"  Domains, 4 of 100: {duration(lambda: domains[10**6]):.3f} s")
    for shortest, longest in [(20, 200), (20, 60), (5, 15)]:
        lengths = np.random.default_rng(0).integers(shortest, longest + 1, 5000)
        played = plan(samplers.Sequences(lengths), int(lengths.sum()), 256)
        took = duration(partial(played.__getitem__, 10**6))
        print(f"  Sequences of {shortest} to {longest} frames: {took:.1f} s", flush=True)


def races(settings: Settings) -> list[Comparison]:
    seeking()
    small = throughput(SIZE, settings.few_rounds, settings.seconds / 2)
    return [small, throughput(10 * SIZE, 1, 0)]  # One such epoch takes seconds.
