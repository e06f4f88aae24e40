"""What collation makes besides plain columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydl.core import columns
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns
from raydl.imaging.levels import apply_levels
from raydl.imaging.ops import Levels

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class ImageBatch:
    """Stacked images that lie on a GPU, or whose last change of levels is left to the consumer."""

    pixels: np.ndarray | torch.Tensor
    levels: Levels | None
    channel_axis: int  # Within one image.

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes

    @property
    def form(self) -> object:
        return self.levels, tuple(self.pixels.shape[1:]), str(self.pixels.dtype).split(".")[-1]

    @classmethod
    def join(cls, parts: Sequence[ImageBatch], pool: BufferPool | None) -> ImageBatch:
        pixels: list[Any] = [part.pixels for part in parts]
        if any(isinstance(each, np.ndarray) for each in pixels):
            hosted = [Columns(on_host(each), len(each)) for each in pixels]
            return replace(parts[0], pixels=columns.join(hosted, pool).fields)
        import torch

        from raydl.core.cuda import on_loading_stream

        with on_loading_stream(pixels[0].device):
            return replace(parts[0], pixels=torch.cat(pixels))

    def finish_on_host(self, pool: BufferPool) -> np.ndarray:
        pixels = on_host(self.pixels)
        if self.levels is None:
            return pixels
        scaled = pool.empty(pixels.shape, np.float32)
        images, out = (np.moveaxis(each, self.channel_axis + 1, 3) for each in (pixels, scaled))
        apply_levels(images, self.levels, out)
        return scaled

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.finish_on_host(BufferPool(0)))


class Untouched:
    """What a user's own collation has made."""

    nbytes = 0  # Known once it has been packed for travel.

    def __init__(self, value: Any) -> None:
        self.value = value


class PaddedBatch(NamedTuple):
    """What `Padded` gives outside a dict. `mask` is True at real values.

    Example:
        values, mask = collate.Padded()([[1, 2], [3]])
    """

    values: Any
    mask: Any


class RaggedBatch(NamedTuple):
    """What `Ragged` gives. Row `i` is `values[offsets[i] : offsets[i + 1]]`.

    Example:
        values, offsets = collate.Ragged()([[1, 2], [3]])
    """

    values: Any
    offsets: Any


def on_host(pixels: np.ndarray | torch.Tensor) -> np.ndarray:
    if isinstance(pixels, np.ndarray):
        return pixels
    from raydl.core.cuda import on_loading_stream

    with on_loading_stream(pixels.device):
        return pixels.cpu().numpy()
