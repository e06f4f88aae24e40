"""Shuffled Parquet: speed against Ray Data and a plain loop, and the bytes that are read."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydl
from benchmarks import table_peers as peers
from benchmarks.counting import CountingFileSystem
from benchmarks.harness import CORES, Comparison, compare
from benchmarks.rates import endless, steady_rate
from benchmarks.settings import Settings
from benchmarks.table_peers import BATCH_SIZE, BUFFER, Batch
from raydl import samplers, sources

ROWS, FILES, GROUPS_A_FILE = 2_000_000, 16, 4
BURST = 2 * BUFFER // BATCH_SIZE  # Batches that may arrive together.
LOOP = "A pyarrow and NumPy loop in one process"


def write_rows(folder: Path) -> list[Path]:
    folder.mkdir()
    chance, rows = np.random.default_rng(0), ROWS // FILES
    for number in range(FILES):
        columns = {f"f{n}": chance.random(rows, np.float32) for n in range(12)}
        columns |= {f"i{n}": chance.integers(0, 10 ** (n + 1), rows) for n in range(6)}
        pq.write_table(pa.table(columns), folder / f"{number:02}.parquet", rows // GROUPS_A_FILE)
    return sorted(folder.iterdir())


def touch(batch: Batch) -> int:
    assert len(batch) == 18
    for column in batch.values():
        column.numpy()[::512].sum()
    return len(batch["f0"])


def make_loader(source: sources.Source, **options: Any) -> raydl.Loader:
    sampler = samplers.Blocks(shuffle_buffer=BUFFER, lanes=16)
    return raydl.Loader(source, global_batch_size=BATCH_SIZE, sampler=sampler, **options)


def shuffled(settings: Settings) -> list[Comparison]:
    files = write_rows(settings.scratch / "rows")
    ray_data = {
        "Ray Data, shuffle_batches, sliced blocks": lambda: peers.sliced(peers.read(files)),
        "Ray Data, shuffle_batches": lambda: peers.rebatched(peers.read(files)),
        "Ray Data, local_shuffle_buffer_size": lambda: peers.shuffled_locally(peers.read(files)),
    }

    def ours(copies: list[Path], **options: Any) -> raydl.Loader:
        return make_loader(sources.Parquet(copies), **options)

    return [race("Shuffled Parquet", files, ray_data, peers.plain_loop, ours, settings)]


def race(
    title: str,
    files: list[Path],
    ray_data: dict[str, Callable[[], Iterable[Batch]]],
    loop: Callable[[list[Path]], Iterable[Batch]],
    make: Callable[..., raydl.Loader],
    settings: Settings,
) -> Comparison:
    """Every round builds each contender anew, so that their start-ups compare too."""

    def ours(**options: Any) -> Iterator[Batch]:
        with make(files * 8 * CORES, **options) as loader:  # An epoch outlasts the round.
            yield from endless(loader)

    def rate(batches: Callable[[], Iterable[Batch]]) -> float:
        def built() -> Iterator[Batch]:
            yield from batches()

        return steady_rate(built(), touch, BURST, BURST, 1.5 * settings.seconds)

    passes = ray_data | {
        LOOP: partial(loop, files),
        "raydl": ours,
        "raydl, per_shard=0": partial(ours, readers=raydl.Readers(per_shard=0)),
    }
    contenders = {name: partial(rate, batches) for name, batches in passes.items()}
    next(iter(contenders.values()))()  # Starts Ray Data's workers.
    result = compare(title, contenders, LOOP, settings.few_rounds, "rows a second")
    best = max(ray_data, key=result.ratio)
    print(f"  => raydl: {result.ratio('raydl', best):.2f}x the fastest Ray Data ({best})")
    return result


def bytes_read(settings: Settings, epochs: int = 4) -> None:
    files, log = write_rows(settings.scratch / "rows"), settings.scratch / "log"
    stored = sum(file.stat().st_size for file in files)
    source = sources.Parquet(files, filesystem=CountingFileSystem(log))
    print(f"\nBytes read an epoch ÷ bytes stored, over {epochs} epochs and the prefetch past them")
    for ranks, readers in [(1, 2), (2, 1), (4, 2)]:
        log.write_text("")
        with make_loader(source, readers=raydl.Readers(per_shard=readers)) as loader:
            shards = loader.streaming_split(ranks)
            for _ in range(epochs):
                for _step in zip(*shards, strict=True):
                    pass
        ratio = sum(map(int, log.read_text().split())) / epochs / stored
        print(f"  {ranks} ranks, {readers} readers each: {ratio:.2f}", flush=True)
