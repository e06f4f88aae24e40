"""The thin shell that makes a reader an actor."""

import contextlib
import ctypes
import gc
import importlib
import os
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.actor import ActorHandle

from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.errors import PathError, describe
from raydl.imaging import native
from raydl.order.base import Request
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import Reader, Reply
from raydl.runtime.spec import ReaderConfig
from raydl.runtime.transport import replies
from raydl.runtime.transport.channel import Handle, Lease, Sender
from raydl.runtime.transport.shared_memory import SharedMemorySender

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class ReaderShell:
    def __init__(self, pipeline: Pipeline, config: ReaderConfig) -> None:
        _keep_freed_memory()
        # Hugging Face's tokenizers would start a thread for every core, in every reader.
        os.environ.setdefault("RAYON_NUM_THREADS", str(config.threads))
        self._pipeline, self._config = pipeline, config
        # While the coordinator starts, and not after it.
        if pipeline.chain.decodes and (config.gpu or not native.IS_BUILT):
            _load_kernels()

    def address(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    def read(
        self, request: Request, lease: Lease, marker: tuple[ActorHandle, int] | None
    ) -> replies.Sent:
        def mark(index: int | None) -> None:
            assert marker
            ray.get(marker[0].put.remote(marker[1], index))

        try:
            self._sender.begin(lease)
            self._reader.context.marker = mark if marker else None
            try:
                return replies.send(self._reader.read(request), self._sender, lease)
            finally:
                self._reader.context.marker = None
        except Exception as error:
            return replies.send(Reply(error=error), Sender(), None)

    def gpu_fault(self) -> str | None:
        try:
            with contextlib.suppress(PathError):  # The first read raises it with its own type.
                self._reader.renderer.check()
        except Exception as error:
            return describe(error)
        return None

    def echo(self, lease: Lease, pattern: np.ndarray) -> list[Handle]:
        import torch

        assert self._config.gpu
        with self._config.gpu.memory().on_stream():
            return self._sender.send(lease, [torch.tensor(pattern, device=self._config.gpu.name)])

    # These are made in a call, so that an error in making them reaches the consumer as it is.

    @cached_property
    def _reader(self) -> Reader:
        buffers = self._sender.buffers or BufferPool(IDLE_BUFFERS)
        reader = Reader(self._pipeline, self._config, buffers)
        gc.freeze()  # Or every full collection would go over all the imported modules again.
        return reader

    @cached_property
    def _sender(self) -> Sender:
        if not self._config.gpu:
            return SharedMemorySender()
        from raydl.runtime.transport.cuda_ipc import CudaSender

        self._config.gpu.make_current()
        return CudaSender(self._config.gpu.memory())


class CrashMarker:
    """Outlives a crashing reader, and so can tell which sample it was at."""

    def __init__(self) -> None:
        self._marks: dict[int, int | None] = {}

    def put(self, reader: int, index: int | None) -> None:
        self._marks[reader] = index

    def take(self, reader: int) -> int | None:
        return self._marks.pop(reader, None)


ReaderActor: Any = ray.remote(ReaderShell)
CrashMarkerActor: Any = ray.remote(CrashMarker)


def _load_kernels() -> None:
    """Collecting garbage would take a fifth of this time, and later go over all of it again."""
    gc.disable()
    try:
        for name in ("torch", "raydl.imaging.backends.dali"):
            importlib.import_module(name)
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
