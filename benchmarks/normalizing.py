"""The fastest way for a peer to deliver float32: uint8 from its workers, normalized on arrival."""

import contextlib
from collections.abc import Iterator

import torch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Normalizer:
    """Each batch overwrites the last, so no memory is faulted in."""

    def __init__(self) -> None:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))
        self._gain, self._bias = 1 / (255 * std), -mean / std
        self._out = torch.empty(0)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        out = self._out.resize_(images.shape)
        # An image stays in the CPU's cache for all three passes. `addcmul` is slower.
        for image, floats in zip(images, out, strict=True):
            floats.copy_(image).mul_(self._gain).add_(self._bias)
        return out


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Workers fill the cores, so torch's own threads would only spin and get in their way."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
