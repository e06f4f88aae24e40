import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydl.core import arguments, schema
from raydl.core.randomness import Draws, uniforms
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, ImageTransform
from raydl.transforms.internal.padding import fill_for
from raydl.transforms.internal.sharing import Shared

_ATTEMPTS = 10  # To draw a rectangle that fits.


class RandomErasing(ImageTransform):
    """With probability `p`, cover a rectangle of random area (`scale`) and aspect (`ratio`).

    `value` is a number, one a channel, or "random": normal noise, or uniform for uint8.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.Normalize(mean, std), T.RandomErasing(0.25)]
    """

    _random = "draws"

    def __init__(
        self,
        p: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.33),
        ratio: tuple[float, float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,  # torchvision's; it changes nothing here.
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.p = arguments.number("p", p, 0, 1)
        self.scale = arguments.interval("scale", scale, 0, 1)
        self.ratio = arguments.interval("ratio", ratio, low=1e-6)
        is_noise = isinstance(value, str) and value == "random"
        self.value = None if is_noise else options.per_channel("value", value)

    def _kind(self, before: schema.Image) -> schema.Image:
        if self.value:
            fill_for(before, self.value)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        if not draws.chance(self.p):
            return
        height, width = image.size
        for _ in range(_ATTEMPTS):
            area = height * width * draws.uniform(*self.scale)
            aspect = draws.log_uniform(*self.ratio)
            rows = round(math.sqrt(area * aspect))
            columns = round(math.sqrt(area / aspect))
            if 0 < rows < height and 0 < columns < width:
                top = draws.below(height - rows + 1)
                left = draws.below(width - columns + 1)
                patch = self._patch((rows, columns, image.kind.channels), image.kind, draws)
                yield ops.Cover(ops.Crop(top, left, rows, columns), patch)
                return

    def _patch(self, shape: tuple[int, int, int], kind: schema.Image, draws: Draws) -> np.ndarray:
        if self.value:
            return np.broadcast_to(np.full(shape[1:], self.value, kind.dtype), shape)
        numbers = uniforms(draws.below(1 << 53), np.arange(2 * math.prod(shape)))
        first, second = numbers.reshape(2, *shape)
        if kind.dtype != "float32":
            return (first * (ops.white(kind.dtype) + 1)).astype(kind.dtype)
        # The Box-Muller transform makes a normal number of two uniform ones.
        return (np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)).astype(np.float32)
