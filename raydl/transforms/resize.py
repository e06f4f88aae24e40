from collections.abc import Iterator, Sequence

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform


class Resize(GeometricTransform):
    """Resize to (height, width), or the shorter side to one number.

    `max_size` then caps the longer side. With `size=None` the longer side becomes `max_size`.

    Example:
        transform = [T.Decode(), T.Resize(256), T.CenterCrop(224)]
    """

    def __init__(
        self,
        size: int | Sequence[int] | None,
        interpolation: object = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
        *,
        field: FieldNames = "image",
    ) -> None:
        super().__init__(field)
        self.size = size
        self.interpolation = options.interpolation(interpolation)
        self.max_size = arguments.optional_integer("max_size", max_size, 1)
        self.antialias = options.antialias(antialias, self.interpolation)
        self._sides = None if size is None else options.size("size", size)
        self._exact = len(options.several(size)) == 2
        if self.max_size is None:
            if self._sides is None:
                raise ArgumentError("Resize needs a size or a max_size.")
        elif self._sides and (self._exact or self.max_size <= self._sides[0]):
            raise ArgumentError(
                f"max_size={max_size} needs a smaller, single number as size, not {size!r}."
            )

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Resize(*self._output_size(*image.size), self.interpolation, self.antialias)

    def _output_size(self, height: int, width: int) -> ops.Size:
        if self._sides and self._exact:
            return self._sides
        short, long = sorted((height, width))
        if self._sides:
            long = int(self._sides[0] * long / short)
            short = self._sides[0]
        if self.max_size and (long > self.max_size or not self._sides):
            short = max(int(self.max_size * short / long), 1)
            long = self.max_size
        if width <= height:
            return long, short
        return short, long
