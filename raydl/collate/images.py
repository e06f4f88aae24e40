import contextlib
from typing import Any

import numpy as np

from raydl.batching.collation import FieldCollator, FieldInfo
from raydl.batching.image_stacking import as_pixels, stack_images
from raydl.batching.mismatch import Mismatch, require_alike
from raydl.batching.results import ImageBatch
from raydl.collate.base import BuiltInCollator
from raydl.core import arguments, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, rows_of
from raydl.core.tree import Fields, Path, is_branch
from raydl.errors import ArgumentError
from raydl.imaging.lazy_image import Pixels, channels_first

_IMAGE = Fields("image")
_DTYPES = ("uint8", "float32")


class Images(BuiltInCollator):
    """Stacks images of one size, from either layout, in one copy into memory that is used again.

    Given for a field that holds a list or a dict of cameras or frames, it makes an axis of that,
    and of each list within. The images then arrive as (B, cameras, C, H, W), and what lies beside
    each of them as (B, cameras, ...).

    Args:
        layout: "NCHW" or "NHWC".
        dtype: uint8 or float32, if the images must have it. It is checked, never converted.
        buffers: Idle buffers to keep. One comes back when its last view is gone.

    Example:
        DataLoader(pairs_of_image_and_label, batch_size=64, collate_fn=collate.Images())
        collate={"cams": collate.Images()}
    """

    _row_by_row = True

    def __init__(self, layout: str = "NCHW", dtype: object = None, buffers: int = 2) -> None:
        self.layout = arguments.choice("layout", layout, ("NCHW", "NHWC"))
        self.dtype = None if dtype is None else schema.dtype_name(dtype)
        arguments.choice("dtype", self.dtype, (None, *_DTYPES))
        self.buffers = arguments.integer("buffers", buffers)
        self._pool = BufferPool(self.buffers)

    def _for_engine(self) -> FieldCollator:
        return super()._for_engine()._replace(layout=self.layout)

    def _suits(self, path: Path, value: object) -> bool:
        is_named = bool(_IMAGE.matching(path)) and not is_branch(value)
        return is_named or (isinstance(value, Pixels) and value.is_photo)

    def _collate(
        self, column: Column, field: FieldInfo, pool: BufferPool
    ) -> np.ndarray | ImageBatch:
        values = rows_of(column, len(column))
        if self._are_ready_tensors(values):
            # If torch refuses them, as for their sizes, the general way mends or explains it.
            with contextlib.suppress(RuntimeError):
                return _stack_tensors(values, self._pool)
        images = [self._check(item, value) for item, value in enumerate(values)]
        require_alike(values, _layout, "layout", "Make them agree with Decode(), or permute them.")
        return stack_images(images, self.layout, self._pool, field.per_sample)

    def _are_ready_tensors(self, values: list[Any]) -> bool:
        """Returns whether they are plain tensors of one dtype, and the first is in the layout."""
        first = values[0]
        if self.layout != "NCHW" or not schema.is_tensor(first):
            return False
        import torch

        dtype = first.dtype
        if schema.dtype_name(dtype) not in ([self.dtype] if self.dtype else _DTYPES):
            return False
        if not (channels_first(first.shape) and first.is_contiguous() and first.numel()):
            return False
        return all(type(each) is torch.Tensor and each.dtype is dtype for each in values)

    def _check(self, item: int, value: object) -> Pixels:
        kind = None if isinstance(value, Pixels) else schema.kind_of(value)
        if isinstance(kind, schema.Array) and kind.dtype not in _DTYPES:
            raise Mismatch(item, f'has dtype {kind.dtype}. Cast("float32") makes it an image.')
        try:
            image = as_pixels(value)
        except ArgumentError as error:
            raise Mismatch(item, f"is no image: {error}") from None
        if self.dtype and image.dtype != self.dtype:
            fix = "Add ToFloat()" if self.dtype == "float32" else "Remove ToFloat() or Normalize()"
            raise Mismatch(item, f"has dtype {image.dtype}, not {self.dtype}. {fix}.")
        return image


def _stack_tensors(images: list[Any], pool: BufferPool) -> np.ndarray:
    """torch copies on all its threads, where one would not fill the memory's bandwidth."""
    import torch

    stacked = pool.empty((len(images), *images[0].shape), schema.dtype_name(images[0].dtype))
    torch.stack(images, out=torch.from_numpy(stacked))
    return stacked


def _layout(value: Any) -> str:
    if isinstance(value, Pixels):
        return "CHW"
    return "HWC" if schema.is_pillow_image(value) or not channels_first(np.shape(value)) else "CHW"
