import math
from collections.abc import Iterator, Sequence

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError, DataError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.padding import fill_for, padding_op
from raydl.transforms.internal.sharing import Shared


class CenterCrop(GeometricTransform):
    """Keep the middle of the image. One that is too small is padded with zeros.

    Example:
        transform = [T.Decode(), T.Resize(256), T.CenterCrop(224)]
    """

    def __init__(self, size: int | Sequence[int], *, field: FieldNames = "image") -> None:
        super().__init__(field)
        self.size = options.size("size", size)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        top = _centred_start(image.size[0], self.size[0])
        left = _centred_start(image.size[1], self.size[1])
        return _crop_with_zeros(image, top, left, *self.size)


class RandomCrop(GeometricTransform):
    """Keep a window of `size` at a random place, after any padding.

    Example:
        transform = [T.Decode(), T.RandomCrop(32, padding=4)]
    """

    _random = "draws"

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.size = options.size("size", size)
        self.padding = options.padding(0 if padding is None else padding)
        self.pad_if_needed = arguments.flag("pad_if_needed", pad_if_needed)
        self.fill = options.per_channel("fill", fill)
        self.padding_mode = arguments.choice("padding_mode", padding_mode, options.PADDING_MODES)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        left, top, right, bottom = self.padding
        spare_rows = top + image.size[0] + bottom - self.size[0]
        spare_columns = left + image.size[1] + right - self.size[1]
        if min(spare_rows, spare_columns) < 0 and not self.pad_if_needed:
            raise DataError(
                f"the image is {image.size[0]}x{image.size[1]}, too small for a crop of "
                f"{self.size[0]}x{self.size[1]}. Resize it first, or set pad_if_needed=True"
            )
        # What is missing goes on both sides, which leaves that much room to choose from.
        rows = max(-spare_rows, 0)
        columns = max(-spare_columns, 0)
        sides = (left + columns, top + rows, right + columns, bottom + rows)
        if any(sides):
            yield padding_op(image, sides, self.padding_mode, self.fill)
        crop_top = draws.below(abs(spare_rows) + 1)
        crop_left = draws.below(abs(spare_columns) + 1)
        yield ops.Crop(crop_top, crop_left, *self.size)


class RandomResizedCrop(GeometricTransform):
    """Keep a window of random area (`scale`) and aspect (`ratio`), and resize it to `size`.

    Example:
        transform = [T.Decode(), T.RandomResizedCrop(224, scale=(0.35, 1.0))]
    """

    _random = "draws"

    def __init__(
        self,
        size: int | Sequence[int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: object = "bilinear",
        antialias: bool | None = True,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.size = options.size("size", size)
        self.scale = arguments.interval("scale", scale, low=0)
        self.ratio = arguments.interval("ratio", ratio, low=0)
        if not self.ratio[0]:
            raise ArgumentError(f"ratio must be above 0, not {ratio}.")
        self.interpolation = options.interpolation(interpolation)
        self.antialias = options.antialias(antialias, self.interpolation)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield self._choose(*image.size, draws)
        yield ops.Resize(*self.size, self.interpolation, self.antialias)

    def _choose(self, height: int, width: int, draws: Draws) -> ops.Crop:
        for _ in range(10):
            area = height * width * draws.uniform(*self.scale)
            aspect = draws.log_uniform(*self.ratio)
            rows = round(math.sqrt(area / aspect))
            columns = round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                top = draws.below(height - rows + 1)
                left = draws.below(width - columns + 1)
                return ops.Crop(top, left, rows, columns)
        # Nothing fitted: take the largest central window of an allowed aspect.
        rows = max(min(height, round(width / self.ratio[0])), 1)
        columns = max(min(width, round(height * self.ratio[1])), 1)
        return ops.Crop((height - rows) // 2, (width - columns) // 2, rows, columns)


class Crop(GeometricTransform):
    """Keep a fixed window. Where it reaches outside the image, it holds zeros.

    Example:
        T.Crop(top=140, left=0, height=256, width=704)
    """

    def __init__(
        self, top: int, left: int, height: int, width: int, *, field: FieldNames = "image"
    ) -> None:
        super().__init__(field)
        self.top = arguments.integer("top", top, None)
        self.left = arguments.integer("left", left, None)
        self.height = arguments.integer("height", height, 1)
        self.width = arguments.integer("width", width, 1)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        return _crop_with_zeros(image, self.top, self.left, self.height, self.width)


def _centred_start(side: int, wanted: int) -> int:
    """Returns where a central window starts, rounded as torchvision does. It may be negative."""
    if side >= wanted:
        return round((side - wanted) / 2)
    return -((wanted - side) // 2)


def _crop_with_zeros(
    image: LazyImage, top: int, left: int, height: int, width: int
) -> Iterator[ops.Op]:
    """Crops to a window that may reach outside the image, where it finds zeros."""
    beyond = (-left, -top, left + width - image.size[1], top + height - image.size[0])
    if max(beyond) > 0:
        left_pad, top_pad, right_pad, bottom_pad = (max(side, 0) for side in beyond)
        yield padding_op(image, (left_pad, top_pad, right_pad, bottom_pad))
    yield ops.Crop(max(top, 0), max(left, 0), height, width)
