from raydl.core import arguments
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames
from raydl.transforms.internal.colour import ToneChange
from raydl.transforms.internal.sharing import Shared


class RandomPosterize(ToneChange):
    """Keep only the highest `bits` of each level.

    Example:
        T.RandomPosterize(bits=4)
    """

    def __init__(
        self, bits: int, p: float = 0.5, *, field: FieldNames = "image", shared: Shared = True
    ) -> None:
        self.bits = arguments.choice("bits", arguments.integer("bits", bits), range(9))
        super().__init__(p, field=field, shared=shared)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Curve("posterize", self.bits)
