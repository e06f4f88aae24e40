"""Where the cost of each batch and each sample shows: a table in memory, and a cheap dataset."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.rates import Touch, endless, steady_rate
from benchmarks.settings import Settings
from raydl import sources

SMALL_BATCH = 32
TABLE_ROWS = 2_000_000
WITH_WORKERS = f"DataLoader, {CORES} workers"
WORKERS = {"num_workers": CORES, "persistent_workers": True, "prefetch_factor": 8}
IN_PROCESS = raydl.Readers(per_shard=0)


class _Rows:
    """Takes a list of indices."""

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns["label"])

    def __getitem__(self, indices: list[int]) -> dict[str, np.ndarray]:
        rows = np.array(indices)
        return {name: column.take(rows, 0) for name, column in self.columns.items()}


def table(settings: Settings) -> list[Comparison]:
    chance = np.random.default_rng(0)
    columns = {
        "features": chance.random((TABLE_ROWS, 32), np.float32),
        "user": chance.integers(1 << 20, size=TABLE_ROWS),
        "label": chance.integers(2, size=TABLE_ROWS),
    }
    data = _Rows(columns)
    # Whole batches are indexed at once, and small arrays cross a pipe faster than tensors do.
    batches = BatchSampler(RandomSampler(data), SMALL_BATCH, drop_last=False)
    theirs = partial(DataLoader, data, None, sampler=batches, collate_fn=dict)
    ours = partial(raydl.Loader, sources.Table(columns), global_batch_size=SMALL_BATCH)

    def as_tensors(loader: DataLoader) -> Iterable[dict[str, torch.Tensor]]:
        for batch in endless(loader):
            yield {name: torch.from_numpy(column) for name, column in batch.items()}

    passes = {
        WITH_WORKERS: partial(as_tensors, theirs(**WORKERS)),
        "DataLoader, no workers": partial(as_tensors, theirs()),
        "raydl": partial(endless, ours()),
        "raydl, per_shard=0": partial(endless, ours(readers=IN_PROCESS)),
    }
    return [_race("A table, batch 32", passes, lambda batch: len(batch["label"]), settings)]


def cheap_dataset(settings: Settings) -> list[Comparison]:
    class Slices(torch.utils.data.Dataset):  # Local, so that readers need not import this module.
        def __init__(self, size: int) -> None:
            self.features = torch.rand(size, 32)
            self.labels = torch.randint(10, (size,)).tolist()

        def __len__(self) -> int:
            return len(self.labels)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
            return self.features[index], self.labels[index]

    data = Slices(TABLE_ROWS // 2)
    theirs = partial(DataLoader, data, batch_size=64, shuffle=True)
    ours = partial(raydl.Loader, data, global_batch_size=64)
    loaders = {
        WITH_WORKERS: theirs(**WORKERS),
        "DataLoader, no workers": theirs(),
        "raydl": ours(),
        "raydl, per_shard=0": ours(readers=IN_PROCESS),
    }
    passes = {name: partial(endless, loader) for name, loader in loaders.items()}
    return [_race("A cheap Dataset, batch 64", passes, lambda batch: len(batch[1]), settings)]


def _race(
    title: str, passes: Mapping[str, Callable[[], Iterable[Any]]], touch: Touch, settings: Settings
) -> Comparison:
    def rate(name: str) -> float:
        # What the workers have made ahead while idle goes by untimed.
        skipped = 6144 * CORES if name == "raydl" else 16 * CORES
        return steady_rate(passes[name](), touch, skipped, 1024, settings.seconds)

    contenders = {name: partial(rate, name) for name in passes}
    return compare(title, contenders, WITH_WORKERS, settings.rounds, "rows a second")
