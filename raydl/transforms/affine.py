import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import Field, GeometricTransform
from raydl.transforms.pad import fill_for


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
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        super().__init__(field, shared)
        self.degrees = options.around("degrees", degrees)
        self.translate = _pair("translate", (0, 0) if translate is None else translate, 0, 1)
        self.scale = arguments.interval("scale", (1, 1) if scale is None else scale, low=1e-6)
        shears = options.several(0 if shear is None else shear)
        along_x, along_y = (shears[:2], shears[2:]) if len(shears) == 4 else (shear or 0, 0)
        self.shear = (options.around("shear", along_x), options.around("shear", along_y))
        self.interpolation = options.interpolation(interpolation, ("nearest", "bilinear"))
        self.fill = options.per_channel("fill", fill)
        self.center = None if center is None else _pair("center", center)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        sides = image.size[::-1]
        angle = math.radians(draws.uniform(*self.degrees))
        shift = [
            round(draws.uniform(-n * t, n * t)) for n, t in zip(sides, self.translate, strict=True)
        ]
        scale = draws.uniform(*self.scale)
        lean_x, lean_y = (-math.tan(math.radians(draws.uniform(*limits))) for limits in self.shear)

        turn = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        linear = scale * turn @ np.array([[1, 0], [lean_y, 1]]) @ np.array([[1, lean_x], [0, 1]])
        center = np.array(self.center or [side / 2 for side in sides])
        matrix = np.eye(3)
        matrix[:2, :2], matrix[:2, 2] = linear, center + shift - linear @ center
        yield ops.Affine(matrix, self.interpolation, fill_for(image.kind, self.fill))


class RandomRotation(GeometricTransform):
    """Turn counter-clockwise by an angle from `degrees`: a range, or a number for ± that.

    With `expand`, the image grows to hold all of the turned one.

    Example:
        T.RandomRotation(15, interpolation="bilinear", expand=True)
    """

    _random = "draws"

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: object = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: float | Sequence[float] = 0,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        super().__init__(field, shared)
        self.degrees = options.around("degrees", degrees)
        self.interpolation = options.interpolation(interpolation, ("nearest", "bilinear"))
        self.expand = arguments.flag("expand", expand)
        self.center = None if center is None else _pair("center", center)
        self.fill = options.per_channel("fill", fill)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        sides, size = np.array(image.size[::-1]), None
        center = sides / 2 if self.center is None or self.expand else self.center
        matrix = rotation(draws.uniform(*self.degrees), center)
        if self.expand:  # To whole pixels on either side, but not for a rounding error.
            reach = (np.abs(matrix[:2, :2]) @ sides / 2 * np.array([[-1], [1]]) + sides / 2).round(
                4
            )
            grown = np.ceil(reach[1]) - np.floor(reach[0])
            is_quarter_turn = np.allclose(np.abs(matrix[0, 1]), 1)
            grown = sides[::-1] if is_quarter_turn else grown
            matrix[:2, 2] += (grown - sides) / 2
            size = int(grown[1]), int(grown[0])
        yield ops.Affine(matrix, self.interpolation, fill_for(image.kind, self.fill), size)


def rotation(degrees: float, center: Sequence[float] | np.ndarray) -> np.ndarray:
    """Counter-clockwise as it is seen, with y pointing down."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = center - matrix[:2, :2] @ center
    return matrix


def _pair(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> tuple[float, ...]:
    if len(options.several(value)) != 2:
        raise ArgumentError(f"{name} must be a pair (x, y), not {value!r}.")
    return tuple(arguments.number(name, each, low, high) for each in options.several(value))
