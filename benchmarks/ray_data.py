"""Keeps Ray Data's start-up out of its timed intervals."""

import importlib
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ray

_PATIENCE = 120  # Seconds.


def warm_workers(count: int, modules: list[str]) -> None:
    """Leaves idle workers that have imported `modules`. A late one would slow half a pass."""

    @ray.remote(num_cpus=0)
    def meet(folder: str) -> None:
        for module in modules:
            importlib.import_module(module)
        Path(folder, str(os.getpid())).touch()
        deadline = time.monotonic() + _PATIENCE
        while len(os.listdir(folder)) < count and time.monotonic() < deadline:
            time.sleep(0.02)

    ray.data.range(1).take_all()  # Starts its helper actors, which would take idle workers.
    with tempfile.TemporaryDirectory() as folder:
        ray.get([meet.remote(folder) for _ in range(count)])


def to_the_end(batches: Iterable[Any]) -> Iterator[Any]:
    """Finishes the pass when closed. Ray Data would cancel its tasks, and lose warm workers."""
    source = iter(batches)
    try:
        for batch in source:  # noqa: UP028, as `yield from` would close the source.
            yield batch
    finally:
        for _ in source:
            pass
