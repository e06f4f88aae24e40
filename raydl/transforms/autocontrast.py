from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.internal.colour import ToneChange


class RandomAutocontrast(ToneChange):
    """Stretch each channel from black to white.

    Example:
        T.RandomAutocontrast(p=0.1)
    """

    def _op(self, image: LazyImage) -> ops.Op:
        return ops.Autocontrast()
