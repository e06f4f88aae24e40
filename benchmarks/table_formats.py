"""Shuffled rows of Arrow and Lance, against a DataLoader over each format's own reader."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

import raydl
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.memory import show_peak
from benchmarks.rates import endless, steady_rate
from benchmarks.settings import Settings
from raydl import samplers, sources

ROWS = 200_000
WIDTH = 128
BATCH_SIZE = 256
WITH_WORKERS = f"DataLoader, {CORES} workers"


def make_rows() -> pa.Table:
    chance = np.random.default_rng(0)
    vectors = pa.FixedSizeListArray.from_arrays(chance.random(ROWS * WIDTH, np.float32), WIDTH)
    captions = [f"A caption for the row with the number {row}." for row in range(ROWS)]
    return pa.table({"vector": vectors, "label": chance.integers(10, size=ROWS), "text": captions})


class _SavedRows(Dataset):
    """Takes a batch at once and as Arrow, which is the quickest of the library's formats."""

    def __init__(self, path: Path) -> None:
        import datasets

        self.rows = datasets.load_from_disk(path).with_format("arrow")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitems__(self, indices: list[int]) -> pa.Table:
        return self.rows[indices]


class _LanceRows(Dataset):
    """Takes a batch at once. Each worker opens the table for itself."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: Any = None

    def __len__(self) -> int:
        return ROWS

    def __getitems__(self, indices: list[int]) -> pa.Table:
        import lance

        if self.rows is None:
            self.rows = lance.dataset(self.path)
        return self.rows.take(indices)


def _as_arrays(table: pa.Table) -> dict[str, Any]:
    """Small arrays cross a pipe faster than tensors do."""
    vectors = table["vector"].combine_chunks().flatten().to_numpy().reshape(-1, WIDTH)
    labels = table["label"].to_numpy()
    return {"vector": vectors.copy(), "label": labels.copy(), "text": table["text"].to_pylist()}


def _as_tensors(loader: DataLoader) -> Iterator[dict[str, Any]]:
    for batch in endless(loader):
        yield batch | {name: torch.from_numpy(batch[name]) for name in ("vector", "label")}


def arrow(settings: Settings) -> list[Comparison]:
    import datasets

    datasets.disable_progress_bars()
    path = settings.scratch / "saved"
    datasets.Dataset(make_rows()).save_to_disk(path, num_shards=4)
    comparison = _race("Arrow", sources.Arrow(path), partial(_SavedRows, path), "fork", settings)
    copies = [shutil.copytree(path, settings.scratch / f"copy-{n}") for n in range(10)]
    _show_memory("Arrow", sources.Arrow(copies))
    return [comparison]


def lance(settings: Settings) -> list[Comparison]:
    from lance import write_dataset

    rows = make_rows()
    path = settings.scratch / "rows.lance"
    write_dataset(rows, path)
    # Lance's threads do not survive a fork.
    comparison = _race("Lance", sources.Lance(path), partial(_LanceRows, path), "spawn", settings)
    write_dataset(pa.concat_tables([rows] * 9), path, mode="append")
    _show_memory("Lance", sources.Lance(path))
    return [comparison]


def _race(
    name: str, source: sources.Source, peer: Callable[[], Dataset], start: str, settings: Settings
) -> Comparison:
    theirs = partial(DataLoader, batch_size=BATCH_SIZE, shuffle=True, collate_fn=_as_arrays)
    workers = {"num_workers": CORES, "persistent_workers": True, "prefetch_factor": 8}
    ours = partial(raydl.Loader, source, global_batch_size=BATCH_SIZE)
    with ours() as blocks, ours(sampler=samplers.Shuffled()) as shuffled:
        passes: Mapping[str, Callable[[], Iterable[Any]]] = {
            WITH_WORKERS: partial(
                _as_tensors, theirs(peer(), multiprocessing_context=start, **workers)
            ),
            "DataLoader, no workers": partial(_as_tensors, theirs(peer())),
            "raydl": partial(endless, blocks),
            "raydl, Shuffled()": partial(endless, shuffled),
        }

        def rate(own: str) -> float:
            # What the workers have made ahead while idle goes by untimed.
            skipped = 128 * CORES if own.startswith("raydl") else 16 * CORES
            return steady_rate(passes[own](), _count, skipped, 64, settings.seconds)

        contenders = {own: partial(rate, own) for own in passes}
        title = f"Shuffled {name}, batch {BATCH_SIZE}"
        return compare(title, contenders, WITH_WORKERS, settings.few_rounds, "rows a second")


def _count(batch: Mapping[str, Any]) -> int:
    return len(batch["label"])


def _show_memory(name: str, source: sources.Source) -> None:
    print("\nPeak memory of each reader")
    for sampler, steps in ((samplers.Blocks(), 8000), (samplers.Shuffled(), 1000)):
        loader = raydl.Loader(source, global_batch_size=BATCH_SIZE, sampler=sampler)
        show_peak(f"{name}, {len(source):,} rows, {type(sampler).__name__}()", loader, steps)
