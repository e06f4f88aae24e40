from collections.abc import Iterator, Sequence

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import Field, ImageTransform

Range = float | Sequence[float] | None
_LUMA = (0.2989, 0.587, 0.114)


class ColorJitter(ImageTransform):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is a range of factors, or a number for 1 ± that. `hue` is a shift, within ±0.5.

    Example:
        T.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.2, hue=0.1)
    """

    _random = "draws"

    def __init__(
        self,
        brightness: Range = None,
        contrast: Range = None,
        saturation: Range = None,
        hue: Range = None,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        super().__init__(field, shared)
        self.brightness = options.around("brightness", brightness or 0, 1, low=0)
        self.contrast = options.around("contrast", contrast or 0, 1, low=0)
        self.saturation = options.around("saturation", saturation or 0, 1, low=0)
        self.hue = options.around("hue", hue or 0, 0, -0.5, 0.5)

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        luma, in_colour = luma_of(image), image.kind.channels == 3
        is_uint8 = image.kind.dtype == "uint8"
        blends = {"black": self.brightness, "mean": self.contrast, "grey": self.saturation}
        changes: list[ops.Op | None] = []
        for towards, limits in blends.items():
            blend = ops.Blend(towards, draws.uniform(*limits), luma, is_uint8)
            changes.append(blend if limits != (1, 1) and (in_colour or towards != "grey") else None)
        # Swapping red and blue mirrors the colour wheel.
        shift = draws.uniform(*self.hue) * (-1 if image.origin_mode == "BGR" else 1)
        changes.append(ops.Hue(shift, is_uint8) if self.hue != (0, 0) and in_colour else None)
        while changes:
            if change := changes.pop(draws.below(len(changes))):
                yield change


class Grayscale(ImageTransform):
    """Keep only the brightness, in one channel or in three equal ones.

    Example:
        T.Grayscale(num_output_channels=3)
    """

    def __init__(self, num_output_channels: int = 1, *, field: Field = "image") -> None:
        super().__init__(field)
        self.num_output_channels = arguments.choice(
            "num_output_channels", num_output_channels, (1, 3)
        )

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        return schema.Image(self.num_output_channels, before.dtype)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Grey(luma_of(image), self.num_output_channels, image.kind.dtype == "uint8")


def luma_of(image: LazyImage) -> tuple[float, ...]:
    if image.kind.channels == 1:
        return (1.0,)
    return _LUMA[::-1] if image.origin_mode == "BGR" else _LUMA


def require_grey_or_colour(kind: schema.Image) -> None:
    if kind.channels not in (1, 3):
        raise ArgumentError(f"it has {kind.channels} channels, but this step takes 1 or 3.")
