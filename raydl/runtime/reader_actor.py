"""The thin shell that makes a reader an actor."""

import contextlib
import ctypes
import os
import time
from typing import Any

import pyarrow as pa
import ray

from raydl.collate.collation import Stage
from raydl.reading.recipe import Recipe
from raydl.runtime.pool import Reply, make_reader
from raydl.runtime.transport import Raised, pack

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ReaderShell:
    def __init__(self, recipe: Recipe, threads: int, stage: Stage, timeout: float) -> None:
        _keep_freed_memory()
        self._reader = make_reader(recipe, threads, stage, timeout)

    def address(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    def read(self, request: Any, watch: tuple[Any, int] | None) -> Reply:
        started = time.perf_counter()
        self._reader.watch = watch and (lambda index: ray.get(watch[0].put.remote(watch[1], index)))
        results: list[Any] = []
        try:
            for result in self._reader.read(request):
                results.append(pack(result))
        except Exception as error:
            results.append(Raised.of(error))
        self._reader.watch = None
        return Reply(results, time.perf_counter() - started, self._reader.scratch.take_counts())


class Notepad:
    """Outlives a crashing reader, and so can tell which sample it was at."""

    def __init__(self) -> None:
        self._notes: dict[int, int | None] = {}

    def put(self, reader: int, index: int | None) -> None:
        self._notes[reader] = index

    def take(self, reader: int) -> int | None:
        return self._notes.pop(reader, None)


ReaderActor: Any = ray.remote(ReaderShell)
NotepadActor: Any = ray.remote(Notepad)


def _keep_freed_memory() -> None:
    """glibc would return each batch's memory to the kernel, and fault it in again for the next."""
    pa.set_memory_pool(pa.system_memory_pool())  # So that the same goes for Arrow's.
    with contextlib.suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
