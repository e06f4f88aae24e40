"""The thin shell that lets a reader run in a process of its own."""

import contextlib
import ctypes
import gc
import importlib
import os
import socket
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray

from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.errors import PathError, describe
from raydl.imaging import native, without_dali
from raydl.order.base import Request
from raydl.runtime.crash_search import Marker
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.reader import Reader, Reply
from raydl.runtime.session import ray_session
from raydl.runtime.spec import ReaderConfig
from raydl.runtime.transport import replies
from raydl.runtime.transport.channel import Handle, Lease, Sender
from raydl.runtime.transport.shared_memory import SharedMemorySender

# glibc's numbers for these settings.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class Address(NamedTuple):
    node: str
    pid: int


class ReaderShell:
    """Sets a process up for reading. Its public methods are all that a pool may call."""

    def __init__(self, pipeline: Pipeline, config: ReaderConfig) -> None:
        _keep_freed_memory()
        _enter(pipeline.working_folder)
        # Hugging Face's tokenizers would start a thread for every core, in every reader.
        os.environ.setdefault("RAYON_NUM_THREADS", str(config.threads))
        self._pipeline = pipeline
        self._config = config
        # Now, so that it overlaps with the coordinator's start.
        if pipeline.chain.decodes and (config.gpu or not native.IS_BUILT):
            _load_kernels()

    def address(self) -> Address:
        node = ray.util.get_node_ip_address() if ray_session() else socket.gethostname()
        return Address(node, os.getpid())

    def read(
        self, request: Request, lease: Lease, marker: Marker | None
    ) -> replies.TravellingReply:
        try:
            self._sender.begin(lease)
            self._reader.context.marker = marker
            try:
                return replies.send(self._reader.read(request), self._sender, lease)
            finally:
                self._reader.context.marker = None
        except Exception as error:
            return replies.send(Reply(error=error), Sender(), None)

    def gpu_fault(self) -> str | None:
        """Says why this reader cannot decode on its GPU, if it cannot."""
        try:
            with contextlib.suppress(PathError):  # The first read raises it with its own type.
                self._reader.renderer.check()
        except Exception as error:
            return describe(error)
        return None

    def echo(self, lease: Lease, pattern: np.ndarray) -> list[Handle]:
        """Sends the pattern back from the GPU, as a test of the channel."""
        import torch

        assert self._config.gpu
        with self._config.gpu.memory().on_stream():
            return self._sender.send(lease, [torch.tensor(pattern, device=self._config.gpu.name)])

    # These are made in a call, so that an error in making them reaches the consumer as it is.

    @cached_property
    def _reader(self) -> Reader:
        buffers = self._sender.buffers or BufferPool(IDLE_BUFFERS)
        reader = Reader(self._pipeline, self._config, buffers)
        reader.context.shares_process = False
        gc.freeze()  # Or every full collection would go over all the imported modules again.
        return reader

    @cached_property
    def _sender(self) -> Sender:
        if not self._config.gpu:
            return SharedMemorySender()
        from raydl.runtime.transport.cuda_ipc import CudaSender

        self._config.gpu.make_current()
        return CudaSender(self._config.gpu.memory())


def _enter(folder: str | None) -> None:
    """Changes to the loader's working folder, unless the job has a `working_dir` on every node."""
    has_its_own = ray_session() and ray.get_runtime_context().runtime_env.get("working_dir")
    if folder and not has_its_own:
        with contextlib.suppress(OSError):  # This node lacks it.
            os.chdir(folder)


def _load_kernels() -> None:
    """Imports torch and DALI."""
    gc.disable()  # Collecting would take a fifth of this time, and later go over it all again.
    try:
        importlib.import_module("torch")
        if not without_dali.is_missing():
            importlib.import_module("raydl.imaging.backends.dali")
    finally:
        gc.freeze()
        gc.enable()


def _keep_freed_memory() -> None:
    """Stops glibc from returning each batch's memory to the kernel, only to fault it in again."""
    pa.set_memory_pool(pa.system_memory_pool())  # So that the same goes for Arrow's.
    with contextlib.suppress(AttributeError):  # Another C library.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
