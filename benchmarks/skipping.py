"""Resuming a stream near the end of a text file, against decompressing it and counting rows."""

import csv
import gzip
import itertools
import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.rates import duration, repeated_rate
from benchmarks.settings import Settings
from raydl import sources

BATCH_SIZE, STEPS = 1024, 250
SKIPPED = (STEPS - 2) * BATCH_SIZE
PEER = "Decompressing and counting newlines"


def races(settings: Settings) -> list[Comparison]:
    return [_race(file, settings) for file in _write(settings.scratch)]


def _write(folder: Path) -> list[Path]:
    rows = [
        {"n": n, "score": n * 7919 % 10007 / 10007, "text": f"user {n * n % 99991}, page {n % 977}"}
        for n in range(STEPS * BATCH_SIZE)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with (folder / "rows.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    for name in ("rows.jsonl", "rows.csv"):
        (folder / f"{name}.gz").write_bytes(gzip.compress((folder / name).read_bytes(), 6))
    return sorted(folder.iterdir())


def _race(file: Path, settings: Settings) -> Comparison:
    with _loader(file) as loader:
        for _ in itertools.islice(loader, SKIPPED // BATCH_SIZE):
            pass
        state = loader.state_dict()
    with _open(file) as lines:
        megabytes = sum(map(len, itertools.islice(lines, SKIPPED))) / 1e6

    def counting() -> float:
        return megabytes * repeated_rate(partial(_count, file), settings.seconds) / SKIPPED

    def resuming() -> float:
        extra: list[float] = []
        deadline = time.perf_counter() + settings.seconds
        while not extra or time.perf_counter() < deadline:
            extra.append(_first_batch(file, state) - _first_batch(file, None))
        return megabytes / statistics.median(extra)

    contenders = {PEER: counting, "raydl, per_shard=0": resuming}
    title = f"Skipping {megabytes:.0f} MB of text in {file.name}"
    return compare(title, contenders, PEER, settings.few_rounds, "MB a second")


def _loader(file: Path) -> raydl.Loader:
    rows, here = sources.Stream(file, shuffle_buffer=0), raydl.Readers(per_shard=0)
    return raydl.Loader(rows, global_batch_size=BATCH_SIZE, readers=here)


def _first_batch(file: Path, state: dict[str, Any] | None) -> float:
    def start() -> None:
        if state:
            loader.load_state_dict(state)
        assert next(iter(loader))["n"][0] == (SKIPPED if state else 0)

    with _loader(file) as loader:
        return duration(start)


def _open(file: Path) -> Any:
    return gzip.open(file) if file.suffix == ".gz" else file.open("rb")


def _count(file: Path) -> int:
    rows = 0
    with _open(file) as plain:
        while rows < SKIPPED:
            rows += plain.read(1 << 18).count(b"\n")
    return rows
