from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.internal.colour import ToneChange


class RandomEqualize(ToneChange):
    """Flatten the histogram of each channel.

    Example:
        T.RandomEqualize(p=0.1)
    """

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Equalize()
