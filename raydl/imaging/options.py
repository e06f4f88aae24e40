"""Arguments that several transforms take in torchvision's forms."""

import math
import numbers

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.ops import Size

FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")
PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def several(value: object) -> list[object]:
    """Returns a sequence as a list, and any other value as a list of one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple | range) else [value]


def size(name: str, value: object) -> Size:
    sides = [arguments.integer(name, side, 1) for side in several(value)]
    if len(sides) not in (1, 2):
        raise ArgumentError(f"{name} must be one number or (height, width), not {value!r}.")
    return sides[0], sides[-1]


def interpolation(value: object, allowed: tuple[str, ...] = FILTERS) -> str:
    """Returns a filter's name, given that, torchvision's enum or Pillow's constant."""
    value = getattr(value, "value", value)
    if isinstance(value, int):
        value = _PILLOW_FILTERS.get(value, value)
    return str(arguments.choice("interpolation", value, allowed))


def antialias(value: object, filter: str) -> bool:
    """torchvision takes `None` as False for tensors."""
    is_on = value is not None and arguments.flag("antialias", value)
    if filter == "lanczos" and not is_on:
        raise ArgumentError("Lanczos interpolation needs antialias=True.")
    return is_on


def padding(value: object) -> tuple[int, int, int, int]:
    """Returns the padding on the left, top, right and bottom."""
    sides = [arguments.integer("padding", side) for side in several(value)]
    if len(sides) not in (1, 2, 4):
        raise ArgumentError(f"padding must be 1, 2 or 4 numbers, not {value!r}.")
    left, top, right, bottom = sides * (4 // len(sides))
    return left, top, right, bottom


def per_channel(name: str, value: object) -> tuple[float, ...]:
    values = several(value)
    if not values or not all(isinstance(each, numbers.Real) for each in values):
        raise ArgumentTypeError(f"{name} must be a number, or one a channel, not {value!r}.")
    return tuple(arguments.number(name, each) for each in values)


def for_channels(name: str, values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    if len(values) not in (1, channels):
        raise ArgumentError(f"{name} has {len(values)} values for {channels} channels.")
    return values * (channels // len(values))


def x_and_y(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> tuple[float, ...]:
    if len(several(value)) != 2:
        raise ArgumentError(f"{name} must be a pair (x, y), not {value!r}.")
    return tuple(arguments.number(name, each, low, high) for each in several(value))


def around(
    name: str, value: object, center: float = 0, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    """Returns a range, given one or how far it reaches to either side of `center`."""
    if isinstance(value, numbers.Real):
        reach = arguments.number(name, value, 0, high - center)
        return max(center - reach, low), center + reach
    return arguments.interval(name, value, low, high)
