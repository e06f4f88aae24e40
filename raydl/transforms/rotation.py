"""The transforms that turn an image by an angle, or by quarter turns."""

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
        field: FieldNames = "image",
        shared: Shared = True,
    ) -> None:
        super().__init__(field, shared)
        self.degrees = options.around("degrees", degrees)
        self.interpolation = options.interpolation(interpolation, ("nearest", "bilinear"))
        self.expand = arguments.flag("expand", expand)
        self.center = None if center is None else options.x_and_y("center", center)
        self.fill = options.per_channel("fill", fill)

    def _kind(self, before: schema.Image) -> schema.Image:
        fill_for(before, self.fill)
        return before

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        sides = np.array(image.size[::-1])
        center = sides / 2 if self.center is None or self.expand else self.center
        matrix = rotation_matrix(draws.uniform(*self.degrees), center)
        size = None
        if self.expand:
            grown = _sides_that_hold(matrix, sides)
            matrix[:2, 2] += (grown - sides) / 2
            size = (int(grown[1]), int(grown[0]))
        yield ops.Affine(matrix, self.interpolation, fill_for(image.kind, self.fill), size)


def _sides_that_hold(rotation: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Returns the width and height that an image needs after it is turned about its middle."""
    is_quarter_turn = np.allclose(np.abs(rotation[0, 1]), 1)
    if is_quarter_turn:
        return sides[::-1]
    reach = np.abs(rotation[:2, :2]) @ sides / 2
    # It grows to whole pixels on either side, but not for a rounding error.
    start = np.floor((sides / 2 - reach).round(4))
    end = np.ceil((sides / 2 + reach).round(4))
    return end - start


def rotation_matrix(degrees: float, center: Sequence[float] | np.ndarray) -> np.ndarray:
    """Returns the matrix of a turn that looks counter-clockwise, with y pointing down."""
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    matrix = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    matrix[:2, 2] = center - matrix[:2, :2] @ center
    return matrix


class Rotate90(GeometricTransform):
    """Turn counter-clockwise by `k` quarter turns, as `torch.rot90` does.

    Example:
        T.Rotate90(-1, field="side_camera")
    """

    def __init__(self, k: int = 1, *, field: FieldNames = "image") -> None:
        super().__init__(field)
        self.k = arguments.integer("k", k, None) % 4

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        if self.k % 2:
            yield ops.TransposeInStep()
        yield ops.Flip(horizontal=self.k in (2, 3), vertical=self.k in (1, 2))
