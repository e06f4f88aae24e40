"""What collation makes besides plain columns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raydl.core.buffers import BufferPool
from raydl.core.schema import is_tensor
from raydl.imaging.ops import Levels
from raydl.imaging.picture import apply_levels


@dataclass(frozen=True)
class Unscaled:
    """uint8 images that become float32 on arrival, in the copy that is made there anyway."""

    images: np.ndarray
    levels: Levels
    channel_axis: int  # Within one image.

    def scale(self, pool: BufferPool) -> np.ndarray:
        scaled = pool.empty(self.images.shape, np.float32)
        for image, out in zip(self.images, scaled, strict=True):  # One image fits the CPU's cache.
            apply_levels(image, self.levels, out, self.channel_axis)
        return scaled


@dataclass(frozen=True)
class DeviceImages:
    """Images that a GPU reader has stacked, and that still await any change of levels."""

    images: Any  # A torch tensor.
    levels: Levels | None
    channel_axis: int

    def on_host(self) -> "np.ndarray | Unscaled":
        images = self.images.cpu().numpy()
        return images if self.levels is None else Unscaled(images, self.levels, self.channel_axis)

    def __reduce__(self) -> tuple[Any, ...]:
        if not is_tensor(self.images):  # It only says where the tensor lies.
            return DeviceImages, (self.images, self.levels, self.channel_axis)
        # As an array, it crosses the object store without further copies.
        return _from_host, (self.images.cpu().numpy(), self.levels, self.channel_axis)


def _from_host(images: np.ndarray, levels: Levels | None, axis: int) -> DeviceImages:
    import torch

    return DeviceImages(torch.tensor(images), levels, axis)


@dataclass(frozen=True)
class Untouched:
    """The result of a user's collate function."""

    value: Any
    size: int = 0  # In bytes, once it has travelled.


class PaddedBatch(NamedTuple):
    values: Any
    mask: Any


class RaggedBatch(NamedTuple):
    """Row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: Any
    offsets: Any
