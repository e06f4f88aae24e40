from collections.abc import Iterator

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.sharing import Shared


class _RandomFlip(GeometricTransform):
    _random = "draws"

    def __init__(
        self, p: float = 0.5, *, field: FieldNames = "image", shared: Shared = True
    ) -> None:
        super().__init__(field, shared)
        self.p = arguments.number("p", p, 0, 1)


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right, with probability `p`.

    Example:
        transform = [T.Decode(), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    """

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Flip(horizontal=draws.chance(self.p), vertical=False)


class RandomVerticalFlip(_RandomFlip):
    """Swap top and bottom, with probability `p`.

    Example:
        transform = [T.Decode(), T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    """

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Flip(horizontal=False, vertical=draws.chance(self.p))
