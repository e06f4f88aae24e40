"""All of raydl's work on a GPU runs on one stream, so none of it queues behind a training step."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numpy as np
import torch


@cache
def loading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # Its kernels are short, so they may go first.


def on_loading_stream(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.stream(loading_stream(device)) if device.type == "cuda" else nullcontext()


def wait_for_loading(device: torch.device) -> None:
    if device.type == "cuda":
        loading_stream(device).synchronize()


def pinned(value: np.ndarray | torch.Tensor) -> torch.Tensor:
    """torch pools pinned memory, and keeps it from reuse until copies from it are done."""
    if not isinstance(value, np.ndarray):
        return value.pin_memory()
    dtype = torch.from_numpy(np.empty(0, value.dtype)).dtype
    copy = torch.empty(value.shape, dtype=dtype, pin_memory=True)
    np.copyto(copy.numpy(), value)
    return copy


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy, on the current stream. From unpinned memory, the caller would wait for that."""
    tensor = pinned(array) if device.type == "cuda" else torch.from_numpy(array.copy())
    return tensor.to(device, non_blocking=True)
