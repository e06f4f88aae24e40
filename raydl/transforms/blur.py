from collections.abc import Iterator, Sequence

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, ImageTransform
from raydl.transforms.internal.sharing import Shared


class GaussianBlur(ImageTransform):
    """Blur with a `sigma` drawn from a range. `kernel_size` is odd: one number, or (x, y).

    Example:
        T.GaussianBlur(23, sigma=(0.1, 2.0))
    """

    _random = "draws"

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        sigma: float | Sequence[float] = (0.1, 2.0),
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.kernel_size = options.size("kernel_size", kernel_size)
        if not all(side % 2 for side in self.kernel_size):
            raise ArgumentError(f"kernel_size must be odd, not {kernel_size!r}.")
        limits = options.several(sigma)
        if len(limits) == 1:
            limits *= 2
        self.sigma = arguments.interval("sigma", limits, low=1e-6)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Blur(self.kernel_size[::-1], draws.uniform(*self.sigma))
