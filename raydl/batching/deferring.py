"""Leaves the erasing and mixing that follow `Normalize` to the consumer, so that uint8 travels.

The consumer runs the reader's own kernels, and gets the same bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydl.core.failure import Failure
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage, Pixels, Render

if TYPE_CHECKING:
    import torch


def deferring(render: Render) -> Render:
    """Returns a renderer that leaves each image's deferrable operations in `Pixels.deferred`."""

    def render_the_rest(images: list[LazyImage]) -> list[Pixels | Failure]:
        counts = list(map(_count_before_deferred, images))
        shortened = [
            replace(image, recorded=image.recorded[:count])
            for image, count in zip(images, counts, strict=True)
        ]
        results = render(shortened)
        for image, count, result in zip(images, counts, results, strict=True):
            if isinstance(result, Pixels):
                result.deferred = image.recorded[count:]
        return results

    return render_the_rest


def _count_before_deferred(image: LazyImage) -> int:
    """Counts the operations that the reader must run itself."""
    recorded = image.recorded
    count = len(recorded)
    while count and isinstance(recorded[count - 1], ops.Cover | ops.Mix):
        count -= 1
    follow_levels = count > 0 and isinstance(recorded[count - 1], ops.Levels)
    if follow_levels and not image.is_clip:
        return count
    return len(recorded)


class BatchMix(NamedTuple):
    """An `ops.Mix` that finds its partner in the batch, so that those pixels travel only once."""

    share: float
    partner: int | np.ndarray  # How many rows away it is, or its pixels if it is in no row.
    levels: ops.Levels | None
    window: ops.Crop | None
    deferred: Packed  # The partner's.


Packed = tuple[ops.Cover | BatchMix, ...]


def pack(deferred: Sequence[ops.Op], images: Sequence[Pixels], row: int, per_sample: int) -> Packed:
    """Returns one row's operations, without the pixels that its batch holds already."""
    packed: list[ops.Cover | BatchMix] = []
    for op in deferred:
        if isinstance(op, ops.Mix):
            partner = _find_partner(op.other, images, row, per_sample)
            inner = pack(op.deferred, images, row, per_sample)
            packed.append(BatchMix(op.share, partner, op.levels, op.window, inner))
            continue
        assert isinstance(op, ops.Cover)
        is_constant = op.patch.strides[0] == 0  # Pickling would spell out all its rows.
        packed.append(replace(op, patch=op.patch[:1]) if is_constant else op)
    return tuple(packed)


def _find_partner(
    pixels: Any, images: Sequence[Pixels], row: int, per_sample: int
) -> int | np.ndarray:
    """Returns how many rows away these pixels lie, or else the pixels themselves."""
    for distance in (per_sample, -per_sample, 0):
        if 0 <= row + distance < len(images):
            other = images[row + distance].array
            if other.dtype == pixels.dtype == np.uint8 and np.array_equal(other, pixels):
                return distance
    return pixels


def unpack(
    deferred: Packed,
    images: np.ndarray | torch.Tensor,
    row: int,
    run: Callable[[Any, list[Any]], Any],
) -> list[ops.Op]:
    """Undoes `pack`, given the batch's NHWC pixels. `run(image, operations)` finishes one image."""

    def unpacked(op: ops.Cover | BatchMix) -> ops.Op:
        if isinstance(op, ops.Cover):
            shape = (op.window.height, *op.patch.shape[1:])
            return replace(op, patch=np.broadcast_to(op.patch, shape))
        partner: Any = images[row + op.partner] if isinstance(op.partner, int) else op.partner
        if not op.deferred:
            return ops.Mix(op.share, partner, op.levels, op.window)
        finished = run(partner, [op.levels, *unpack(op.deferred, images, row, run)])
        return ops.Mix(op.share, finished, levels=None, window=op.window)

    return list(map(unpacked, deferred))
