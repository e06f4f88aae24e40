"""The default way to collate one field."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydl.batching.deferring import pack
from raydl.batching.results import ImageBatch
from raydl.core import exact, schema
from raydl.core.buffers import BufferPool
from raydl.core.columns import Column, Jagged, PerSample, WithNulls
from raydl.errors import ArgumentError
from raydl.imaging import native
from raydl.imaging.fusion import Frame
from raydl.imaging.labels.bound_field import PALETTE_PHOTOS
from raydl.imaging.labels.unbound import ClassNumbers
from raydl.imaging.lazy_image import MASK, DevicePixels, LazyImage, Pixels

_UNEVEN = "Collate this field with collate.Padded(), collate.Ragged() or collate.List()."
_ROUNDED = (
    "Give fill_null= a value for its nulls, state its type in columns=, or keep it with "
    "collate.List()."
)
_NULLS = "Give fill_null= a value for them, or keep them with collate.List()."
_NUMBERS = (int, float, np.number, np.bool_)


class Mismatch(ArgumentError):
    """One item of a batch does not fit the others."""

    def __init__(self, item: int, problem: str) -> None:
        super().__init__(f"Item {item} {problem}")
        self.item = item
        self.problem = problem

    def __reduce__(self) -> tuple[object, ...]:
        return Mismatch, (self.item, self.problem)


def require_alike(
    values: Sequence[object], aspect: Callable[[Any], Any], what: str, fix: str
) -> None:
    expected = aspect(values[0])
    for item, value in enumerate(values):
        if aspect(value) != expected:
            raise Mismatch(item, f"has {what} {aspect(value)}, but the first has {expected}. {fix}")


def stack(column: Column | ImageBatch, pool: BufferPool) -> Column | ImageBatch:
    if isinstance(column, Jagged):
        lengths = column.lengths
        if (lengths != lengths[0]).any():
            require_alike(lengths.tolist(), int, "length", _UNEVEN)
        return column.values.reshape(len(column), lengths[0], *column.values.shape[1:])
    if isinstance(column, PerSample):
        return _stack_values(column.values, pool)
    return widen_integers(column) if isinstance(column, np.ndarray) else column


def _stack_values(values: Sequence[Any], pool: BufferPool) -> Any:
    if all(isinstance(value, _NUMBERS) for value in values):
        try:
            return widen_integers(exact.as_array(list(values)))
        except exact.Rounded as error:
            item = next(
                n for n, value in enumerate(values) if np.asarray(value).item() == error.value
            )
            raise Mismatch(item, f"is beside floats or nulls, and {error}. {_ROUNDED}") from None
    if all(_is_photo(value) for value in values):
        return stack_images([as_pixels(value) for value in values], "NCHW", pool)
    if _is_photo(values[0]) or _is_mask(values[0]):
        _refuse_photos_among_masks(values)
    if all(map(is_empty_list, values)):
        return PerSample([[] for _ in values])
    arrays = _each_numeric(values)
    if any(array is None for array in arrays) and not any(map(_says_numbers, values, arrays)):
        return PerSample([list(value) if isinstance(value, list) else value for value in values])
    for item, array in enumerate(arrays):
        if array is None:
            raise Mismatch(
                item,
                f"is {values[item]!r:.60}, but others are numbers. Give it a number, as fill_null= "
                "does, or keep the values in a list with collate={name: collate.List()}.",
            )
    return _stack_arrays(arrays, values, pool)


def _is_photo(value: object) -> bool:
    return value.is_photo if isinstance(value, Pixels) else schema.is_pillow_image(value)


def _is_mask(value: object) -> bool:
    return value.mode == MASK if isinstance(value, Pixels) else isinstance(value, ClassNumbers)


def _refuse_photos_among_masks(values: Sequence[object]) -> None:
    if any(map(_is_photo, values)) and any(map(_is_mask, values)):
        item = list(map(_is_mask, values)).index(True)
        raise Mismatch(item, f"is a mask, but others are photos. {PALETTE_PHOTOS}")


def _says_numbers(value: object, array: object) -> bool:
    """An empty list may just as well be one of strings."""
    return array is not None and not is_empty_list(value)


def _stack_arrays(arrays: list[Any], values: Sequence[object], pool: BufferPool) -> Any:
    require_alike(arrays, lambda array: tuple(array.shape), "shape", _UNEVEN)
    if schema.is_tensor(arrays[0]):
        import torch

        return torch.stack(arrays)
    arrays = _in_one_dtype(arrays, values)
    stacked = pool.empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    if not _is_interleaved_rgb(arrays[0]):
        return widen_integers(np.stack(arrays, out=stacked))
    for array, row in zip(arrays, stacked, strict=True):
        _copy_image(array, row)
    return stacked


def stack_images(images: list[Pixels], layout: str, pool: BufferPool) -> np.ndarray | ImageBatch:
    if len({(image.shape, image.dtype) for image in images}) > 1:
        _explain_difference(images)
    if images[0].is_clip:
        return _stack_clips(images, layout, pool)
    axes, levels = (2, 0, 1) if layout == "NCHW" else (0, 1, 2), images[0].levels
    are_alike = all(image.levels == levels for image in images)
    if all(isinstance(image, DevicePixels) for image in images):
        return _stack_on_device(images, axes, are_alike)  # type: ignore[arg-type]
    if not are_alike:
        images, levels = [Pixels(image.chw().transpose(1, 2, 0)) for image in images], None
    first = images[0].array.transpose(axes)
    stacked = _rendered_into(images, layout)
    is_begun = stacked is not None
    if stacked is None:
        stacked = pool.empty((len(images), *first.shape), first.dtype)
    for row, image in enumerate(images):
        if not (is_begun and image.slot):
            _copy_image(image.array.transpose(axes), stacked[row])
    if levels is None:
        return stacked
    packed = tuple(pack(image.deferred, images, row) for row, image in enumerate(images))
    return ImageBatch(stacked, levels, axes.index(2), packed if any(packed) else ())


def _stack_clips(clips: list[Pixels], layout: str, pool: BufferPool) -> np.ndarray | ImageBatch:
    frames = stack_images([frame for clip in clips for frame in clip.frames], layout, pool)
    if isinstance(frames, ImageBatch):
        return replace(frames, frames=clips[0].shape[0])
    return frames.reshape(len(clips), -1, *frames.shape[1:])


def _stack_on_device(
    images: list[DevicePixels], axes: tuple[int, ...], are_alike: bool
) -> ImageBatch:
    import torch

    from raydl.core.cuda import on_loading_stream
    from raydl.imaging.backends import torch_passes

    planes = [image.tensor.permute(2, 0, 1) for image in images]
    with on_loading_stream(planes[0].device):
        if not are_alike:
            planes = torch_passes.run(planes, [[i.levels] if i.levels else [] for i in images])
        batch = torch.stack(planes).permute(0, *((axis + 1) % 3 + 1 for axis in axes)).contiguous()
    return ImageBatch(batch, images[0].levels if are_alike else None, axes.index(2))


def _explain_difference(images: list[Pixels]) -> None:
    require_alike(
        images,
        lambda image: "x".join(map(str, image.shape[:-1])),
        "size",
        "Give all images one size with Resize((height, width)) or a crop, or collate.Padded().",
    )
    require_alike(
        images, lambda image: image.shape[-1], "channel count", "Decode() them to one mode."
    )
    require_alike(images, lambda image: image.dtype, "dtype", "ToFloat() makes all float32.")


def _rendered_into(images: list[Pixels], layout: str) -> np.ndarray | None:
    """The batch in which those images that have a slot lie already, each in its own row."""
    places = {
        (image.slot.stack, image.slot.row - n) for n, image in enumerate(images) if image.slot
    }
    if len(places) != 1:
        return None
    ((stack, shift),) = places
    return stack.array if (shift, len(stack), stack.layout) == (0, len(images), layout) else None


def _is_interleaved_rgb(view: np.ndarray) -> bool:
    """A CHW view of HWC memory, as Pillow and video decoders leave it."""
    is_rgb = view.ndim == 3 and len(view) == 3 and view.dtype == np.uint8
    return is_rgb and view.strides[::2] == (1, 3) and view.size > 0


def _copy_image(view: np.ndarray, out: np.ndarray) -> None:
    if native.IS_BUILT and _is_interleaved_rgb(view):
        pixels, target = view.transpose(1, 2, 0), out.transpose(1, 2, 0)
        native.kernels().render([native.task(pixels, Frame.whole(pixels.shape[:2]), target)])
    elif view.strides[2] < 0 and view.itemsize == 1 and view.shape[2] % 8 == 0:
        # NumPy reads bytes backwards slowly. Mirroring words, and swapping their bytes, is quick.
        forwards = np.ascontiguousarray(view[:, :, ::-1])
        np.copyto(out.view("<u8"), forwards.view(">u8")[:, :, ::-1])
    else:
        np.copyto(out, view)


def as_pixels(value: object) -> Pixels:
    if isinstance(value, Pixels):
        return value
    origin = LazyImage.of(value).origin
    assert isinstance(origin, np.ndarray)
    return Pixels(origin)


def numeric(value: Any) -> Any:
    """The value as an array, or as a tensor if NumPy lacks its dtype. `None` if it is no number."""
    if isinstance(value, Pixels) or schema.is_pillow_image(value):
        return as_pixels(value).chw()
    if schema.is_tensor(value):
        try:
            return value.numpy(force=True)
        except TypeError:
            return value
    if isinstance(value, (*_NUMBERS, list, np.ndarray)):
        try:
            array = exact.as_array(value)
        except ValueError:
            return None
        return array if array.dtype.kind in "biufc" else None
    return None


def as_arrays(values: Sequence[Any]) -> list[np.ndarray]:
    """Sequences or images as arrays of one dtype. A null is an empty sequence."""
    values = [[] if value is None else value for value in values]
    arrays = _each_numeric(values)
    for item, array in enumerate(arrays):
        if not isinstance(array, np.ndarray) or not array.ndim:
            fixes = {
                schema.BYTES: "Decode() it",
                schema.TEXT: "Lookup() turns strings into numbers",
            }
            first = values[item][0] if isinstance(values[item], list) else values[item]
            fix = fixes.get(schema.kind_of(first), "collate.List() takes anything")  # type: ignore[arg-type]
            raise Mismatch(item, f"is {values[item]!r:.60}, not an array of numbers. {fix}.")
    arrays = _in_one_dtype(arrays, values)
    rest = next((array.shape[1:] for array in arrays if array.shape != (0,)), ())
    return [array.reshape(0, *rest) if array.shape == (0,) else array for array in arrays]


def typed_empties(values: Sequence[Any], kind: schema.Leaf | None) -> Sequence[Any]:
    """An empty list says nothing about its type, so the schema decides, if that knows."""
    if not isinstance(kind, schema.Array) or kind.shape in ((), (0,)) or kind.dtype == "bfloat16":
        return values
    return [np.empty(0, kind.dtype) if is_empty_list(value) else value for value in values]


def is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def as_jagged(arrays: list[np.ndarray]) -> Jagged:
    require_alike(
        arrays,
        lambda array: array.shape[1:],
        "rows of shape",
        "Only the first axis may differ, except with collate.List() or collate.Padded(dims=...).",
    )
    return Jagged.of(np.concatenate(arrays), [len(array) for array in arrays])


def _each_numeric(values: Sequence[object]) -> list[Any]:
    arrays = []
    for item, value in enumerate(values):
        if _holds_nulls(value):
            raise Mismatch(item, f"is {value!r:.60}, with nulls among integers. {_NULLS}")
        try:
            arrays.append(numeric(value))
        except exact.Rounded as error:
            raise Mismatch(item, f"has floats or nulls too, and {error}. {_ROUNDED}") from None
    return arrays


def _holds_nulls(value: object) -> bool:
    if not isinstance(value, list) or isinstance(value, WithNulls):
        return isinstance(value, WithNulls)
    return bool(value) and isinstance(value[0], list | np.ndarray) and any(map(_holds_nulls, value))


def _in_one_dtype(arrays: list[np.ndarray], values: Sequence[object]) -> list[np.ndarray]:
    # An empty list says nothing about its type, so its neighbours decide.
    typed = [
        a for a, value in zip(arrays, values, strict=True) if a.size or not isinstance(value, list)
    ]
    dtype = exact.common_dtype(typed) if typed else np.dtype(np.int64)
    alike = []
    for item, array in enumerate(arrays):
        try:
            alike.append(array if array.dtype == dtype else exact.astype(array, dtype))
        except exact.Rounded as error:
            raise Mismatch(item, f"is beside floats or nulls, and {error}. {_ROUNDED}") from None
    return alike


def nulls_as_nan(column: PerSample, is_numeric: bool) -> PerSample:
    """For text, which has no types. `is_numeric` decides where a batch holds only nulls."""

    def filled(values: list[Any], is_numeric: bool) -> list[Any]:
        kinds = set(map(type, values))
        if list in kinds:
            return [filled(each, is_numeric) if type(each) is list else each for each in values]
        others = kinds - {type(None)}
        are_numbers = all(issubclass(kind, _NUMBERS) for kind in others) if others else is_numeric
        if others == kinds or not are_numbers:
            return values
        return [math.nan if value is None else value for value in values]

    return PerSample(filled(column.values, is_numeric))


def integers_as_floats(column: Any) -> Any:
    if isinstance(column, PerSample | Jagged):
        return replace(column, values=exact.as_floats(column.values))
    return exact.as_floats(column)


def widen_integers(column: np.ndarray) -> np.ndarray:
    """Integer scalars become int64, as losses and embeddings expect. uint64 would not fit."""
    if column.ndim == 1 and column.dtype.kind in "iu" and column.dtype != np.uint64:
        return column.astype(np.int64, copy=False)
    return column
