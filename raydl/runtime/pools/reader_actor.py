"""The thin shell that makes a reader an actor."""

import contextlib
import ctypes
import gc
import importlib
import os
import time
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import ray

from raydl.core.buffers import IDLE_BUFFERS
from raydl.errors import GpuError
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.pools.base import Reply, make_reader
from raydl.runtime.reader import BaseReader
from raydl.runtime.setup import ReaderConfig
from raydl.runtime.transport.pickling import (
    Raised,
    device_tensors,
    pack,
    with_arrays,
    with_device_tensors,
)
from raydl.runtime.transport.shared_memory import Claim, Lender

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ReaderShell:
    def __init__(self, pipeline: Pipeline, setup: ReaderConfig) -> None:
        _keep_freed_memory()
        self._pipeline, self._setup = pipeline, setup
        self._buffers = Lender(IDLE_BUFFERS)
        if pipeline.chain.decodes:  # While the coordinator starts, and not after it.
            _load_kernels()

    def address(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    def read(self, request: Any, watch: tuple[Any, int] | None, loan: Any) -> Reply:
        started = time.perf_counter()
        results: list[Any] = []
        counts: Mapping[str, float] = {}
        if isinstance(loan, Claim):
            self._buffers.settle(loan)
        try:
            reader = self._reader
            reader.watch = watch and (lambda index: ray.get(watch[0].put.remote(watch[1], index)))
            try:
                for result in reader.read(request):
                    results.append(pack(result))
            finally:
                reader.watch, counts = None, reader.take_counts()
        except Exception as error:
            results.append(Raised.of(error))
        if isinstance(loan, Claim):
            results = with_arrays(results, partial(self._buffers.lend, loan))
        elif self._setup.gpu:
            results = with_device_tensors(results, self._outbox.send(loan, device_tensors(results)))
        return Reply(results, time.perf_counter() - started, counts)

    def gpu_fault(self) -> str | None:
        try:
            self._reader.check_gpu()
        except GpuError as error:
            return str(error)
        except Exception:  # Not the GPU's; the first read raises it with its own type.
            return None
        return None

    def echo(self, loan: Any, tensor: Any) -> list[Any]:
        return self._outbox.send(loan, [tensor.to(self._setup.gpu)])

    @cached_property
    def _reader(self) -> BaseReader:
        """Made in a call, so that an error in making it reaches the consumer as it is."""
        return make_reader(self._pipeline, self._setup, self._buffers)

    @cached_property
    def _outbox(self) -> Any:
        from raydl.runtime.transport.cuda_ipc import Outbox

        return Outbox()


class CrashMarker:
    """Outlives a crashing reader, and so can tell which sample it was at."""

    def __init__(self) -> None:
        self._notes: dict[int, int | None] = {}

    def put(self, reader: int, index: int | None) -> None:
        self._notes[reader] = index

    def take(self, reader: int) -> int | None:
        return self._notes.pop(reader, None)


ReaderActor: Any = ray.remote(ReaderShell)
CrashMarkerActor: Any = ray.remote(CrashMarker)


def _load_kernels() -> None:
    """Collecting garbage would take a fifth of this time, and later go over all of it again."""
    gc.disable()
    try:
        importlib.import_module("raydl.imaging.backends.graph")
    finally:
        gc.freeze()
        gc.enable()


def _keep_freed_memory() -> None:
    """glibc would return each batch's memory to the kernel, and fault it in again for the next."""
    pa.set_memory_pool(pa.system_memory_pool())  # So that the same goes for Arrow's.
    with contextlib.suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
