"""Changes of tone that happen with probability `p`."""

import math
from abc import abstractmethod
from collections.abc import Iterator

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import Field, ImageTransform
from raydl.transforms.colour import luma_of, require_grey_or_colour


class _Sometimes(ImageTransform):
    _random = "draws"

    def __init__(self, p: float = 0.5, *, field: Field = "image", shared: bool = True) -> None:
        super().__init__(field, shared)
        self.p = arguments.number("p", p, 0, 1)

    @abstractmethod
    def _op(self, image: LazyImage) -> ops.Op: ...

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        if draws.chance(self.p):
            yield self._op(image)


class RandomGrayscale(_Sometimes):
    """Keep only the brightness, in as many channels as before.

    Example:
        T.RandomGrayscale(p=0.2)
    """

    def __init__(self, p: float = 0.1, *, field: Field = "image", shared: bool = True) -> None:
        super().__init__(p, field=field, shared=shared)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Grey(luma_of(image), image.kind.channels, image.kind.dtype == "uint8")


class RandomInvert(_Sometimes):
    """Make a negative.

    Example:
        T.RandomInvert(p=0.1)
    """

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Curve("solarize", -math.inf)


class RandomSolarize(_Sometimes):
    """Invert the levels from `threshold` up, which is at most 255 for uint8 and 1 for floats.

    Example:
        T.RandomSolarize(128, p=0.2)
    """

    def __init__(
        self, threshold: float, p: float = 0.5, *, field: Field = "image", shared: bool = True
    ) -> None:
        self.threshold = arguments.number("threshold", threshold)
        super().__init__(p, field=field, shared=shared)

    def _kind(self, before: schema.Image) -> schema.Image:
        if self.threshold > ops.white(before.dtype):
            raise ArgumentError(f"threshold={self.threshold} is above white in {before}.")
        return super()._kind(before)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Curve("solarize", self.threshold)


class RandomPosterize(_Sometimes):
    """Keep only the highest `bits` of each level.

    Example:
        T.RandomPosterize(bits=4)
    """

    def __init__(
        self, bits: int, p: float = 0.5, *, field: Field = "image", shared: bool = True
    ) -> None:
        self.bits = arguments.choice("bits", arguments.integer("bits", bits), range(9))
        super().__init__(p, field=field, shared=shared)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Curve("posterize", self.bits)


class RandomEqualize(_Sometimes):
    """Flatten the histogram of each channel.

    Example:
        T.RandomEqualize(p=0.1)
    """

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Equalize()


class RandomAutocontrast(_Sometimes):
    """Stretch each channel from black to white.

    Example:
        T.RandomAutocontrast(p=0.1)
    """

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Autocontrast()


class RandomAdjustSharpness(_Sometimes):
    """A `sharpness_factor` of 0 blurs a little, 1 changes nothing, and 2 sharpens.

    Example:
        T.RandomAdjustSharpness(2)
    """

    def __init__(
        self,
        sharpness_factor: float,
        p: float = 0.5,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        self.sharpness_factor = arguments.number("sharpness_factor", sharpness_factor, 0)
        super().__init__(p, field=field, shared=shared)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Sharpen(self.sharpness_factor)
