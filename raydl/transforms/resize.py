from collections.abc import Iterator, Sequence

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import Field, GeometricTransform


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
        field: Field = "image",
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
        size = self._sides if self._sides and self._exact else self._keeping_aspect(*image.size)
        yield ops.Resize(*size, self.interpolation, self.antialias)

    def _keeping_aspect(self, height: int, width: int) -> ops.Size:
        short, long = sorted((height, width))
        if self._sides:
            short, long = self._sides[0], int(self._sides[0] * long / short)
        if self.max_size and (long > self.max_size or not self._sides):
            short, long = max(int(self.max_size * short / long), 1), self.max_size
        return (long, short) if width <= height else (short, long)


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
        field: Field = "image",
        shared: bool = True,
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


class ScaleJitter(GeometricTransform):
    """Fit the image into `target_size`, times a factor from `scale_range`.

    As in torchvision, `target_size` is (width, height).

    Example:
        [T.Decode(), T.ScaleJitter((1024, 1024)), T.RandomCrop(1024, pad_if_needed=True)]
    """

    _random = "draws"

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: tuple[float, float] = (0.1, 2.0),
        interpolation: object = "bilinear",
        antialias: bool | None = True,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        super().__init__(field, shared)
        self.target_size = options.size("target_size", target_size)
        self.scale_range = arguments.interval("scale_range", scale_range, low=0)
        self.interpolation = options.interpolation(interpolation)
        self.antialias = options.antialias(antialias, self.interpolation)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        fit = min(self.target_size[1] / image.size[0], self.target_size[0] / image.size[1])
        scale = fit * draws.uniform(*self.scale_range)
        height, width = (max(int(side * scale), 1) for side in image.size)
        yield ops.Resize(height, width, self.interpolation, self.antialias)
