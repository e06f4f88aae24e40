from collections.abc import Iterator

from raydl import arguments
from raydl.randomness import Draws
from raydl.transforms.base import Field, ImageTransform
from raydl.transforms.pixels import ops
from raydl.transforms.pixels.picture import Picture


class _RandomFlip(ImageTransform):
    _random = True

    def __init__(self, p: float = 0.5, *, field: Field = "image", shared: bool = True) -> None:
        super().__init__(field, shared)
        self.p = arguments.number("p", p, 0, 1)


class RandomHorizontalFlip(_RandomFlip):
    """Swap left and right, with probability `p`.

    Example:
        transform = [T.Decode(), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
    """

    def _ops(self, picture: Picture, draws: Draws) -> Iterator[ops.Op]:
        yield ops.Flip(horizontal=draws.chance(self.p), vertical=False)
