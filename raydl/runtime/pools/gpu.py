"""Reader processes on a GPU. Beside their consumer, their images never touch host memory."""

import os

import numpy as np

from raydl.errors import GpuError, describe
from raydl.imaging.lazy_image import on_host
from raydl.runtime.pools.launcher import Launcher, ProcessDied
from raydl.runtime.pools.processes import ProcessPool
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport.channel import Channel
from raydl.runtime.transport.cuda_ipc import CudaChannel

_SPARE_SLOTS = 2  # For the call that is being received, and the one before it.


class GpuPool(ProcessPool):
    def __init__(self, spec: ShardSpec, launcher: Launcher) -> None:
        self.most_ahead = spec.readers.prefetch  # Further calls would find no buffer.
        super().__init__(spec, launcher)
        try:
            self._await_decoders()
            obstacle = "they are spread over the nodes"
            if self._is_direct and (obstacle := self._ipc_obstacle()):
                obstacle = f"{obstacle}. {_likely_cause()}"
                if spec.readers.device == "auto":  # Through the host, GPU readers gain nothing.
                    raise GpuError(f"Batches could not stay on the GPU: {obstacle}.")
        except BaseException:
            self.close()
            raise
        if obstacle:
            self._fall_back(f"Batches from the GPU readers go through host memory: {obstacle}.")

    def _direct_channel(self) -> Channel:
        assert self.config.gpu
        return CudaChannel(self.config.gpu.memory(), self._settings.prefetch + _SPARE_SLOTS)

    def _await_decoders(self) -> None:
        checks = {n: worker.process.ask("gpu_fault") for n, worker in self._workers.items()}
        for reader, check in checks.items():
            try:
                fault = self._await(reader, check, _describe_test)
                self._learn_pid(reader)
            except ProcessDied as error:
                fault = f"A GPU reader died while it started. {error}"
            if fault:
                raise GpuError(fault)

    def _ipc_obstacle(self) -> str:
        """Have each reader send a known pattern. It is empty if all arrive."""
        pattern = np.arange(1 << 16) * 251 % 65521
        for reader, worker in self._workers.items():
            try:
                lease = worker.channel.lease()
                echo = worker.process.ask("echo", lease, pattern)
                sent = self._await(reader, echo, _describe_test)
                (received,) = worker.channel.receive(lease, sent)
            except Exception as error:
                return f"CUDA IPC fails here ({describe(getattr(error, 'cause', None) or error)})"
            if isinstance(received, np.ndarray) or not np.array_equal(on_host(received), pattern):
                return "a test pattern did not survive CUDA IPC"
        return ""


def _likely_cause() -> str:
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if "expandable_segments:true" in os.environ.get(name, "").lower().replace(" ", ""):
            return (
                f"The likely cause is expandable_segments:True in {name}, which needs the "
                "SYS_PTRACE capability in a container"
            )
    return "The likely cause is a sandbox or WSL without CUDA IPC, or a full /dev/shm"


def _describe_test() -> str:
    return "a test of the GPU"
