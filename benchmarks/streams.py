"""Filtered Parquet against Ray Data, gzipped TFRecord against `tfrecord`, and flat memory."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import ray
import torch
from tfrecord.iterator_utils import shuffle_iterator
from tfrecord.reader import tfrecord_loader
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import raydl
from benchmarks.harness import compare, start_ray, whole_rate
from benchmarks.tables import BATCH_SIZE, BUFFER, touch, write_rows
from benchmarks.usage import readers_megabytes
from examples import next_item
from raydl import sources

HISTORIES_A_BATCH, BATCHES = 256, 300


def keep_most(rows: Any) -> Any:
    return rows.filter(pc.field("f0") < 0.7)


def filtered(files: list[Path]) -> raydl.Loader:
    rows = sources.Stream(
        files, shuffle_buffer=BUFFER, preprocess=sources.batched(keep_most), lanes=4
    )
    return raydl.Loader(rows, global_batch_size=BATCH_SIZE)


def parquet(files: list[Path]) -> None:
    dataset = ray.data.read_parquet(list(map(str, files)), shuffle="files")
    options = {"batch_size": BATCH_SIZE, "local_shuffle_buffer_size": BUFFER}
    by_function = dataset.map_batches(keep_most, batch_format="pyarrow", batch_size=None)
    with filtered(files) as loader:
        passes = {
            "Ray Data, map_batches": by_function.iter_torch_batches(**options),
            "Ray Data, filter(expr)": dataset.filter(
                expr=ray.data.expressions.col("f0") < 0.7
            ).iter_torch_batches(**options),
            "raydl": loader,
        }
        contenders = {name: lambda own=own: whole_rate(own, touch) for name, own in passes.items()}
        for warm_up in contenders.values():
            warm_up()
        compare(
            "Filtered, shuffled Parquet", contenders, "Ray Data, filter(expr)", 5, "rows a second"
        )

    print("\nPeak private memory of the readers, over the same number of steps")
    for copies in (1, 10):
        with filtered(files * copies) as loader:
            batches = (batch for _ in range(10 // copies) for batch in loader)
            peak = max(readers_megabytes() for batch in batches if batch.step % 40 == 0)
        print(f"  {copies} times the files: {peak:.0f} MB", flush=True)


class Histories(IterableDataset):
    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.numbers = {item.encode(): number for number, item in enumerate(next_item.ITEMS)}

    def __iter__(self) -> Iterator[torch.Tensor]:
        return shuffle_iterator(self._rows(), 4 * HISTORIES_A_BATCH)

    def _rows(self) -> Iterator[torch.Tensor]:
        worker = get_worker_info()
        for file in itertools.cycle(self.files[worker.id :: worker.num_workers]):
            for row in tfrecord_loader(str(file), None, {"items": "byte"}, compression_type="gzip"):
                if not isinstance(row["items"], bytes) and len(row["items"]) >= 3:
                    yield torch.tensor([self.numbers[item] for item in row["items"].tolist()[-20:]])


def pad(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    items = pad_sequence(rows, True, -1, "left")
    return {"items": items.clamp(min=0), "items_mask": items >= 0}


def tfrecords(folder: Path) -> None:
    next_item.write_histories(folder, files=16, histories=5000)
    theirs = DataLoader(
        Histories(sorted(folder.iterdir())), HISTORIES_A_BATCH, num_workers=2, collate_fn=pad
    )
    with next_item.make_loader(folder, HISTORIES_A_BATCH) as ours:
        endless = {"tfrecord, 2 DataLoader workers": iter(theirs), "raydl": iter(ours)}

        def rate(batches: Iterator[Any]) -> float:
            list(itertools.islice(batches, 40))  # Whatever was prefetched while idle.
            return whole_rate(itertools.islice(batches, BATCHES), lambda batch: len(batch["items"]))

        contenders = {name: lambda own=own: rate(own) for name, own in endless.items()}
        compare(
            "Gzipped TFRecord ID sequences", contenders, next(iter(endless)), 5, "rows a second"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        start_ray()
        parquet(write_rows(Path(scratch, "rows")))
        tfrecords(Path(scratch, "histories"))
