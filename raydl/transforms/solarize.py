from raydl.core import arguments, schema
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames
from raydl.transforms.internal.colour import ToneChange
from raydl.transforms.internal.sharing import Shared


class RandomSolarize(ToneChange):
    """Invert the levels from `threshold` up, which is at most 255 for uint8 and 1 for floats.

    Example:
        T.RandomSolarize(128, p=0.2)
    """

    def __init__(
        self,
        threshold: float,
        p: float = 0.5,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        self.threshold = arguments.number("threshold", threshold)
        super().__init__(p, field=field, shared=shared)

    def _kind(self, before: schema.Image) -> schema.Image:
        if self.threshold > ops.white(before.dtype):
            raise ArgumentError(f"threshold={self.threshold} is above white in {before}.")
        return super()._kind(before)

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Curve("solarize", self.threshold)
