"""Reader processes on a GPU. Beside their consumer, their images never touch host memory."""

import os

import numpy as np

from raydl.errors import GpuError, describe
from raydl.imaging.lazy_image import on_host
from raydl.runtime.pools.launcher import Launcher, ProcessDied
from raydl.runtime.pools.processes import ProcessPool
from raydl.runtime.pools.shell import ReaderShell
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport.channel import Channel
from raydl.runtime.transport.cuda_ipc import CudaChannel

_SPARE_SLOTS = 2  # For the call that is being received, and the one before it.


class GpuPool(ProcessPool):
    """Tests its readers' GPU when it starts, and raises `GpuError` if they cannot use it."""

    def __init__(self, spec: ShardSpec, launcher: Launcher) -> None:
        self.most_ahead = spec.readers.prefetch  # Further calls would find no buffer.
        super().__init__(spec, launcher)
        try:
            self._test_decoders()
            self._choose_transport()
        except BaseException:
            self.close()
            raise

    def _shared_channel(self) -> Channel:
        assert self.config.gpu
        return CudaChannel(self.config.gpu.memory(), self._settings.prefetch + _SPARE_SLOTS)

    def _test_decoders(self) -> None:
        tests = {
            reader: running.process.ask(ReaderShell.gpu_fault)
            for reader, running in self._readers.items()
        }
        for reader, test in tests.items():
            try:
                fault = self._await(reader, test, _describe_test)
                self._learn_pid(reader)
            except ProcessDied as error:
                fault = f"A GPU reader died while it started. {error}"
            if fault:
                raise GpuError(fault)

    def _choose_transport(self) -> None:
        if not self._shares_memory:
            obstacle = "they are spread over the nodes"
        elif fault := self._ipc_fault():
            obstacle = f"{fault}. {_likely_cause()}"
            if self._settings.device == "auto":  # Through the host, GPU readers gain nothing.
                raise GpuError(f"Batches could not stay on the GPU: {obstacle}.")
        else:
            return
        self._stop_sharing_memory(
            f"Batches from the GPU readers go through host memory: {obstacle}."
        )

    def _ipc_fault(self) -> str | None:
        """Has each reader send a known pattern, and says what went wrong, if anything did."""
        pattern = np.arange(1 << 16) * 251 % 65521
        for reader, running in self._readers.items():
            try:
                lease = running.channel.lease()
                echo = running.process.ask(ReaderShell.echo, lease, pattern)
                handles = self._await(reader, echo, _describe_test)
                (received,) = running.channel.receive(lease, handles)
            except Exception as error:
                cause = getattr(error, "cause", None) or error  # Ray wraps an actor's error.
                return f"CUDA IPC fails here ({describe(cause)})"
            if isinstance(received, np.ndarray) or not np.array_equal(on_host(received), pattern):
                return "a test pattern did not survive CUDA IPC"
        return None


def _likely_cause() -> str:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        setting = os.environ.get(name, "").lower().replace(" ", "")
        if "expandable_segments:true" in setting:
            return (
                f"The likely cause is expandable_segments:True in {name}, which needs the "
                "SYS_PTRACE capability in a container"
            )
    return "The likely cause is a sandbox or WSL without CUDA IPC, or a full /dev/shm"


def _describe_test() -> str:
    return "a test of the GPU"
