"""A bounded pool of GPU buffers that a consumer owns, and lends to one writer by CUDA IPC.

Either may die at any time. The memory is the consumer's, so a dead writer takes none away, and
each process waits only for events of its own: the writer before it answers, and the consumer
before it lends a buffer again. On the "cpu" device, shared memory stands in for the GPU's.
"""

import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import reduce_tensor

from .slots import Event, Slots

_ALIGNMENT = 256
_SMALLEST_BUFFER = 1 << 21


class Loan(NamedTuple):
    """Lets the writer fill a buffer once."""

    slot: int
    size: int
    open: Callable[..., torch.Tensor]
    address: tuple[Any, ...]


class Parcel(NamedTuple):
    """Where a tensor lies in a buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.offset : self.end].view(self.dtype).view(self.shape)


class Inbox:
    """The consumer's end."""

    def __init__(self, device: str, slots: int) -> None:
        self._device = torch.device(device)
        self._slots = Slots(slots)
        self._buffers: dict[int, tuple[torch.Tensor, Loan]] = {}
        self._outgrown: list[tuple[torch.Tensor, Loan]] = []
        self._size = _SMALLEST_BUFFER

    def lend(self) -> Loan | None:
        slot = self._slots.lend()
        if slot is None:
            return None
        if slot not in self._buffers or self._buffers[slot][1].size < self._size:
            if slot in self._buffers:  # A recalled loan of it may still be filled.
                self._outgrown.append(self._buffers[slot])
            self._buffers[slot] = self._allocate(slot)
        return self._buffers[slot][1]

    def collect(self, loan: Loan, sent: Sequence[Parcel | torch.Tensor]) -> list[torch.Tensor]:
        """What `Outbox.send` was given, in memory that is the caller's. It ends the loan."""
        buffer = self._buffers[loan.slot][0]
        with self._own_stream():
            tensors = [
                each.within(buffer).clone() if isinstance(each, Parcel) else each.to(self._device)
                for each in sent
            ]
            copied = _event(self._device)
        self._slots.hold(loan.slot, until=copied)
        if self._stream:
            callers = torch.cuda.current_stream(self._device)
            callers.wait_stream(self._stream)
            for tensor in tensors:
                tensor.record_stream(callers)
        needed = max((parcel.end for parcel in _lay_out(tensors)), default=0)
        if needed > self._size:
            self._size = needed * 3 // 2  # Outgrown buffers stay until the end, so grow seldom.
        return tensors

    def recall(self) -> None:
        """End the open loans, whose contents nobody wants."""
        self._slots.recall()

    def close(self, writer_pid: int) -> threading.Thread:
        """Free the buffers once the writer's process is gone, since until then it may write."""
        buffers = [*self._buffers.values(), *self._outgrown]
        self._buffers, self._outgrown = {}, []

        def free() -> None:
            while _is_running(writer_pid):
                time.sleep(0.05)
            for buffer, loan in buffers:
                if buffer.is_cuda:
                    _release_for_the_dead(loan)
            buffers.clear()

        thread = threading.Thread(target=free, name="raydl-inbox", daemon=True)
        thread.start()
        return thread

    @cached_property
    def _stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.Stream(self._device) if self._device.type == "cuda" else None

    def _own_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Copies on it do not queue behind the training step."""
        return torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()

    def _allocate(self, slot: int) -> tuple[torch.Tensor, Loan]:
        if self._stream is None:
            descriptor = os.memfd_create("raydl-inbox")
            os.ftruncate(descriptor, self._size)
            address = (f"/proc/{os.getpid()}/fd/{descriptor}", self._size)
            buffer = _map(*address)
            weakref.finalize(buffer, os.close, descriptor)
            return buffer, Loan(slot, self._size, _map, address)
        with self._own_stream():
            buffer = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            self._stream.synchronize()  # torch may hand out memory that is still being read.
            return buffer, Loan(slot, self._size, *reduce_tensor(buffer))


class Outbox:
    """The writer's end."""

    def __init__(self) -> None:
        # None is ever let go, so that the consumer knows to release each for a dead writer.
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}

    def send(self, loan: Loan | None, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """For each tensor a parcel, or a copy in host memory if there is no room for it."""
        if loan is None:
            return [tensor.cpu() for tensor in tensors]
        if (loan.slot, loan.size) not in self._buffers:
            self._buffers[loan.slot, loan.size] = loan.open(*loan.address)
        buffer = self._buffers[loan.slot, loan.size]
        sent: list[Any] = []
        for tensor, parcel in zip(tensors, _lay_out(tensors), strict=True):
            if parcel.end <= loan.size:
                parcel.within(buffer).copy_(tensor)
            sent.append(parcel if parcel.end <= loan.size else tensor.cpu())
        _event(buffer.device).synchronize()
        return sent


class _Happened:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def _event(device: torch.device) -> Event:
    """It happens when all that was asked of the current stream is done."""
    return (
        torch.cuda.current_stream(device).record_event() if device.type == "cuda" else _Happened()
    )


def _lay_out(tensors: Sequence[torch.Tensor]) -> Iterator[Parcel]:
    offset = 0
    for tensor in tensors:
        parcel = Parcel(offset, tuple(tensor.shape), tensor.dtype)
        offset = -(-parcel.end // _ALIGNMENT) * _ALIGNMENT
        yield parcel


def _map(path: str, size: int) -> torch.Tensor:
    if os.path.getsize(path) != size:
        raise OSError(f"{path} is no longer the buffer that was lent")
    return torch.from_file(path, shared=True, size=size, dtype=torch.uint8)


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _release_for_the_dead(loan: Loan) -> None:
    """torch keeps shared memory until its receiver lets go, which a killed one never does."""
    counter_file, counter_offset = loan.address[-4:-2]
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # A private name.
        torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)
