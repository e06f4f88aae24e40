from collections.abc import Iterator, Sequence

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.padding import fill_for, padding_op
from raydl.transforms.internal.sharing import Shared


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
        field: FieldNames = "image",
        shared: Shared = True,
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
            left = draws.below(columns)
            top = draws.below(rows)
            yield padding_op(image, (left, top, columns - left, rows - top), fill=self.fill)
