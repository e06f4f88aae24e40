"""Transforms pass on a `LazyImage`, which only records operations. A back end makes `Pixels`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from raydl.core import schema, sound_marks, tree, tv_tensors
from raydl.core.failure import Failure
from raydl.errors import ArgumentError, BadImage
from raydl.imaging import ops
from raydl.imaging.backends import kernels
from raydl.imaging.encoded import MAX_PIXELS, Encoded, pillow_pixels, shrunk
from raydl.imaging.stacked import stacked_if_even
from raydl.imaging.stacks import Slot

if TYPE_CHECKING:
    import torch

    from raydl.media.video import Clip

MASK = "mask"  # The mode of labels of shape (H, W).
MASKS = "masks"  # The mode of labels of shape (N, H, W).
_MODE_BY_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(slots=True)
class LazyImage:
    """Holds where an image's pixels come from, and the operations that are yet to run on them."""

    # A file, HWC pixels, or a clip of those. In a GPU reader, pixels may be a tensor.
    origin: Encoded | np.ndarray | Clip
    origin_mode: str
    size: ops.Size
    kind: schema.Image
    recorded: tuple[ops.Op, ...] = ()
    image_id: Hashable = None  # Bound fields name their image by this. `None` if it has none.
    slot: Slot | None = None  # Where a back end may put the result.
    # Its upright size before any step or `max_side`. It is `None` for as long as that is `size`.
    original_size: ops.Size | None = None

    @classmethod
    def of(cls, value: tree.Tree) -> LazyImage:
        """Wraps what a user's code may hold: a Pillow image, an array or a tensor."""
        if isinstance(value, LazyImage):
            return value
        kind = image_kind(schema.kind_of(value))
        is_typed = tv_tensors.kind_of(value) == "Image" and value.ndim == 3
        if is_typed:  # Its type says that the channels come first, whatever its shape suggests.
            kind = replace(kind, channels=len(value))
        mode = _MODE_BY_CHANNELS.get(kind.channels, "")
        if schema.is_pillow_image(value):
            pixels = pillow_pixels(value, mode)
        else:
            pixels = np.asarray(value.detach() if schema.is_tensor(value) else value, kind.dtype)
            if is_typed or channels_first(pixels.shape):
                pixels = pixels.transpose(1, 2, 0)
            pixels = np.atleast_3d(pixels)
        if not pixels.size:
            raise BadImage(f"it has no pixels: its shape is {pixels.shape}")
        return cls(pixels, mode, (pixels.shape[0], pixels.shape[1]), kind)

    @property
    def origin_size(self) -> ops.Size:
        return size_of(self.origin)

    @property
    def is_clip(self) -> bool:
        return not isinstance(self.origin, Encoded) and len(self.origin.shape) == 4

    @property
    def frame_count(self) -> int:
        return len(self.origin) if self.is_clip else 1

    def shrunk(self, op: ops.Shrink) -> LazyImage:
        """Returns the image as a decoder shrinks it. No operation may have been recorded."""
        size = op.output_size(self.size)
        origin = self.origin
        if isinstance(origin, Encoded):
            origin = origin._replace(size=size, shrink=op.factor)
        else:
            assert isinstance(origin, np.ndarray)
            origin = shrunk(origin, op.factor)
        return replace(self, origin=origin, size=size, original_size=self.size)

    def then(self, op: ops.Op, kind: schema.Image | None = None) -> LazyImage:
        """Returns the image with one more operation recorded, which may give it a new kind."""
        size = op.output_size(self.size) if isinstance(op, ops.Geometric) else self.size
        # Resizing the shorter side of a sliver would ask for terabytes.
        if size[0] * size[1] > max(MAX_PIXELS, 4 * self.size[0] * self.size[1]):
            raise BadImage(f"a step would blow its size {self.size} up to {size}")
        recorded = (*self.recorded, op)
        original = self.original_size or self.size
        if type(op) is ops.Transpose:  # A decoder turns it upright.
            original = (original[1], original[0])
        kind = kind or self.kind
        return LazyImage(
            self.origin, self.origin_mode, size, kind, recorded, self.image_id, None, original
        )

    def rendered_as(self, pixels: Pixels) -> LazyImage:
        """Returns the image with these pixels, and nothing to do but its last change of levels."""
        recorded = (pixels.levels, *pixels.deferred) if pixels.levels else ()
        origin: Any = pixels.tensor if isinstance(pixels, DevicePixels) else pixels.array
        return replace(self, origin=origin, recorded=recorded, slot=None)

    def as_partner(self, share: float, window: ops.Crop | None = None) -> ops.Mix:
        """Returns the operation that mixes in this image, which `rendered_as` has made."""
        levels, *deferred = self.recorded or (None,)
        assert isinstance(levels, ops.Levels | None)
        pixels: Any = self.origin
        return ops.Mix(share, pixels, levels, window, tuple(filter(None, deferred)))

    def into(self, slot: Slot | None) -> LazyImage:
        """Returns the image with a row of the batch that it may be rendered into."""
        if self.origin_mode in (MASK, MASKS):  # Masks are stacked as arrays are.
            slot = None
        return LazyImage(
            self.origin,
            self.origin_mode,
            self.size,
            self.kind,
            self.recorded,
            self.image_id,
            slot,
            self.original_size,
        )


@dataclass(slots=True)
class Pixels:
    """Holds a rendered image. Its last change of levels waits, since uint8 travels faster."""

    array: np.ndarray  # HWC, or THWC for a clip, with any strides.
    levels: ops.Levels | None = None
    mode: str = ""
    slot: Slot | None = None  # If it lies in its batch already.
    deferred: tuple[ops.Op, ...] = ()  # Erasing and mixing that must wait for the levels.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_photo(self) -> bool:
        return self.mode not in (MASK, MASKS)

    @property
    def is_clip(self) -> bool:
        return len(self.shape) == 4

    @property
    def frames(self) -> list[Pixels]:
        frames = [Pixels(frame, self.levels, self.mode) for frame in self.array]
        if self.slot:
            for number, frame in enumerate(frames):
                frame.slot = self.slot.of_frame(number)
        return frames

    @property
    def kind(self) -> schema.Image | schema.Array:
        if self.is_photo:
            return schema.Image(self.shape[-1], self.dtype.name, self.is_clip)
        return schema.Array(self.dtype, (None,) * (2 if self.mode == MASK else 3))

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype if self.levels is None else np.dtype(np.float32)

    def chw(self) -> np.ndarray:
        """Returns the finished image, in memory of its own."""
        if self.is_clip:
            return np.stack([frame.chw() for frame in self.frames])
        if self.levels:
            return kernels.run_all(self.array, [self.levels, *self.deferred]).transpose(2, 0, 1)
        planes = self.array.transpose(2, 0, 1)
        return planes[0].copy() if self.mode == MASK else planes.copy()


class DevicePixels(Pixels):
    """Holds a rendered image on a GPU. It comes to the host only if its array is asked for."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor, levels: ops.Levels | None) -> None:
        self.tensor = tensor
        self.levels = levels
        self.mode = ""
        self.slot = None
        self.deferred = ()

    @property
    def array(self) -> np.ndarray:  # type: ignore[override]
        return on_host(self.tensor)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.levels else schema.dtype_name(self.tensor.dtype))

    def __reduce__(self) -> tuple[object, ...]:
        return Pixels, (self.array, self.levels)


Render = Callable[[list[LazyImage]], list[Pixels | Failure]]


def on_host(pixels: np.ndarray | torch.Tensor) -> np.ndarray:
    if isinstance(pixels, np.ndarray):
        return pixels
    from raydl.core.cuda import on_loading_stream

    with on_loading_stream(pixels.device):
        return pixels.cpu().numpy()


def size_of(origin: Encoded | np.ndarray | Clip) -> ops.Size:
    return origin.size if isinstance(origin, Encoded) else (origin.shape[-3], origin.shape[-2])


def for_user(sample: tree.Tree) -> tree.Tree:
    """Returns a rendered sample as a user's function sees it, with images as CHW tensors.

    It is a copy, so that a function that works in place cannot change the source. The items of an
    `Axis` are stacked, as in a batch, if they are alike.
    """
    if tree.is_branch(sample):
        copied = tree.rebuild(sample, [for_user(child) for _, child in tree.children(sample)])
        return stacked_if_even(copied) if isinstance(copied, tree.Axis) else copied
    if isinstance(sample, sound_marks.MarkedArray):
        return np.array(sample)
    if isinstance(sample, list):
        return tree.rebuild(sample, sample.copy())
    if isinstance(sample, np.ndarray) or schema.is_pillow_image(sample):
        return sample.copy()
    if not isinstance(sample, Pixels):
        return sample.clone() if schema.is_tensor(sample) else sample
    import torch

    return torch.from_numpy(sample.chw())


def is_no_images(leaf: object) -> bool:
    """Returns whether a value, or a schema's leaf, is an empty list or a list of only those."""
    if isinstance(leaf, list):
        return all(map(is_no_images, leaf))
    if isinstance(leaf, schema.Array) and leaf.dtype == "float64":  # As NumPy types empty lists.
        return leaf.shape[-1:] == (0,)
    return isinstance(leaf, schema.Array | np.ndarray) and leaf.shape == (0,)


def image_kind(leaf: object) -> schema.Image:
    """Returns the image that a schema's leaf can be taken for, or raises `ArgumentError`."""
    if isinstance(leaf, schema.Image):
        return leaf
    if isinstance(leaf, schema.Array) and len(leaf.shape) in (2, 3):
        dtype = "float32" if leaf.dtype.startswith("float") else leaf.dtype
        if dtype in ("uint8", "uint16", "float32"):
            if len(leaf.shape) == 2:
                return schema.Image(1, dtype)
            channel_axis = 0 if channels_first(leaf.shape) else 2
            return schema.Image(leaf.shape[channel_axis] or 3, dtype)
    if leaf == schema.BYTES:
        raise ArgumentError("it holds undecoded bytes. Put Decode() before this step.")
    raise ArgumentError(f"it holds {leaf}, not a uint8, uint16 or float image.")


def channels_first(shape: tuple[int | None, ...]) -> bool:
    """Returns whether a shape is more likely CHW than HWC."""
    if len(shape) != 3:
        return False
    return _rank_as_channels(shape[0]) <= _rank_as_channels(shape[2])


def _rank_as_channels(length: int | None) -> tuple[bool, bool, int]:
    """Three channels are likeliest, then one or four, then the shorter of two axes."""
    return length != 3, length not in _MODE_BY_CHANNELS, length or 1 << 30
