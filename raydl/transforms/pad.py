from collections.abc import Iterator, Sequence

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError, DataError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import Field, GeometricTransform


class _Padding(GeometricTransform):
    def __init__(self, fill: float | Sequence[float], padding_mode: str, field: Field) -> None:
        super().__init__(field)
        self.fill = options.per_channel("fill", fill)
        self.padding_mode = arguments.choice("padding_mode", padding_mode, options.PADDING_MODES)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before


class Pad(_Padding):
    """Pad all sides by one number, by (left and right, top and bottom), or by four numbers.

    `padding_mode` is "constant", "edge", "reflect" or "symmetric".

    Example:
        T.Pad((left, top, right, bottom), fill=114)
    """

    def __init__(
        self,
        padding: int | Sequence[int],
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
        *,
        field: Field = "image",
    ) -> None:
        self.padding = options.padding(padding)
        super().__init__(fill, padding_mode, field)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield padded(image, self.padding, self.padding_mode, self.fill)


class PadToMultiple(_Padding):
    """Pad the bottom and the right until height and width are multiples of a number, or of two.

    Example:
        [T.Decode(), T.Resize(800, max_size=1333), T.PadToMultiple(32)]
    """

    def __init__(
        self,
        multiple: int | Sequence[int],
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
        *,
        field: Field = "image",
    ) -> None:
        self.multiple = options.size("multiple", multiple)
        super().__init__(fill, padding_mode, field)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        bottom, right = (-side % step for side, step in zip(image.size, self.multiple, strict=True))
        yield padded(image, (0, 0, right, bottom), self.padding_mode, self.fill)


class RandomZoomOut(GeometricTransform):
    """With probability `p`, put the image somewhere on a canvas `side_range` times as large.

    Example:
        T.RandomZoomOut(fill=(123, 117, 104), side_range=(1, 4))
    """

    _random = "draws"

    def __init__(
        self,
        fill: float | Sequence[float] = 0,
        side_range: Sequence[float] = (1.0, 4.0),
        p: float = 0.5,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        super().__init__(field, shared)
        self.fill = options.per_channel("fill", fill)
        self.side_range = arguments.interval("side_range", side_range, low=1)
        self.p = arguments.number("p", p, 0, 1)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        if draws.chance(self.p):
            zoom = draws.uniform(*self.side_range)
            rows, columns = (int(side * zoom) - side for side in image.size)
            left, top = draws.below(columns), draws.below(rows)
            yield padded(image, (left, top, columns - left, rows - top), fill=self.fill)


def padded(
    image: LazyImage,
    sides: tuple[int, int, int, int],
    mode: str = "constant",
    fill: tuple[float, ...] = (0,),
) -> ops.Pad:
    """The operation that pads an image on its left, top, right and bottom."""
    left, top, right, bottom = sides
    height, width = image.size
    if mode in ("reflect", "symmetric"):
        skipped = mode == "reflect"
        if max(top, bottom) > height - skipped or max(left, right) > width - skipped:
            raise DataError(f"a {height}x{width} image is too small for {mode} padding of {sides}")
    return ops.Pad(*sides, mode, fill_for(image.kind, fill))


def fill_for(kind: schema.Image, fill: tuple[float, ...]) -> tuple[float, ...]:
    white = ops.white(kind.dtype)
    if kind.dtype != "float32" and not all(0 <= value <= white for value in fill):
        raise ArgumentError(
            f"fill must lie between 0 and {white} for a {kind.dtype} image, not {fill}."
        )
    return options.for_channels("fill", fill, kind.channels)
