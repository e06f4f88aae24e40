import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.padding import fill_for
from raydl.transforms.internal.sharing import Shared


class RandomAffine(GeometricTransform):
    """Shear, scale and turn about `center`, then shift, keeping the image's size.

    `degrees` and `shear` are ranges, or a number for ± that. `translate` is the largest shift in
    x and y, as shares of the width and height.

    Example:
        T.RandomAffine(5, translate=(0.1, 0.1), scale=(0.9, 1.1), interpolation="bilinear")
    """

    _random = "draws"

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: object = "nearest",
        fill: float | Sequence[float] = 0,
        center: Sequence[float] | None = None,
        *,
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.degrees = options.around("degrees", degrees)
        if translate is None:
            translate = (0, 0)
        if scale is None:
            scale = (1, 1)
        self.translate = options.x_and_y("translate", translate, low=0, high=1)
        self.scale = arguments.interval("scale", scale, low=1e-6)
        self.shear = _shear_ranges(shear)
        self.interpolation = options.interpolation(interpolation, ("nearest", "bilinear"))
        self.fill = options.per_channel("fill", fill)
        self.center = None if center is None else options.x_and_y("center", center)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        height, width = image.size
        angle = math.radians(draws.uniform(*self.degrees))
        most_x = width * self.translate[0]
        most_y = height * self.translate[1]
        shift = [round(draws.uniform(-most_x, most_x)), round(draws.uniform(-most_y, most_y))]
        scale = draws.uniform(*self.scale)
        lean_x = -math.tan(math.radians(draws.uniform(*self.shear[0])))
        lean_y = -math.tan(math.radians(draws.uniform(*self.shear[1])))

        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = scale * turn @ np.array([[1, 0], [lean_y, 1]]) @ np.array([[1, lean_x], [0, 1]])
        center = np.array(self.center or [width / 2, height / 2])
        matrix = np.eye(3)
        matrix[:2, :2] = linear
        matrix[:2, 2] = center + shift - linear @ center
        yield ops.Affine(matrix, self.interpolation, fill_for(image.kind, self.fill))


def _shear_ranges(shear: float | Sequence[float] | None) -> tuple[tuple[float, float], ...]:
    """Returns the ranges along x and along y. Only four numbers give one along y."""
    numbers = options.several(shear)
    if len(numbers) == 4:
        return options.around("shear", numbers[:2]), options.around("shear", numbers[2:])
    return options.around("shear", shear or 0), options.around("shear", 0)
