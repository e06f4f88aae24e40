"""The results of collation that are no plain columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from raydl.batching.deferring import Packed, unpack
from raydl.core import columns, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Columns
from raydl.imaging.backends.kernels import run_all
from raydl.imaging.lazy_image import on_host
from raydl.imaging.levels import apply_levels
from raydl.imaging.ops import Levels, Op

if TYPE_CHECKING:
    import torch

ImageT = TypeVar("ImageT", np.ndarray, "torch.Tensor")


@dataclass(frozen=True)
class ImageBatch:
    """Stacked images that lie on a GPU, or whose last change of levels is left to the consumer."""

    pixels: np.ndarray | torch.Tensor
    levels: Levels | None
    channel_axis: int  # Within one image.
    deferred: tuple[Packed, ...] = ()  # After the levels: for each image, or for none.
    axes: tuple[int, ...] = ()  # Between a sample and its images, such as (cameras, frames).

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes

    @property
    def form(self) -> object:
        """Batches of one form can be joined."""
        dtype = "float32" if self.levels else schema.dtype_name(self.pixels.dtype)
        return ImageBatch, tuple(self.pixels.shape[1:]), dtype, self.axes

    @classmethod
    def join(cls, parts: Sequence[ImageBatch], pool: BufferPool | None) -> ImageBatch:
        if any(part.levels != parts[0].levels for part in parts):
            parts = [part.finished() for part in parts]
        if any(isinstance(part.pixels, np.ndarray) for part in parts):
            return cls._join_on_host(parts, pool)
        import torch

        from raydl.core.cuda import on_loading_stream

        tensors = [cast(torch.Tensor, part.pixels) for part in parts]
        with on_loading_stream(tensors[0].device):
            return replace(parts[0], pixels=torch.cat(tensors))

    @staticmethod
    def _join_on_host(parts: Sequence[ImageBatch], pool: BufferPool | None) -> ImageBatch:
        arrays = [Columns(on_host(part.pixels), len(part.pixels)) for part in parts]
        pixels = columns.join(arrays, pool).fields
        deferred: list[Packed] = []
        if any(part.deferred for part in parts):
            for part in parts:
                deferred += part.deferred or [()] * len(part.pixels)
        return replace(parts[0], pixels=pixels, deferred=tuple(deferred))

    def finished(self) -> ImageBatch:
        """Returns the batch with its levels applied, on the device where it lies."""
        if self.levels is None:
            return self
        if isinstance(self.pixels, np.ndarray):
            finished = replace(self, axes=()).finish_on_host(BufferPool(0))
            return replace(self, pixels=finished, levels=None, deferred=())
        from raydl.core.cuda import on_loading_stream

        with on_loading_stream(self.pixels.device):
            pixels = replace(self, axes=()).finish_on_device(self.pixels)
        return replace(self, pixels=pixels, levels=None)

    def finish_on_host(self, pool: BufferPool) -> np.ndarray:
        """Returns the pixels as the training loop gets them."""
        pixels = on_host(self.pixels)
        if self.levels is None:
            return self._with_axes(pixels)
        scaled = pool.empty(pixels.shape, np.float32)
        images = np.moveaxis(pixels, self.channel_axis + 1, 3)
        out = np.moveaxis(scaled, self.channel_axis + 1, 3)
        apply_levels(images, self.levels, out)
        for row, deferred in enumerate(self.deferred):
            if deferred:
                out[row] = run_all(out[row], unpack(deferred, images, row, run_all))
        return self._with_axes(scaled)

    def finish_on_device(self, pixels: torch.Tensor) -> torch.Tensor:
        """Returns the pixels as the training loop gets them, given a copy on its device."""
        from raydl.core.cuda import to_device
        from raydl.imaging.backends import torch_passes

        def run(image: np.ndarray | torch.Tensor, operations: list[Op]) -> torch.Tensor:
            if isinstance(image, np.ndarray):
                image = to_device(image, pixels.device)
            (planes,) = torch_passes.run([image.permute(2, 0, 1)], [operations])
            return planes.permute(1, 2, 0)

        if self.levels is None:
            return self._with_axes(pixels)
        scaled = torch_passes.with_levels(pixels, self.levels, self.channel_axis - 3)
        images = pixels.movedim(self.channel_axis + 1, 3)
        out = scaled.movedim(self.channel_axis + 1, 1)
        rows = [row for row, deferred in enumerate(self.deferred) if deferred]
        passes = [unpack(self.deferred[row], images, row, run) for row in rows]
        finished = torch_passes.run([out[row] for row in rows], passes)
        for row, image in zip(rows, finished, strict=True):
            out[row] = image
        return self._with_axes(scaled)

    def _with_axes(self, images: ImageT) -> ImageT:
        if not self.axes:
            return images
        return images.reshape(-1, *self.axes, *images.shape[1:])

    def __getitem__(self, rows: slice) -> ImageBatch:
        whole = self.finished() if self.deferred else self  # An image may be mixed with the next.
        per_row = math.prod(self.axes)
        start, stop, _ = rows.indices(len(self.pixels) // per_row)
        return replace(whole, pixels=whole.pixels[start * per_row : stop * per_row])

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.finish_on_host(BufferPool(0)))


class Untouched:
    """Wraps what a user's own collation has made, so that nothing converts it."""

    nbytes = 0  # Known once it has been packed for travel.

    def __init__(self, value: Any) -> None:
        self.value = value


# These two hold arrays within the engine, and tensors where the batch does.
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
