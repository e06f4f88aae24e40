"""One loader for every kind of sampler, over 60 samples that draw random numbers."""

import random

import numpy as np
import torch
from torch.utils import data

from raydl import samplers, sources
from tests.helpers.support import loader

SIZE, BATCH_SIZE = 60, 8
LABELS = [0] * 40 + [1] * 15 + [2] * 5


def noisy(index):
    return {"index": index, "noise": np.array([random.random(), np.random.rand(), torch.rand(())])}


class Backwards(samplers.Sampler):
    def num_steps(self, epoch):
        return 3 + epoch.number % 2

    def batch(self, epoch, step):
        return [epoch.size - 1 - step * epoch.batch_size - n for n in range(epoch.batch_size)]


class UnevenBatches:
    """A batch sampler with state of its own, on the global generator."""

    def __init__(self):
        self.shift = 0

    def __iter__(self):
        self.shift += 1
        for count in (3, 8, 1, 5):
            yield [(index + self.shift) % SIZE for index in random.sample(range(SIZE), count)]


class Stepwise:
    def __init__(self, is_epoch_based):
        self.is_epoch_based = is_epoch_based
        self.length = 4 if is_epoch_based else None
        self.resets = self.made = 0

    def get_next_batch_indices(self):
        if self.made == self.length:
            raise StopIteration
        self.made += 1
        return [self.resets, *np.random.randint(SIZE, size=BATCH_SIZE - 1)]

    def reset(self):
        assert self.is_epoch_based
        self.resets, self.made = self.resets + 1, 0


LENGTHS = [1 + index * 7 % 23 for index in range(SIZE)]
SINCE_RELEASE_1 = {
    "repeated": samplers.Repeated,
    "bucketed": lambda: samplers.Bucketed(np.sqrt(LENGTHS)),
    "bucketed by tokens": lambda: samplers.Bucketed(LENGTHS, max_tokens=90),
    "grouped": lambda: samplers.Grouped([length % 3 for length in LENGTHS]),
}
BUILT_IN = {
    "sequential": samplers.Sequential,
    "shuffled": samplers.Shuffled,
    "subset": lambda: samplers.Subset(range(5, 50, 2), shuffle=True),
    "cycle": lambda: samplers.Cycle(range(3, 30), num_samples=20),
    "endless cycle": lambda: samplers.Cycle(range(11)),
    "balanced": lambda: samplers.Balanced(LABELS, num_samples=35, per_class=2),
    "weighted": lambda: samplers.Weighted(range(SIZE), num_samples=30),
    "domains": lambda: samplers.Domains([42, 18], until="longest"),
    "some domains": lambda: samplers.Domains([20, 15, 12, 13], per_batch=2),
    "sequences": lambda: samplers.Sequences([1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 10]),
    **SINCE_RELEASE_1,
}
ALL = {
    **BUILT_IN,
    "custom": Backwards,
    "torch": lambda: data.RandomSampler(range(SIZE), num_samples=30),
    "torch with a generator": lambda: data.BatchSampler(
        data.WeightedRandomSampler([1] * SIZE, 30, generator=torch.Generator().manual_seed(1)),
        7,
        False,
    ),
    "uneven": UnevenBatches,
    "stepwise": lambda: Stepwise(True),
    "endless stepwise": lambda: Stepwise(False),
}


def case(name, **options):
    return loader(sources.Function(noisy, SIZE), BATCH_SIZE, sampler=ALL[name](), **options)
