"""What `RandAugment` and `TrivialAugmentWide` share: the steps from which they pick."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.base import FieldNames, GeometricTransform
from raydl.transforms.internal.colour import luma_of, require_grey_or_colour
from raydl.transforms.internal.padding import fill_for
from raydl.transforms.internal.sharing import Shared
from raydl.transforms.rotation import rotation_matrix

_WARPS = ("shear x", "shear y", "shift x", "shift y", "rotate")
_BLENDS = {"brightness": "black", "saturation": "grey", "contrast": "mean"}
_OTHERS = ("sharpness", "posterize", "solarize", "autocontrast", "equalize", "identity")
_NAMES = (*_WARPS, *_BLENDS, *_OTHERS)


class Limits(NamedTuple):
    """Says how strong each step is at the greatest magnitude."""

    shear: float
    shift: tuple[float, float]  # In x and y.
    degrees: float
    factor: float
    bits: int  # The number that posterizing drops.


class Policy(GeometricTransform):
    """Picks steps at random from torchvision's list of fourteen."""

    _random = "draws"

    def __init__(
        self, bins: int, interpolation: object, fill: object, field: FieldNames, shared: Shared
    ) -> None:
        super().__init__(field, shared)
        self.num_magnitude_bins = arguments.integer("num_magnitude_bins", bins, 2)
        self.interpolation = options.interpolation(interpolation, ("nearest", "bilinear"))
        self.fill = options.per_channel("fill", 0 if fill is None else fill)

    def _kind(self, before: schema.Image) -> schema.Image:
        require_grey_or_colour(before)
        fill_for(before, self.fill)
        return before

    def _pick(
        self, image: LazyImage, draws: Draws, magnitude: int, limits: Limits
    ) -> Iterator[ops.Op]:
        name = _NAMES[draws.below(len(_NAMES))]
        strength = magnitude / (self.num_magnitude_bins - 1)
        signed = -strength if draws.chance(0.5) else strength
        factor = 1 + signed * limits.factor
        kind = image.kind
        if name in _WARPS:
            matrix = _warp(name, signed, limits, image.size)
            yield ops.Affine(matrix, self.interpolation, fill_for(kind, self.fill))
        elif name in _BLENDS and (kind.channels == 3 or name != "saturation"):
            yield ops.Blend(_BLENDS[name], factor, luma_of(image), kind.dtype == "uint8")
        elif name == "sharpness":
            yield ops.Sharpen(factor)
        elif name == "posterize":
            yield ops.Curve(name, 8 - round(strength * limits.bits))
        elif name == "solarize":
            yield ops.Curve(name, ops.white(kind.dtype) * (1 - strength))
        elif name == "autocontrast":
            yield ops.Autocontrast()
        elif name == "equalize":
            yield ops.Equalize()


def _warp(name: str, signed: float, limits: Limits, size: ops.Size) -> np.ndarray:
    if name == "rotate":
        return rotation_matrix(signed * limits.degrees, (size[1] / 2, size[0] / 2))
    matrix = np.eye(3)
    axis = int(name.endswith("y"))
    if name.startswith("shear"):  # About the top left corner.
        matrix[axis, 1 - axis] = -signed * limits.shear
    else:
        matrix[axis, 2] = math.trunc(signed * limits.shift[axis])
    return matrix
