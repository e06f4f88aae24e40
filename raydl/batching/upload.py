"""Moves a batch to the caller's device, without making the caller or its GPU wait."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from raydl.imaging.ops import Levels


def place(value: np.ndarray | torch.Tensor, device: Any, pin_memory: bool) -> torch.Tensor:
    device = torch.device(device)
    on_host = isinstance(value, np.ndarray) or value.is_cpu
    if on_host and (device.type == "cuda" or (pin_memory and torch.cuda.is_available())):
        value = _pinned(value)
    tensor = torch.tensor(value) if isinstance(value, np.ndarray) else value
    if not (on_host and device.type == "cuda"):
        return tensor.to(device)
    # On a stream of its own, the copy overlaps the training step that is still running.
    callers = torch.cuda.current_stream(device)
    copying = _copy_stream(callers.device)
    with torch.cuda.stream(copying):
        tensor = tensor.to(callers.device, non_blocking=True)
    callers.wait_stream(copying)
    tensor.record_stream(callers)
    return tensor


def scale(images: torch.Tensor, levels: Levels, channel_axis: int) -> torch.Tensor:
    """`apply_levels`, on the device that the images are on."""
    shape = [-1 if axis == channel_axis else 1 for axis in range(3)]
    scaled = images * _constant(levels.gain, images.device).view(shape)
    return scaled.add_(_constant(levels.bias, images.device).view(shape))


def _pinned(value: np.ndarray | torch.Tensor) -> torch.Tensor:
    """torch pools pinned memory, and keeps it from reuse until copies from it are done."""
    if not isinstance(value, np.ndarray):
        return value.pin_memory()
    dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
    pinned = torch.empty(value.shape, dtype=dtype, pin_memory=True)
    np.copyto(pinned.numpy(), value)
    return pinned


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@lru_cache(64)
def _constant(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    """Kept, since making a tensor on a GPU waits for all that the GPU has still to do."""
    return torch.tensor(values, dtype=torch.float32, device=device)
