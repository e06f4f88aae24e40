from collections.abc import Iterator, Sequence

from raydl.core import arguments
from raydl.core.randomness import Draws
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.sharing import Shared


class ScaleJitter(GeometricTransform):
    """Fit the image into `target_size`, times a factor from `scale_range`.

    As in torchvision, `target_size` is (width, height).

    Example:
        [T.Decode(), T.ScaleJitter((1024, 1024)), T.RandomCrop(1024, pad_if_needed=True)]
    """

    _random = "draws"

    def __init__(
        self,
        target_size: int | Sequence[int],
        scale_range: tuple[float, float] = (0.1, 2.0),
        interpolation: object = "bilinear",
        antialias: bool | None = True,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.target_size = options.size("target_size", target_size)
        self.scale_range = arguments.interval("scale_range", scale_range, low=0)
        self.interpolation = options.interpolation(interpolation)
        self.antialias = options.antialias(antialias, self.interpolation)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        target_width, target_height = self.target_size
        fit = min(target_height / image.size[0], target_width / image.size[1])
        scale = fit * draws.uniform(*self.scale_range)
        height, width = (max(int(side * scale), 1) for side in image.size)
        yield ops.Resize(height, width, self.interpolation, self.antialias)
