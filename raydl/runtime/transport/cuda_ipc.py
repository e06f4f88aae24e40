"""A bounded pool of GPU buffers that a consumer owns, and leases to one reader by CUDA IPC.

Either may die at any time. The memory is the consumer's, so a dead reader takes none away, and
each process waits only for its own stream: the reader before it answers, and the consumer before
it leases a buffer again. This module needs only torch and NumPy, so any GPU machine can test it.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from .channel import Channel, Handle, Sender
from .slots import Event, Slots

if TYPE_CHECKING:
    from .channel import Array

_ALIGNMENT = 256
_SMALLEST_BUFFER = 1 << 21

Open = Callable[..., torch.Tensor]  # Opens a buffer in another process.
IpcHandle = tuple[Any, ...]  # The arguments of that function.


class CudaLease(NamedTuple):
    """Lets the reader fill a buffer once."""

    slot: int
    size: int
    open: Open
    address: IpcHandle


class Extent(NamedTuple):
    """Says where a tensor lies in a buffer, or would lie if the buffer were large enough."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    overflow: np.ndarray | None = None

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer[self.offset : self.end].view(self.dtype).view(self.shape)


class _Buffer(NamedTuple):
    tensor: torch.Tensor
    lease: CudaLease


class CudaMemory:
    """Does all that the channel asks of CUDA. Its tensors are made and used on `stream`."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def on_stream(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def event(self) -> Event:
        """Returns an event that happens when all that was asked of the stream is done."""
        return self._stream.record_event()

    def allocate(self, size: int) -> tuple[torch.Tensor, Open, IpcHandle]:
        """Returns a buffer, and how another process opens it."""
        with self.on_stream():
            buffer = torch.empty(size, dtype=torch.uint8, device=self._stream.device)
            self._stream.synchronize()  # torch may hand out memory that is still being read.
            open_it, address = reduce_tensor(buffer)
        return buffer, open_it, address

    def release_for_the_dead(self, address: IpcHandle) -> None:
        """Lets go of a buffer in a killed reader's name. Until then, torch would keep it."""
        counter_file, counter_offset = address[-4:-2]
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # A private name.
            torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)  # noqa: SLF001


class CudaSender(Sender):
    def __init__(self, memory: CudaMemory) -> None:
        self._memory = memory
        # None is ever let go, so that the consumer knows to release each for a dead reader.
        self._opened: dict[tuple[int, int], torch.Tensor] = {}

    def send(self, lease: CudaLease | None, arrays: Sequence[Array]) -> list[Handle]:
        with self._memory.on_stream():
            if lease is None:
                return super().send(lease, arrays)
            if (lease.slot, lease.size) not in self._opened:
                self._opened[lease.slot, lease.size] = lease.open(*lease.address)
            handles = list(_pack(arrays, self._opened[lease.slot, lease.size]))
        self._memory.event().synchronize()
        return handles


class CudaChannel(Channel):
    name = "CUDA IPC"

    def __init__(self, memory: CudaMemory, slots: int) -> None:
        self._memory = memory
        self._slots = Slots(slots)
        self._buffers: dict[int, _Buffer] = {}  # By slot.
        self._outgrown: list[_Buffer] = []
        self._size = _SMALLEST_BUFFER

    def lease(self) -> CudaLease | None:
        slot = self._slots.lend()
        if slot is None:
            return None
        if slot in self._buffers and self._buffers[slot].lease.size < self._size:
            self._outgrown.append(self._buffers.pop(slot))  # A recalled lease may still fill it.
        if slot not in self._buffers:
            tensor, open_it, address = self._memory.allocate(self._size)
            self._buffers[slot] = _Buffer(tensor, CudaLease(slot, self._size, open_it, address))
        return self._buffers[slot].lease

    def receive(self, lease: CudaLease | None, handles: Sequence[Any]) -> list[Array]:
        """Ends the lease. Returns copies of its tensors, which are under way on the stream."""
        if lease is None:
            return list(handles)
        buffer = self._buffers[lease.slot].tensor
        arrays = list(handles)
        with self._memory.on_stream():
            for number, extent in enumerate(handles):
                if not isinstance(extent, Extent):
                    continue
                if extent.overflow is None:
                    arrays[number] = extent.within(buffer).clone()
                else:
                    arrays[number] = extent.overflow
                if extent.end > self._size:  # Outgrown buffers stay until the end, so grow seldom.
                    self._size = extent.end * 3 // 2
        self._slots.hold(lease.slot, until=self._memory.event())
        return arrays

    def recall(self) -> None:
        self._slots.recall()

    def close(self, reader_pid: int | None) -> threading.Thread | None:
        """Frees the buffers once the reader's process is gone, since until then it may write."""
        if reader_pid is None:  # Then torch keeps them until the reader lets go.
            return None
        buffers = [*self._buffers.values(), *self._outgrown]
        self._buffers = {}
        self._outgrown = []

        def free() -> None:
            while _is_running(reader_pid):
                time.sleep(0.05)
            while buffers:
                self._memory.release_for_the_dead(buffers[-1].lease.address)
                del buffers[-1]

        thread = threading.Thread(target=free, name="raydl-cuda-ipc", daemon=True)
        thread.start()
        return thread


def _pack(arrays: Sequence[Array], buffer: torch.Tensor) -> Iterator[Handle]:
    offset = 0
    for array in arrays:
        if isinstance(array, np.ndarray):
            yield array
            continue
        extent = Extent(offset, tuple(array.shape), array.dtype)
        offset = extent.end + -extent.end % _ALIGNMENT
        if extent.end <= len(buffer):
            extent.within(buffer).copy_(array)
            yield extent
        else:
            yield extent._replace(overflow=array.cpu().numpy())


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            _, _, after_the_name = status.read().rpartition(")")
    except OSError:
        return False
    return not after_the_name.lstrip().startswith("Z")  # A zombie has freed its memory.
