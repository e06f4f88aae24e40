"""What one of many ranks reads of a stream. The ranks are simulated: one runs, in this process.

The peer is the same stream in 64 lanes, which was the most by default in the first release.
"""

import itertools
import json
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.settings import Settings
from raydl import sources

RANKS = 1024
DOCUMENTS = 1 << 17
CHARACTERS = 1000  # Of each document. Each is a token, so a packed row takes one document.
USUAL = "64 lanes"

Build = Callable[[int | None], object]  # Makes a source with so many lanes.


class Tokenizer:
    """Counts its documents. It costs next to nothing, which shows the loader's own costs most."""

    documents = 0

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        Tokenizer.documents += 1
        return {"input_ids": np.frombuffer(row["text"].encode(), np.uint8)}


def write(root: Path) -> None:
    letters = np.random.default_rng(0).integers(97, 123, (DOCUMENTS, CHARACTERS), np.uint8)
    texts = [row.tobytes().decode() for row in letters]
    lines = [json.dumps({"text": text}) + "\n" for text in texts]
    (root / "files").mkdir()
    for number in range(RANKS):
        (root / "files" / f"{number:04}.jsonl").write_text("".join(lines[number::RANKS]))
    (root / "one.jsonl").write_text("".join(lines))
    (root / "small.jsonl").write_text("".join(lines[:2000]))
    table = pa.table({"text": texts})
    pq.write_table(table, root / "one.parquet", row_group_size=32, write_statistics=False)


def stream(paths: object, lanes: int | None) -> sources.Stream:
    return sources.Stream(
        paths, shuffle_buffer=16 * RANKS, preprocess=Tokenizer(), repeat=True, lanes=lanes
    )


def packed_mix(first: object, second: object, lanes: int | None) -> sources.Pack:
    mix = sources.Mix([stream(first, lanes), stream(second, lanes)], [0.8, 0.2])
    return sources.Pack(mix, CHARACTERS)


def rank_of(source: object, ranks: int, size: int = RANKS) -> Any:
    loader = raydl.Loader(source, global_batch_size=size, readers=raydl.Readers(per_shard=0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ranks share")
        return loader.shard(ranks * 2 // 3, ranks)


def advance(batches: Iterator[Any], steps: int) -> None:
    for _ in itertools.islice(batches, steps):
        pass


def show_share(title: str, rank: Any, steps: int = 1500) -> None:
    """It counts from the first step on, so what the rank has read ahead counts against it."""
    Tokenizer.documents = 0
    advance(iter(rank), steps)
    read = rank.metrics()["bytes_read"] / (steps * CHARACTERS)
    print(f"  {title}: reads {read:.2f}, tokenizes {Tokenizer.documents / steps:.2f}", flush=True)


def grown(build: Build, rebatch_from: int) -> Any:
    small = rank_of(build(None), ranks=1, size=rebatch_from)
    advance(iter(small), 10)
    rank = rank_of(build(None), RANKS)
    rank.load_state_dict(small.state_dict(), rebatch=True)
    return rank


def cpu_seconds(build: Callable[[], Any], steps: int) -> float:
    batches = iter(build())
    start = time.process_time()
    advance(batches, steps)
    return time.process_time() - start


def peak_megabytes(build: Callable[[], Any], steps: int) -> float:
    """Of Python and NumPy at their peak, and of Arrow at the end."""
    batches = iter(build())
    of_arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    advance(batches, steps)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (peak + pa.total_allocated_bytes() - of_arrow) / 1e6


def simulated_ranks(settings: Settings) -> list[Comparison]:
    root = settings.scratch
    write(root)
    cases: dict[str, Build] = {
        "1,024 JSON Lines files": partial(stream, root / "files"),
        "One JSON Lines file": partial(stream, root / "one.jsonl"),
        "One Parquet file": partial(stream, root / "one.parquet"),
        "Pack of a Mix": partial(packed_mix, root / "files", root / "one.jsonl"),
    }
    print("\nOne of 1,024 simulated ranks, in multiples of its share")
    show_share(f"Pack of a Mix, {USUAL}", rank_of(cases["Pack of a Mix"](64), RANKS))
    for title, build in cases.items():
        show_share(title, rank_of(build(None), RANKS))
    show_share("Pack of a Mix, grown from a batch of 64", grown(cases["Pack of a Mix"], 64))

    results = []
    for title in ("1,024 JSON Lines files", "Pack of a Mix"):
        ranks = {
            name: lambda build=cases[title], lanes=lanes: rank_of(build(lanes), ranks=8)
            for name, lanes in {USUAL: 64, "raydl": None}.items()
        }
        timed = {name: partial(cpu_seconds, rank, steps=200) for name, rank in ranks.items()}
        heading = f"{title}, one of 8 simulated ranks: CPU time of 200 steps"
        results.append(compare(heading, timed, USUAL, settings.few_rounds, "seconds"))
        for name, rank in ranks.items():
            print(f"  {name}: {peak_megabytes(rank, steps=50):.0f} MB", flush=True)

    files = sorted((root / "files").iterdir())
    beside = {
        "Many files": files[256:512],
        "raydl": root / "one.jsonl",
        "raydl, small": root / "small.jsonl",
    }
    timed = {
        name: partial(
            cpu_seconds, lambda own=own: rank_of(packed_mix(files[:256], own, None), 1, 64), 500
        )
        for name, own in beside.items()
    }
    heading = "A one-file source beside 256 files, on one rank: CPU time of 500 steps"
    return [*results, compare(heading, timed, "Many files", settings.few_rounds, "seconds")]
