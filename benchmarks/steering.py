"""What it costs to exclude documents, to skip steps and to ask for a step's origins."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import raydl
from benchmarks.harness import Comparison, compare
from benchmarks.language import write_tokenized
from benchmarks.settings import Settings
from raydl import sources

STEPS = 150
LOOP = "A loop, without exclude="


def races(settings: Settings) -> list[Comparison]:
    folders = write_tokenized(settings.scratch)
    here = partial(make_loader, folders, readers=raydl.Readers(per_shard=0))
    origins = [row[0] for step in (0, 50, 100) for row in here().origins(0, step)]
    contenders = {
        LOOP: partial(_rate, here, _loop),
        f"raydl, {len(origins)} documents excluded": partial(
            _rate, partial(here, exclude=origins), _loop
        ),
        "raydl, skip()": partial(_rate, here, lambda loader: loader.skip(STEPS)),
        "raydl, origins() without a state": partial(
            _rate, here, lambda loader: loader.origins(0, STEPS)
        ),
    }
    title = f"Getting past {STEPS} steps of a packed mix, in one process's CPU time"
    return [compare(title, contenders, LOOP, settings.rounds, "steps a second")]


def make_loader(folders: list[Path], **options: Any) -> raydl.Loader:
    streams = [sources.Stream(folder, shuffle_buffer=1000, repeat=True) for folder in folders]
    pack = sources.Pack(sources.Mix(streams), 2048, eos=0)
    return raydl.Loader(pack, global_batch_size=32, **options)


def _loop(loader: raydl.Loader) -> None:
    for _ in itertools.islice(loader, STEPS):
        pass


def _rate(make: Callable[[], raydl.Loader], work: Callable[[raydl.Loader], object]) -> float:
    with make() as loader:
        started = time.process_time()
        work(loader)
        return STEPS / (time.process_time() - started)
