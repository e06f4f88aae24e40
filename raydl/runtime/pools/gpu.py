"""Reader actors on a GPU. Beside their consumer, their images never touch host memory."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from raydl.core import waiting
from raydl.errors import GpuError, describe
from raydl.runtime.pools.actors import ActorPool
from raydl.runtime.pools.base import Call, Reply
from raydl.runtime.spec import ShardSpec
from raydl.runtime.transport.cuda_ipc import Inbox, Parcel
from raydl.runtime.transport.pickling import device_tensors, with_device_tensors

_SPARE_SLOTS = 2  # For the call that is being received, and the one before it.


class GpuPool(ActorPool):
    def __init__(self, spec: ShardSpec) -> None:
        self._inboxes: dict[int, tuple[Inbox, Any]] = {}  # Each with its writer's address.
        self._uses_ipc = not spec.readers._is_spread
        self.most_ahead = spec.readers.prefetch  # Further calls would find no buffer.
        self._close_inboxes = weakref.finalize(self, _close_all, self._inboxes)
        self._close_inboxes.atexit = False
        super().__init__(spec)
        try:
            self._await_decoders()
        except BaseException:
            self.close()
            raise
        obstacle = self._ipc_obstacle() if self._uses_ipc else "they are spread over the nodes"
        if obstacle:
            self._uses_ipc = False
            _close_all(self._inboxes)
            self.fallback = f"Batches from the GPU readers go through host memory: {obstacle}."

    def send(self, reader: int, request: Any) -> Call:
        loan = self._inboxes[reader][0].lend() if self._uses_ipc else None
        return self._call(reader, request, loan)

    def receive(self, call: Call, awaited: Callable[[], str]) -> Reply:
        reply = super().receive(call, awaited)
        if call.loan is None:
            return reply
        tensors = self._inboxes[call.reader][0].collect(call.loan, device_tensors(reply.results))
        return reply._replace(results=with_device_tensors(reply.results, tensors))

    def forget_calls(self) -> None:
        for inbox, _ in self._inboxes.values():
            inbox.recall()

    def close(self) -> None:
        super().close()
        self._close_inboxes()

    def _options(self) -> dict[str, Any]:
        if self._settings._is_spread:
            return super()._options()
        return {**super()._options(), "runtime_env": {"env_vars": same_gpus_as_here()}}

    def _start(self, reader: int) -> None:
        super()._start(reader)
        if reader in self._inboxes:
            _close(*self._inboxes.pop(reader))
        if self._uses_ipc:
            inbox = Inbox(str(self.setup.gpu), self._settings.prefetch + _SPARE_SLOTS)
            self._inboxes[reader] = inbox, self._addresses[reader]

    def _await_decoders(self) -> None:
        for reader, check in enumerate([a.gpu_fault.remote() for a in self._actors.values()]):
            try:
                fault = self._await(reader, check)
            except RayError as error:
                fault = f"A GPU reader died while it started. {error}"
            if fault:
                raise GpuError(fault)

    def _ipc_obstacle(self) -> str | None:
        """Have each reader send a known pattern."""
        pattern = torch.arange(1 << 16).mul(251).remainder(65521)
        for reader, (inbox, _) in self._inboxes.items():
            try:
                loan = inbox.lend()
                assert loan
                sent = self._await(reader, self._actors[reader].echo.remote(loan, pattern))
                (received,) = inbox.collect(loan, sent)
            except (RayError, RuntimeError, OSError) as error:
                return f"CUDA IPC fails here ({describe(getattr(error, 'cause', None) or error)})"
            if not (isinstance(sent[0], Parcel) and received.cpu().equal(pattern)):
                return "a test pattern did not survive CUDA IPC"
        return None

    def _await(self, reader: int, ref: Any) -> Any:
        return waiting.get(
            ref, self._settings.timeout, lambda: self._explain(reader, "a test of the GPU")
        )


def same_gpus_as_here() -> dict[str, str]:
    """Ray would hide every GPU from an actor that reserves none. With these variables, a device's
    number means the same physical GPU in the reader as in its consumer."""
    every_gpu = ",".join(map(str, range(torch.cuda.device_count())))
    return {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", every_gpu),
        "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST"),
    }


def _close(inbox: Inbox, address: Any) -> None:
    """Without the writer's process ID, torch keeps the buffers until the writer lets go."""
    if ray.is_initialized():
        try:
            inbox.close(ray.get(address, timeout=0)[1])
        except (RayError, ValueError):  # It never started, or on a Ray that is gone.
            return


def _close_all(inboxes: dict[int, tuple[Inbox, Any]]) -> None:
    while inboxes:
        _close(*inboxes.popitem()[1])
