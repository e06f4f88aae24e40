"""Shuffled Parquet against Ray Data: speed, bytes read, and memory at ten times the rows."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch

import raydl
from benchmarks.counting import CountingFileSystem
from benchmarks.harness import compare, start_ray, whole_rate
from benchmarks.usage import readers_megabytes
from raydl import samplers, sources

ROWS, BATCH_SIZE, BUFFER = 2_000_000, 4096, 250_000
FILES, GROUPS_A_FILE = 16, 4


def write_rows(folder: Path) -> list[Path]:
    folder.mkdir()
    chance, rows = np.random.default_rng(0), ROWS // FILES
    for number in range(FILES):
        columns = {f"f{n}": chance.random(rows, np.float32) for n in range(12)}
        columns |= {f"i{n}": chance.integers(0, 10 ** (n + 1), rows) for n in range(6)}
        pq.write_table(pa.table(columns), folder / f"{number:02}.parquet", rows // GROUPS_A_FILE)
    return sorted(folder.iterdir())


def touch(batch: dict[str, torch.Tensor]) -> int:
    assert len(batch) == 18
    for column in batch.values():
        column.numpy()[::512].sum()
    return len(batch["f0"])


def make_loader(source: sources.Source, **options: Any) -> raydl.Loader:
    sampler = samplers.Blocks(shuffle_buffer=BUFFER, lanes=16)
    return raydl.Loader(source, global_batch_size=BATCH_SIZE, sampler=sampler, **options)


def speed(files: list[Path]) -> None:
    dataset = ray.data.read_parquet(list(map(str, files)), shuffle="files")
    batches = dataset.iter_torch_batches(batch_size=BATCH_SIZE, local_shuffle_buffer_size=BUFFER)
    with make_loader(sources.Parquet(files)) as loader:
        contenders = {
            "Ray Data": lambda: whole_rate(batches, touch),
            # Two epochs, so that what was prefetched while idle counts for even less.
            "raydl": lambda: whole_rate((b for _ in range(2) for b in loader), touch),
        }
        for warm_up in contenders.values():
            warm_up()
        compare("Shuffled Parquet", contenders, "Ray Data", 5, "rows a second")


def bytes_read(files: list[Path], log: Path, epochs: int = 4) -> None:
    stored = sum(file.stat().st_size for file in files)
    source = sources.Parquet(files, filesystem=CountingFileSystem(log))
    print(f"\nBytes read an epoch ÷ bytes stored, over {epochs} epochs and the prefetch past them")
    for ranks in (1, 2, 4):
        for readers in (1, 2):
            log.write_text("")
            with make_loader(source, readers=raydl.Readers(per_shard=readers)) as loader:
                shards = loader.streaming_split(ranks)
                for _ in range(epochs):
                    for _step in zip(*shards, strict=True):
                        pass
            ratio = sum(map(int, log.read_text().split())) / epochs / stored
            print(f"  {ranks} ranks, {readers} readers each: {ratio:.2f}", flush=True)


def memory(files: list[Path]) -> None:
    print("\nPeak private memory of the readers, over the same number of steps")
    for copies in (1, 10):
        with make_loader(sources.Parquet(files * copies)) as loader:
            batches = (batch for _ in range(10 // copies) for batch in loader)
            peak = max(readers_megabytes() for batch in batches if batch.step % 40 == 0)
        print(f"  {copies * ROWS:,} rows: {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        paths = write_rows(Path(scratch, "rows"))
        start_ray()
        speed(paths)
        bytes_read(paths, Path(scratch, "log"))
        memory(paths)
