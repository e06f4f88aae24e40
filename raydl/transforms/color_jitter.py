from collections.abc import Iterator, Sequence

from raydl.core import schema
from raydl.core.randomness import Draws
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, ImageTransform
from raydl.transforms.internal.colour import luma_of, require_grey_or_colour
from raydl.transforms.internal.sharing import Shared

Range = float | Sequence[float] | None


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
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.brightness = options.around("brightness", brightness or 0, center=1, low=0)
        self.contrast = options.around("contrast", contrast or 0, center=1, low=0)
        self.saturation = options.around("saturation", saturation or 0, center=1, low=0)
        self.hue = options.around("hue", hue or 0, low=-0.5, high=0.5)

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        luma = luma_of(image)
        in_colour = image.kind.channels == 3
        is_uint8 = image.kind.dtype == "uint8"
        # A change that does nothing still takes its draws and its place in the order, as `None`.
        changes: list[ops.Op | None] = []
        blends = {"black": self.brightness, "mean": self.contrast, "grey": self.saturation}
        for towards, limits in blends.items():
            blend = ops.Blend(towards, draws.uniform(*limits), luma, is_uint8)
            has_effect = limits != (1, 1) and (in_colour or towards != "grey")
            changes.append(blend if has_effect else None)
        shift = draws.uniform(*self.hue)
        if image.origin_mode == "BGR":  # Swapping red and blue mirrors the colour wheel.
            shift = -shift
        has_effect = self.hue != (0, 0) and in_colour
        changes.append(ops.Hue(shift, is_uint8) if has_effect else None)
        while changes:
            if change := changes.pop(draws.below(len(changes))):
                yield change
