"""What the transforms that change colours share."""

from abc import abstractmethod
from collections.abc import Iterator

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, ImageTransform
from raydl.transforms.internal.sharing import Shared

_LUMA = (0.2989, 0.587, 0.114)


def luma_of(image: LazyImage) -> tuple[float, ...]:
    """Returns the weight of each channel in the image's brightness."""
    if image.kind.channels == 1:
        return (1.0,)
    return _LUMA[::-1] if image.origin_mode == "BGR" else _LUMA


def require_grey_or_colour(kind: schema.Image) -> None:
    if kind.channels not in (1, 3):
        raise ArgumentError(f"it has {kind.channels} channels, but this step takes 1 or 3.")


class ToneChange(ImageTransform):
    """Records one operation on a grey or colour image, with probability `p`."""

    _random = "draws"

    def __init__(
        self, p: float = 0.5, *, field: FieldNames = "image", shared: Shared = True
    ) -> None:
        super().__init__(field, shared)
        self.p = arguments.number("p", p, 0, 1)

    @abstractmethod
    def _op(self, image: LazyImage) -> ops.Op: ...

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        if draws.chance(self.p):
            yield self._op(image)
