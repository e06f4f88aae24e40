"""Reader actors on a GPU. Beside their consumer, their images never touch host memory."""

import os
from typing import Any

import numpy as np
import ray
import torch
from ray.exceptions import RayError

from raydl.errors import GpuError, describe
from raydl.imaging.picture import on_host
from raydl.readers import is_spread
from raydl.runtime.pools.actors import ActorPool
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport.channel import Channel
from raydl.runtime.transport.cuda_ipc import CudaChannel

_SPARE_SLOTS = 2  # For the call that is being received, and the one before it.


class GpuPool(ActorPool):
    def __init__(self, spec: ShardSpec) -> None:
        self.most_ahead = spec.readers.prefetch  # Further calls would find no buffer.
        super().__init__(spec)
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

    def _options(self) -> dict[str, Any]:
        if is_spread(self._settings):
            return super()._options()
        return {**super()._options(), "runtime_env": {"env_vars": same_gpus_as_here()}}

    def _direct_channel(self) -> Channel:
        assert self.config.gpu
        return CudaChannel(self.config.gpu.memory(), self._settings.prefetch + _SPARE_SLOTS)

    def _await_decoders(self) -> None:
        checks = {n: worker.actor.gpu_fault.remote() for n, worker in self._workers.items()}
        for reader, check in checks.items():
            try:
                fault = self._await(reader, check, _describe_test)
                self._workers[reader].pid = ray.get(self._workers[reader].address)[1]
            except RayError as error:
                fault = f"A GPU reader died while it started. {error}"
            if fault:
                raise GpuError(fault)

    def _ipc_obstacle(self) -> str:
        """Have each reader send a known pattern. It is empty if all arrive."""
        pattern = np.arange(1 << 16) * 251 % 65521
        for reader, worker in self._workers.items():
            try:
                lease = worker.channel.lease()
                sent = self._await(reader, worker.actor.echo.remote(lease, pattern), _describe_test)
                (received,) = worker.channel.receive(lease, sent)
            except (RayError, RuntimeError, OSError) as error:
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


def same_gpus_as_here() -> dict[str, str]:
    """Ray would hide every GPU from an actor that reserves none. With these variables, a device's
    number means the same physical GPU in the reader as in its consumer."""
    every_gpu = ",".join(map(str, range(torch.cuda.device_count())))
    return {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu),
        "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST"),
    }
