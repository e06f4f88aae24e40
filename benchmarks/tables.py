"""Shuffled Parquet: speed against Ray Data and a plain loop, and the bytes that are read."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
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
from benchmarks.ray_data import warm_workers
from benchmarks.settings import Settings
from benchmarks.table_peers import BATCH_SIZE, BUFFER, Batch
from raydl import collate, samplers, sources
from raydl import transforms as T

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
        "Ray Data, shuffle_batches, sliced": partial(peers.sliced, files, 1),
        "Ray Data, shuffle_batches, sliced, num_cpus=0.5": partial(peers.sliced, files, 2),
        "Ray Data, shuffle_batches": partial(peers.rebatched, files),
        "Ray Data, local_shuffle_buffer_size": partial(peers.shuffled_locally, files),
    }

    def ours(copies: list[Path], **options: Any) -> raydl.Loader:
        return make_loader(sources.Parquet(copies), **options)

    return [race("Shuffled Parquet", files, ray_data, peers.plain_loop, {"raydl": ours}, settings)]


def race(
    title: str,
    files: list[Path],
    ray_data: dict[str, Callable[[], Iterable[Batch]]],
    loop: Callable[[list[Path]], Iterable[Batch]],
    makers: dict[str, Callable[..., raydl.Loader]],
    settings: Settings,
) -> Comparison:
    @cache
    def loader(name: str, per_shard: int | None) -> raydl.Loader:  # Late, to count as start-up.
        return makers[name](files * 8 * CORES, readers=raydl.Readers(per_shard=per_shard))

    def ours(name: str, per_shard: int | None) -> Iterator[Batch]:
        yield from endless(loader(name, per_shard))

    def rate(name: str) -> float:
        if name in ray_data:
            warm_workers(2 * CORES, ["ray.data", "pyarrow.dataset", "pandas"])
        return steady_rate(passes[name](), touch, BURST, BURST, 1.5 * settings.seconds)

    # raydl goes first, or its readers would take over Ray Data's warm workers.
    passes = {name: partial(ours, name, None) for name in makers}
    passes["raydl, per_shard=0"] = partial(ours, "raydl", 0)
    passes |= {LOOP: partial(loop, files), **ray_data}
    contenders = {name: partial(rate, name) for name in passes}
    result = compare(title, contenders, LOOP, settings.few_rounds, "rows a second")
    best = max(ray_data, key=result.ratio)
    for name in makers:
        print(f"  => {name}: {result.ratio(name, best):.2f}x the fastest Ray Data ({best})")
    return result


def wide(settings: Settings, rows: int = 200_000) -> list[Comparison]:
    """What one batched `Map` on two of 100 columns in memory costs, of which 20 are ragged."""
    chance = np.random.default_rng(0)
    columns = {f"f{n}": pa.array(chance.random(rows, np.float32)) for n in range(80)}
    for number in range(20):
        offsets = np.append(0, np.cumsum(chance.integers(0, 20, rows)))
        items = chance.integers(1 << 20, size=offsets[-1])
        columns[f"ids{number}"] = pa.ListArray.from_arrays(offsets, items)

    def add_ratio(batch: dict[str, Any]) -> dict[str, Any]:
        return {"ratio": batch["f0"] / (batch["f1"] + 1)}

    build = partial(
        raydl.Loader,
        sources.Table(pa.table(columns)),
        global_batch_size=1024,
        collate={f"ids{number}": collate.Ragged() for number in range(20)},
    )
    plain = "Without the Map"
    loaders = {
        plain: build(),
        "raydl, Map(columns=...)": build(
            transform=T.Map(add_ratio, batched=True, columns=["f0", "f1"])
        ),
    }

    def rate(loader: raydl.Loader) -> float:
        return steady_rate(endless(loader), lambda b: len(b["f0"]), 200, 200, settings.seconds)

    contenders = {name: partial(rate, loader) for name, loader in loaders.items()}
    return [compare("100 columns, 20 ragged", contenders, plain, settings.rounds, "rows a second")]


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
