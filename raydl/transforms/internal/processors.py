"""Says what a Transformers processor does to images, in plain values that any reader can use."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.levels import with_levels
from raydl.imaging.ops import Size
from raydl.transforms.resize import Resize
from raydl.transforms.resize_to_budget import ResizeToBudget

_PATCHED = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
_FIXED = ("LlavaProcessor",)


@dataclass(frozen=True)
class PatchedImages:
    """Qwen2-VL's way: an image keeps its shape, and is a sequence of patches."""

    token_id: int
    levels: ops.Levels
    resize: ResizeToBudget
    patch: int
    merge: int  # A square of so many patches a side becomes one token.
    frames: int  # A patch spans this many frames, so an image is repeated.

    @classmethod
    def of(cls, processor: Any) -> PatchedImages:
        settings = processor.image_processor
        resize = ResizeToBudget(
            max_pixels=settings.size["longest_edge"],
            multiple=settings.patch_size * settings.merge_size,
            min_pixels=settings.size["shortest_edge"],
            interpolation=settings.resample,
        )
        return cls(
            token_id=processor.image_token_id,
            levels=_levels_of(settings),
            resize=resize,
            patch=settings.patch_size,
            merge=settings.merge_size,
            frames=settings.temporal_patch_size,
        )

    @property
    def token_settings(self) -> list[object]:
        """All that decides an image's tokens."""
        return [self.token_id, self.resize.multiple, self.resize.min_pixels, self.resize.max_pixels]

    def count_tokens(self, size: Size) -> int:
        return math.prod(self.resize.output_size(*size)) // self.resize.multiple**2

    def operations(self, size: Size) -> Iterator[ops.Op]:
        yield ops.Resize(*self.resize.output_size(*size), self.resize.interpolation, True)

    def inputs(self, images: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Makes the model's arguments of uint8 HWC images, after their `operations`."""
        patch = self.patch
        merge = self.merge
        grids = [(1, image.shape[0] // patch, image.shape[1] // patch) for image in images]
        values = np.empty((sum(map(math.prod, grids)), 3 * self.frames * patch**2), np.float32)
        start = 0
        for image, (_, rows, columns) in zip(images, grids, strict=True):
            planes = with_levels(image, self.levels).transpose(2, 0, 1)
            split = planes.reshape(3, 1, rows // merge, merge, patch, -1, merge, patch)
            # By token, then by patch within it, and then by channel, frame and pixel.
            patches = split.transpose(2, 5, 3, 6, 0, 1, 4, 7)
            own = values[start : start + rows * columns]
            own.reshape(*patches.shape[:5], self.frames, patch, patch)[:] = patches
            start += len(own)
        return {"pixel_values": values, "image_grid_thw": np.array(grids, np.int64).reshape(-1, 3)}


@dataclass(frozen=True)
class FixedImages:
    """LLaVA's way: every image gets one size, and so one number of tokens."""

    token_id: int
    levels: ops.Levels
    square_fill: tuple[float, ...] | None  # If an image is first padded to a square.
    resize: Resize
    size: Size  # After a crop of the middle.
    tokens: int

    @classmethod
    def of(cls, processor: Any) -> FixedImages:
        settings = processor.image_processor
        if not processor.patch_size:
            raise ArgumentError(
                "The processor has no patch_size, so it cannot count an image's tokens. Set that, "
                "vision_feature_select_strategy and num_additional_image_tokens as the model has."
            )
        square_fill = None
        if getattr(settings, "do_pad", False) and hasattr(settings, "pad_to_square"):
            square_fill = tuple(int(mean * 255) for mean in settings.image_mean)
        short_side = settings.size.get("shortest_edge")
        resized = short_side or (settings.size["height"], settings.size["width"])
        if getattr(settings, "do_center_crop", False):
            size = (settings.crop_size["height"], settings.crop_size["width"])
        elif short_side and square_fill is None:
            raise ArgumentError("The processor neither crops nor pads, so its images don't stack.")
        else:
            size = options.size("size", resized)

        tokens = (size[0] // processor.patch_size) * (size[1] // processor.patch_size)
        tokens += processor.num_additional_image_tokens
        if processor.vision_feature_select_strategy == "default":
            tokens -= 1  # The model leaves out the class token.
        return cls(
            token_id=processor.image_token_id,
            levels=_levels_of(settings),
            square_fill=square_fill,
            resize=Resize(resized, settings.resample),
            size=size,
            tokens=tokens,
        )

    @property
    def token_settings(self) -> list[object]:
        """All that decides an image's tokens."""
        return [self.token_id, self.tokens]

    def count_tokens(self, size: Size) -> int:
        return self.tokens

    def operations(self, size: Size) -> Iterator[ops.Op]:
        if self.square_fill is not None and size[0] != size[1]:
            square = (max(size), max(size))
            yield _centred_in(square, size, self.square_fill)
            size = square
        size = self.resize._output_size(*size)  # noqa: SLF001
        yield ops.Resize(*size, self.resize.interpolation, True)
        padded = (max(size[0], self.size[0]), max(size[1], self.size[1]))
        if padded != size:
            yield _centred_in(padded, size, fill=(0, 0, 0))
        # Transformers rounds down here, where torchvision's CenterCrop rounds to even.
        yield ops.Crop((padded[0] - self.size[0]) // 2, (padded[1] - self.size[1]) // 2, *self.size)

    def inputs(self, images: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Makes the model's arguments of uint8 HWC images, after their `operations`."""
        values = np.empty((len(images), 3, *self.size), np.float32)
        for image, own in zip(images, values, strict=True):
            own[:] = with_levels(image, self.levels).transpose(2, 0, 1)
        return {"pixel_values": values}


ImageRecipe = PatchedImages | FixedImages


def recipe_of(processor: Any) -> ImageRecipe:
    """Reads a processor's settings. It refuses any kind of processor that it does not know."""
    names = {kind.__name__ for kind in type(processor).__mro__}
    if names.isdisjoint(_PATCHED + _FIXED):
        raise ArgumentError(
            f"raydl knows the processors {', '.join(_PATCHED + _FIXED)}, but not "
            f"{type(processor).__name__}. For text alone, pass its tokenizer. For images, call it "
            "yourself in a collate function."
        )
    import transformers

    if transformers.__version__.startswith("4."):  # There, results differ from the model's own.
        raise ArgumentError(
            f"Images among the text need Transformers 5, not {transformers.__version__}. Run: pip "
            "install --upgrade transformers"
        )
    if not processor.image_processor.do_resize:
        raise ArgumentError("The processor has do_resize=False, so the images' sizes are unknown.")
    if names.isdisjoint(_PATCHED):
        return FixedImages.of(processor)
    return PatchedImages.of(processor)


def _levels_of(settings: Any) -> ops.Levels:
    scale = settings.rescale_factor if settings.do_rescale else 1.0
    if not settings.do_normalize:
        return ops.Levels((scale,) * 3, (0.0,) * 3)
    mean = np.broadcast_to(settings.image_mean, 3)
    std = np.broadcast_to(settings.image_std, 3)
    return ops.Levels(gain=tuple((scale / std).tolist()), bias=tuple((-mean / std).tolist()))


def _centred_in(outer: Size, size: Size, fill: tuple[float, ...]) -> ops.Pad:
    rows = outer[0] - size[0]
    columns = outer[1] - size[1]
    left = columns // 2
    top = rows // 2
    return ops.Pad(left, top, columns - left, rows - top, "constant", fill)
