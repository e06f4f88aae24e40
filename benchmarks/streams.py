"""Filtered Parquet against Ray Data and a plain loop, and gzipped TFRecord against `tfrecord`."""

import itertools
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import ray
import torch
from tfrecord.example_pb2 import Example
from tfrecord.iterator_utils import shuffle_iterator
from tfrecord.reader import tfrecord_iterator, tfrecord_loader
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import raydl
from benchmarks import table_peers as peers
from benchmarks import tables
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.rates import steady_rate
from benchmarks.settings import Settings
from examples import next_item
from raydl import sources

KEPT = 0.7
HISTORIES_A_BATCH, LONGEST = 256, 20
SHUFFLED = 8 * HISTORIES_A_BATCH // CORES  # By each worker, for the same buffer as raydl's in all.


def filtered(files: list[Path], **options: Any) -> raydl.Loader:
    def keep_most(rows: Any) -> Any:  # Local, so that readers need not import this module.
        return rows.filter(pc.field("f0") < KEPT)

    rows = sources.Stream(
        files, shuffle_buffer=peers.BUFFER, preprocess=sources.batched(keep_most), lanes=4
    )
    return raydl.Loader(rows, global_batch_size=peers.BATCH_SIZE, **options)


def filtered_by_expression(files: list[Path], **options: Any) -> raydl.Loader:
    keep = pc.field("f0") < KEPT
    rows = sources.Stream(files, shuffle_buffer=peers.BUFFER, filter=keep, lanes=4)
    return raydl.Loader(rows, global_batch_size=peers.BATCH_SIZE, **options)


def parquet(settings: Settings) -> list[Comparison]:
    files = tables.write_rows(settings.scratch / "rows")
    keep = ray.data.expressions.col("f0") < KEPT  # `map_batches` takes more CPU time.
    ray_data = {
        f"Ray Data, filter(expr), sliced, num_cpus={1 / tasks:g}": partial(
            peers.sliced, files, tasks, keep, KEPT
        )
        for tasks in (1, 2)
    }
    loop = partial(peers.plain_loop, keep=lambda columns: columns["f0"] < KEPT)
    ours = {"raydl": filtered, "raydl, filter=": filtered_by_expression}
    return [tables.race("Filtered, shuffled Parquet", files, ray_data, loop, ours, settings)]


class Histories(IterableDataset):
    """Rows, as the package documents."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.numbers = {item.encode(): number for number, item in enumerate(next_item.ITEMS)}

    def __iter__(self) -> Iterator[torch.Tensor]:
        return shuffle_iterator(self._rows(), SHUFFLED)

    def _own_files(self) -> Iterator[str]:
        worker = get_worker_info()
        return itertools.cycle(map(str, self.files[worker.id :: worker.num_workers]))

    def _rows(self) -> Iterator[torch.Tensor]:
        for file in self._own_files():
            for row in tfrecord_loader(file, None, {"items": "byte"}, compression_type="gzip"):
                if not isinstance(items := row["items"], bytes) and len(items) >= 3:
                    yield torch.tensor([self.numbers[item] for item in items.tolist()[-LONGEST:]])


class BatchedHistories(Histories):
    """Whole batches, with no array for a row. Small arrays cross a pipe faster than tensors do."""

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        rows = self._lists()
        while True:
            window = list(itertools.islice(rows, max(SHUFFLED, HISTORIES_A_BATCH)))
            random.shuffle(window)
            for start in range(0, len(window), HISTORIES_A_BATCH):
                yield self._padded(window[start : start + HISTORIES_A_BATCH])

    def _lists(self) -> Iterator[list[bytes]]:
        for file in self._own_files():
            for record in tfrecord_iterator(file, compression_type="gzip"):
                items = Example.FromString(record).features.feature["items"].bytes_list.value
                if len(items) >= 3:
                    yield items[-LONGEST:]

    def _padded(self, rows: list[list[bytes]]) -> dict[str, np.ndarray]:
        lengths = np.fromiter(map(len, rows), np.int64)
        mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
        items, names = np.zeros(mask.shape, np.int64), itertools.chain.from_iterable(rows)
        items[mask] = np.fromiter(map(self.numbers.__getitem__, names), np.int64)
        return {"items": items, "items_mask": mask}


def pad(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    items = pad_sequence(rows, True, -1, "left")
    return {"items": items.clamp(min=0), "items_mask": items >= 0}


def tfrecords(settings: Settings) -> list[Comparison]:
    folder = next_item.write_histories(settings.scratch, files=16, histories=5000)
    files, workers = sorted(folder.iterdir()), {"num_workers": CORES, "persistent_workers": True}
    plain = DataLoader(Histories(files), HISTORIES_A_BATCH, collate_fn=pad, **workers)
    tuned = DataLoader(BatchedHistories(files), None, collate_fn=dict, prefetch_factor=8, **workers)
    ours, peer = next_item.make_loader(folder, HISTORIES_A_BATCH), "tfrecord in a DataLoader"
    passes = {
        peer: lambda: plain,
        f"{peer}, tuned": lambda: ({k: torch.from_numpy(v) for k, v in b.items()} for b in tuned),
        "raydl": lambda: ours,
    }

    def rate(name: str) -> float:
        return steady_rate(passes[name](), lambda b: len(b["items"]), 40, 40, settings.seconds)

    contenders = {name: partial(rate, name) for name in passes}
    title = "Gzipped TFRecord ID sequences"
    return [compare(title, contenders, peer, settings.few_rounds, "rows a second")]
