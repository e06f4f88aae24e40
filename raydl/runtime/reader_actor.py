"""The thin shell that makes a `Reader` an actor."""

import contextlib
import ctypes
import time
from typing import Any, NamedTuple

import ray

from raydl.collate.collation import Stage
from raydl.collate.results import Untouched
from raydl.reading.reader import Reader
from raydl.reading.recipe import Recipe
from raydl.runtime.transport import Packed, Raised
from raydl.samplers.slicing import Ticket

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Reply(NamedTuple):
    results: list[Any]  # One for each ticket, unless a `Raised` ends them early.
    seconds: float
    counts: dict[str, int]


class ReaderShell:
    def __init__(self, recipe: Recipe, threads: int, stage: Stage) -> None:
        _keep_freed_memory()
        self._reader = Reader(recipe, threads, stage)

    def read(self, tickets: list[Ticket], upcoming: list[Ticket]) -> Reply:
        started = time.perf_counter()
        results: list[Any] = []
        try:
            for fields in self._reader.read(tickets, upcoming):
                results.append(Packed.of(fields) if isinstance(fields, Untouched) else fields)
        except Exception as error:
            results.append(Raised.of(error))
        counts = self._reader.scratch.fetcher.take_counts()
        return Reply(results, time.perf_counter() - started, counts)


ReaderActor: Any = ray.remote(ReaderShell)


def _keep_freed_memory() -> None:
    """glibc would return each batch's memory to the kernel, and fault it in again for the next."""
    with contextlib.suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
