"""Moves a batch to its device, without making the caller or its GPU wait."""

from contextlib import ExitStack

import numpy as np
import torch
from typing_extensions import Self

from raydl.core.cuda import loading_stream, on_loading_stream, pinned


class Upload:
    """One batch's transfer. Any thread can make its tensors, within `with`.

    The thread that uses them then calls `hand_over`.
    """

    def __init__(self, device: torch.device, pin_for: torch.device | None) -> None:
        """`pin_for` is the GPU in whose context host memory is pinned."""
        self._device = device
        self._pin_for = pin_for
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
        """Returns the value on the device. All the caller's tensors must come from here."""
        if self._pin_for is not None and (isinstance(value, np.ndarray) or value.is_cpu):
            value = pinned(value)
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        tensor = tensor.to(self._device, non_blocking=self._device.type == "cuda")
        self._made.append(tensor)
        return tensor

    def hand_over(self) -> None:
        """Makes the calling thread's stream wait for the tensors, and count as their user."""
        if self._done is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._done)
            for tensor in self._made:
                tensor.record_stream(stream)
        self._made.clear()
