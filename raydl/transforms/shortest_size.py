from collections.abc import Iterator, Sequence

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.sharing import Shared


class RandomShortestSize(GeometricTransform):
    """Resize the shorter side to one of `min_size`, but the longer to no more than `max_size`.

    Example:
        T.RandomShortestSize(range(480, 801, 32), max_size=1333)
    """

    _random = "draws"

    def __init__(
        self,
        min_size: int | Sequence[int],
        max_size: int | None = None,
        interpolation: object = "bilinear",
        antialias: bool | None = True,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.min_size = [arguments.integer("min_size", n, 1) for n in options.several(min_size)]
        if not self.min_size:
            raise ArgumentError("min_size needs at least one size.")
        self.max_size = arguments.optional_integer("max_size", max_size, 1)
        self.interpolation = options.interpolation(interpolation)
        self.antialias = options.antialias(antialias, self.interpolation)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        scale = self.min_size[draws.below(len(self.min_size))] / min(image.size)
        if self.max_size:
            scale = min(scale, self.max_size / max(image.size))
        height, width = (max(int(side * scale), 1) for side in image.size)
        yield ops.Resize(height, width, self.interpolation, self.antialias)
