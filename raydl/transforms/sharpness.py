from raydl.core import arguments
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames
from raydl.transforms.internal.colour import ToneChange
from raydl.transforms.internal.sharing import Shared


class RandomAdjustSharpness(ToneChange):
    """Sharpen or blur. A `sharpness_factor` of 0 blurs a little, 1 changes nothing, 2 sharpens.

    Example:
        T.RandomAdjustSharpness(2)
    """

    def __init__(
        self,
        sharpness_factor: float,
        p: float = 0.5,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        self.sharpness_factor = arguments.number("sharpness_factor", sharpness_factor, 0)
        super().__init__(p, field=field, shared=shared)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Sharpen(self.sharpness_factor)
