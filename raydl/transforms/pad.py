from collections.abc import Iterator, Sequence

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.padding import fill_for, padding_op


class _Padding(GeometricTransform):
    def __init__(self, fill: float | Sequence[float], padding_mode: str, field: FieldNames) -> None:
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
        field: FieldNames = "image",
    ) -> None:
        self.padding = options.padding(padding)
        super().__init__(fill, padding_mode, field)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield padding_op(image, self.padding, self.padding_mode, self.fill)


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
        field: FieldNames = "image",
    ) -> None:
        self.multiple = options.size("multiple", multiple)
        super().__init__(fill, padding_mode, field)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        bottom = -image.size[0] % self.multiple[0]
        right = -image.size[1] % self.multiple[1]
        yield padding_op(image, (0, 0, right, bottom), self.padding_mode, self.fill)
