"""Colour formulas, written once for NumPy arrays and torch tensors. They match torchvision's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Array = Any  # A NumPy array or a torch tensor, or a number that broadcasts with one.


class Arithmetic(NamedTuple):
    minimum: Callable[[Array, Array], Array]
    maximum: Callable[[Array, Array], Array]
    floor: Callable[[Array], Array]


def grey(planes: Sequence[Array], luma: Sequence[float]) -> Array:
    total = planes[0] * luma[0]
    for plane, weight in zip(planes[1:], luma[1:], strict=True):
        total = total + plane * weight
    return total


def shift_hue(
    planes: Sequence[Array], shift: Array, is_uint8: bool, math: Arithmetic
) -> list[Array]:
    """Turns each pixel on the colour wheel, keeping its largest and smallest channel."""
    red, green, blue = planes
    top = math.maximum(math.maximum(red, green), blue)
    spread = top - math.minimum(math.minimum(red, green), blue)
    is_red = red == top
    is_green = (green == top) & (red != top)
    is_blue = (green != top) & (red != top)
    around = (
        is_red * (green - blue)
        + is_green * (blue - red + 2 * spread)
        + is_blue * (red - green + 4 * spread)
    )
    sixths = around / math.maximum(spread, 1e-12) + 6 * shift
    turned = []
    for offset in (5, 3, 1):
        place = sixths + offset
        place = place - 6 * math.floor(place / 6)
        ramp = math.minimum(place, 4 - place)
        turned.append(top - spread * math.maximum(math.minimum(ramp, 1.0), 0.0))
    if is_uint8:
        return [math.floor(plane * (255.999 / 255)) for plane in turned]
    return turned
