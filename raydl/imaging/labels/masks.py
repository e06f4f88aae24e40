"""Masks that follow their image. They are lazy images too, and are rendered with it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from typing_extensions import Self

from raydl.core import schema, tv_tensors
from raydl.core.tree import Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.encoded import mask_pixels, unwrapped
from raydl.imaging.labels.bound_field import BoundField, LostBinding
from raydl.imaging.lazy_image import MASK, MASKS, LazyImage, Pixels

if TYPE_CHECKING:
    import torch


class Masks(BoundField):
    """Holds an (H, W) or (N, H, W) array of any dtype, or an image whose pixels are labels."""

    value: LazyImage

    @property
    def planes(self) -> np.ndarray:
        """The masks as (N, H, W), without the operations that are recorded on them."""
        assert isinstance(self.value.origin, np.ndarray)
        return self.value.origin.transpose(2, 0, 1)

    @property
    def is_stack(self) -> bool:
        """Whether the user's shape is (N, H, W), and not (H, W)."""
        return self.value.origin_mode == MASKS

    def with_value(self, value: object) -> Self:
        value = unwrapped(value)
        if isinstance(value, bytes) or schema.is_pillow_image(value):
            value = mask_pixels(value)
        masks = np.asarray(value)
        if masks.shape == (0,):
            masks = np.empty((0, *self.size), np.uint8)
        if masks.ndim not in (2, 3) or masks.shape[-2:] != self.size:
            raise ArgumentError(
                f"masks of {masks.shape} do not fit an image of {self.size[0]}x{self.size[1]}."
            )
        if self.value is None:  # Later, a `Cast` may be the last step, and then nothing is filled.
            self._require_room_for_the_fill(masks.dtype)
        return self.copy_with(value=_as_lazy_image(masks))

    def with_planes(self, planes: np.ndarray) -> Self:
        """Works as `with_value`, but takes (N, H, W) whatever the user's shape is."""
        return self.with_value(planes if self.is_stack else planes[0])

    def rendered_value(self, pixels: Pixels) -> Pixels | torch.Tensor:
        """Returns the value in the user's format, given its rendered pixels."""
        if self.typed_original is None:
            return pixels
        return tv_tensors.like(self.typed_original, pixels.chw())

    def map_value(self, change: Callable[[Tree], Tree]) -> Self:
        # They must have been rendered, so that the pixels which steps have added change too.
        assert not self.value.recorded
        masks = self.planes if self.is_stack else self.planes[0]
        return self.with_value(change(masks))

    def keep_boxes(self, is_kept: np.ndarray) -> Self:
        self._require_an_entry_for_each_box(len(self.planes), len(is_kept))
        origin = self.planes[is_kept].transpose(1, 2, 0)
        return self.copy_with(value=replace(self.value, origin=origin))

    def _moved_value(self, op: ops.Geometric) -> LazyImage:
        if isinstance(op, ops.Pad | ops.Affine):
            self._require_room_for_the_fill(self.planes.dtype)
        return self.value.then(op.for_masks(self.mask_fill))

    def _require_room_for_the_fill(self, dtype: np.dtype) -> None:
        fill = self.mask_fill
        if dtype.kind != "f" and not (math.isfinite(fill) and np.array(fill).astype(dtype) == fill):
            raise LostBinding(
                f"mask_fill={fill:g} does not fit masks of {dtype}. Give each mask its own in a "
                "dict, or Cast this one before Decode."
            )


def _as_lazy_image(masks: np.ndarray) -> LazyImage:
    if masks.ndim == 2:
        pixels = masks[..., None]
        mode = MASK
    else:
        pixels = masks.transpose(1, 2, 0)
        mode = MASKS
    height, width, channels = pixels.shape
    return LazyImage(pixels, mode, (height, width), schema.Image(channels, pixels.dtype.name))
