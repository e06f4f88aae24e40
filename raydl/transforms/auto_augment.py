"""Policies that pick their steps at random from one list of fourteen."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.errors import ArgumentError
from raydl.imaging import ops, options
from raydl.imaging.lazy_image import LazyImage
from raydl.transforms.affine import rotation
from raydl.transforms.base import Field, GeometricTransform
from raydl.transforms.colour import luma_of, require_grey_or_colour
from raydl.transforms.pad import fill_for

_WARPS = ("shear x", "shear y", "shift x", "shift y", "rotate")
_BLENDS = {"brightness": "black", "saturation": "grey", "contrast": "mean"}
_NAMES = (*_WARPS, *_BLENDS, "sharpness", "posterize", "solarize", "autocontrast", "equalize", "")


class _Limits(NamedTuple):
    """What the greatest magnitude means."""

    shear: float
    shift: tuple[float, float]  # In x and y.
    degrees: float
    factor: float
    bits: int  # That posterizing drops.


class _Policy(GeometricTransform):
    _random = "draws"

    def __init__(
        self, bins: int, interpolation: object, fill: object, field: Field, shared: bool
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
        self, image: LazyImage, draws: Draws, magnitude: int, limits: _Limits
    ) -> Iterator[ops.Op]:
        name, strength = _NAMES[draws.below(len(_NAMES))], magnitude / (self.num_magnitude_bins - 1)
        signed = -strength if draws.chance(0.5) else strength
        factor, kind = 1 + signed * limits.factor, image.kind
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
        elif name in ("autocontrast", "equalize"):
            yield ops.Equalize() if name == "equalize" else ops.Autocontrast()


class RandAugment(_Policy):
    """Apply `num_ops` random warps or colour steps, all of one `magnitude`. Labels follow.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.RandAugment(num_ops=2, magnitude=9)]
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: object = "nearest",
        fill: float | Sequence[float] | None = None,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        self.num_ops = arguments.integer("num_ops", num_ops)
        self.magnitude = arguments.integer("magnitude", magnitude)
        super().__init__(num_magnitude_bins, interpolation, fill, field, shared)
        if self.magnitude >= self.num_magnitude_bins:
            raise ArgumentError(f"magnitude must be below {num_magnitude_bins}, not {magnitude}.")

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        height, width = image.size
        limits = _Limits(0.3, (width * 150 / 331, height * 150 / 331), 30, 0.9, 4)
        for _ in range(self.num_ops):
            yield from self._pick(image, draws, self.magnitude, limits)


class TrivialAugmentWide(_Policy):
    """Apply one random warp or colour step, of a random magnitude. Labels follow.

    Example:
        [T.Decode(), T.RandomResizedCrop(224), T.TrivialAugmentWide()]
    """

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: object = "nearest",
        fill: float | Sequence[float] | None = None,
        *,
        field: Field = "image",
        shared: bool = True,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill, field, shared)

    def _ops(self, image: LazyImage, draws: Draws) -> Iterator[ops.Op]:
        magnitude = draws.below(self.num_magnitude_bins)
        return self._pick(image, draws, magnitude, _Limits(0.99, (32, 32), 135, 0.99, 6))


def _warp(name: str, signed: float, limits: _Limits, size: ops.Size) -> np.ndarray:
    if name == "rotate":
        return rotation(signed * limits.degrees, (size[1] / 2, size[0] / 2))
    matrix, axis = np.eye(3), int(name.endswith("y"))
    if name.startswith("shear"):  # About the top left corner.
        matrix[axis, 1 - axis] = -signed * limits.shear
    else:
        matrix[axis, 2] = math.trunc(signed * limits.shift[axis])
    return matrix
