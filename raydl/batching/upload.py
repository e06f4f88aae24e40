"""Moves a batch to its device, without making the caller or its GPU wait."""

from contextlib import ExitStack
from functools import lru_cache
from typing import Self

import numpy as np
import torch

from raydl.core.cuda import loading_stream, on_loading_stream


class Upload:
    """Any thread can make a batch's tensors, within `with`. Their user then calls `hand_over`."""

    def __init__(self, device: torch.device, pin_for: torch.device | None) -> None:
        """`pin_for` is the GPU in whose context host memory is pinned."""
        self._device, self._pin_for = device, pin_for
        self._made: list[torch.Tensor] = []
        self._done: torch.cuda.Event | None = None
        self._contexts = ExitStack()

    def __enter__(self) -> Self:
        if self._pin_for is not None:
            self._contexts.enter_context(torch.cuda.device(self._pin_for))
            self._contexts.enter_context(on_loading_stream(self._pin_for))
        return self

    def __exit__(self, *_: object) -> None:
        if self._device.type == "cuda":
            self._done = loading_stream(self._device).record_event()
        self._contexts.close()

    def place(self, value: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Every tensor that the caller will get must pass through here."""
        if self._pin_for is not None and (isinstance(value, np.ndarray) or value.is_cpu):
            value = _pinned(value)
        tensor = torch.tensor(value) if isinstance(value, np.ndarray) else value
        tensor = tensor.to(self._device, non_blocking=self._device.type == "cuda")
        self._made.append(tensor)
        return tensor

    def hand_over(self) -> None:
        """Make the calling thread's stream wait for the tensors, and count as their user."""
        if self._done is not None:
            callers = torch.cuda.current_stream(self._device)
            callers.wait_event(self._done)
            for tensor in self._made:
                tensor.record_stream(callers)
        self._made.clear()


def scale(
    images: torch.Tensor, gain: tuple[float, ...], bias: tuple[float, ...], channel_axis: int
) -> torch.Tensor:
    """`apply_levels`, on the device that the images are on."""
    shape = [-1 if axis == channel_axis else 1 for axis in range(3)]
    scaled = images * _constant(gain, images.device).view(shape)
    return scaled.add_(_constant(bias, images.device).view(shape))


def _pinned(value: np.ndarray | torch.Tensor) -> torch.Tensor:
    """torch pools pinned memory, and keeps it from reuse until copies from it are done."""
    if not isinstance(value, np.ndarray):
        return value.pin_memory()
    dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
    pinned = torch.empty(value.shape, dtype=dtype, pin_memory=True)
    np.copyto(pinned.numpy(), value)
    return pinned


@lru_cache(64)
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Kept, since making a tensor on a GPU waits for all that its stream has still to do."""
    return torch.tensor(values, dtype=torch.float32, device=device)
