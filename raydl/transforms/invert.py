import math

from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.internal.colour import ToneChange


class RandomInvert(ToneChange):
    """Make a negative.

    Example:
        T.RandomInvert(p=0.1)
    """

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Curve("solarize", -math.inf)
