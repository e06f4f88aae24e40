"""What index arithmetic costs: seeking, memory, and indices a second at two sizes.

It also shows how evenly the ranks share the tokens of a step.
"""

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
from raydl import samplers, sources

SIZE, BATCH_SIZE = 1_280_000, 4096
RANKS = 8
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
        "Grouped, 40 groups": partial(samplers.Grouped, labels % 40),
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


def largest_over_mean(sampler: samplers.Sampler, batch_size: int, slicing: str) -> float:
    """Returns the tokens of each step's largest slice over those of its mean one, in an epoch."""
    lengths = sampler.lengths
    readers = raydl.Readers(per_shard=0)
    options = {"sampler": sampler, "slicing": slicing, "readers": readers}
    loader = raydl.Loader(sources.Table({"n": lengths}), global_batch_size=batch_size, **options)
    tokens = np.array(
        [[float(batch["n"].sum()) for batch in loader.shard(rank, RANKS)] for rank in range(RANKS)]
    )
    return tokens.max(axis=0).sum() / tokens.mean(axis=0).sum()


def balance() -> None:
    lengths = np.random.default_rng(0).lognormal(6, 0.9, 20_480).clip(16, 4096).round()

    class ShuffledWithLengths(samplers.Shuffled):
        def __init__(self) -> None:
            self.lengths = lengths

    cases = [
        ("Shuffled, 8 rows a rank", ShuffledWithLengths(), 64),
        ("Shuffled, 32 rows a rank", ShuffledWithLengths(), 256),
        ("Bucketed, 8 rows a rank", samplers.Bucketed(lengths), 64),
        ("Bucketed, 128 rows a rank", samplers.Bucketed(lengths), 1024),
        ("Bucketed, 32,768 tokens a rank", samplers.Bucketed(lengths, RANKS * 32_768), 1024),
    ]
    print(f"\nTokens of the largest of {RANKS} slices over the mean: contiguous, balanced")
    for name, sampler, batch_size in cases:
        before = largest_over_mean(sampler, batch_size, "contiguous")
        after = largest_over_mean(sampler, batch_size, "balanced")
        print(f"  {name}: {before:.3f}, {after:.3f}", flush=True)


def races(settings: Settings) -> list[Comparison]:
    seeking()
    balance()
    small = throughput(SIZE, settings.few_rounds, settings.seconds / 2)
    return [small, throughput(10 * SIZE, 1, 0)]  # One such epoch takes seconds.
