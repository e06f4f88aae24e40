"""The transforms that keep only the brightness."""

from collections.abc import Iterator

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, ImageTransform
from raydl.transforms.internal.colour import ToneChange, luma_of, require_grey_or_colour
from raydl.transforms.internal.sharing import Shared


class Grayscale(ImageTransform):
    """Keep only the brightness, in one channel or in three equal ones.

    Example:
        T.Grayscale(num_output_channels=3)
    """

    def __init__(self, num_output_channels: int = 1, *, field: FieldNames = "image") -> None:
        super().__init__(field)
        self.num_output_channels = arguments.choice(
            "num_output_channels", num_output_channels, (1, 3)
        )

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        return schema.Image(self.num_output_channels, before.dtype)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Grey(luma_of(image), self.num_output_channels, image.kind.dtype == "uint8")


class RandomGrayscale(ToneChange):
    """Keep only the brightness, in as many channels as before.

    Example:
        T.RandomGrayscale(p=0.2)
    """

    def __init__(
        self, p: float = 0.1, *, field: FieldNames = "image", shared: Shared = True
    ) -> None:
        super().__init__(p, field=field, shared=shared)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Grey(luma_of(image), image.kind.channels, image.kind.dtype == "uint8")
