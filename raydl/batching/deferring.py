"""Leaves the erasing and mixing that follow `Normalize` to the consumer, so that uint8 travels.

The consumer runs the reader's own kernels, and gets the same bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydl.core.failure import Failure
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage, Pixels, Render


def deferring(render: Render) -> Render:
    def render_the_rest(images: list[LazyImage]) -> list[Pixels | Failure]:
        counts = list(map(_count_before_deferred, images))
        pairs = list(zip(images, counts, strict=True))
        results = render([replace(each, recorded=each.recorded[:n]) for each, n in pairs])
        for (image, count), result in zip(pairs, results, strict=True):
            if isinstance(result, Pixels):
                result.deferred = image.recorded[count:]
        return results

    return render_the_rest


def _count_before_deferred(image: LazyImage) -> int:
    recorded, count = image.recorded, len(image.recorded)
    while count and isinstance(recorded[count - 1], ops.Cover | ops.Mix):
        count -= 1
    follows_levels = count and isinstance(recorded[count - 1], ops.Levels)
    return count if follows_levels and not image.is_clip else len(recorded)


class BatchMix(NamedTuple):
    """An `ops.Mix` within a batch."""

    share: float
    partner: int | np.ndarray  # How many rows away it is, or its pixels if it is in no row.
    levels: ops.Levels | None
    window: ops.Crop | None
    deferred: Packed  # The partner's.


Packed = tuple[ops.Cover | BatchMix, ...]


def pack(deferred: Sequence[ops.Op], images: Sequence[Pixels], row: int) -> Packed:
    """One row's operations, without the pixels that its batch holds already."""

    def packed(op: Any) -> ops.Cover | BatchMix:
        if isinstance(op, ops.Cover):  # Pickling would spell out a constant patch.
            return replace(op, patch=op.patch[:1]) if op.patch.strides[0] == 0 else op
        near = (n for n in (row + 1, row - 1, row) if 0 <= n < len(images))
        partner = next((n - row for n in near if _are_same(images[n].array, op.other)), op.other)
        return BatchMix(op.share, partner, op.levels, op.window, pack(op.deferred, images, row))

    return tuple(map(packed, deferred))


def _are_same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype == np.uint8 and np.array_equal(one, other)


def unpack(
    deferred: Packed, images: Any, row: int, run: Callable[[Any, list[Any]], Any]
) -> list[ops.Op]:
    """`images` are the batch's NHWC pixels, and `run(image, operations)` finishes one of them."""

    def unpacked(op: ops.Cover | BatchMix) -> ops.Op:
        if isinstance(op, ops.Cover):
            shape = (op.window.height, *op.patch.shape[1:])
            return replace(op, patch=np.broadcast_to(op.patch, shape))
        other = images[row + op.partner] if isinstance(op.partner, int) else op.partner
        if not op.deferred:
            return ops.Mix(op.share, other, op.levels, op.window)
        other = run(other, [op.levels, *unpack(op.deferred, images, row, run)])
        return ops.Mix(op.share, other, None, op.window)

    return list(map(unpacked, deferred))
