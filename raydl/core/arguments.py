"""Checks that turn a user's arguments into plain values, or say what is wrong with them."""

import math
import numbers
import re
from collections.abc import Collection
from typing import TypeVar

import numpy as np

from raydl.errors import ArgumentError, ArgumentTypeError

T = TypeVar("T")


def integer(name: str, value: object, minimum: int | None = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def optional_integer(name: str, value: object, minimum: int | None = 0) -> int | None:
    return None if value is None else integer(name, value, minimum)


def number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")
    if not low <= float(value) <= high:
        raise ArgumentError(f"{name} must lie between {low} and {high}, not {value}.")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: T, allowed: Collection[T]) -> T:
    if value not in list(allowed):
        raise ArgumentError(f"{name} must be one of {listed(allowed)}, not {value!r}.")
    return value


def interval(
    name: str, value: object, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ArgumentTypeError(f"{name} must be a pair (min, max), not {value!r}.")
    least, most = (number(name, end, low, high) for end in value)
    if least > most:
        raise ArgumentError(f"{name} must be (min, max), in that order, not {value!r}.")
    return least, most


def names(name: str, value: object) -> tuple[str, ...]:
    """One name or several."""
    found = (value,) if isinstance(value, str) else value
    if not isinstance(found, Collection) or not all(isinstance(each, str) for each in found):
        raise ArgumentTypeError(f"{name} must be a name or a list of names, not {value!r}.")
    return tuple(map(str, found))


def vector(name: str, values: object) -> np.ndarray:
    """A list, range or NumPy, torch, pandas or Arrow sequence as a new one-dimensional array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().numpy()
    elif isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    try:
        array = np.array(np.asarray(values))
    except ValueError as error:
        raise ArgumentError(f"{name} must be a flat sequence: {error}") from None
    if array.ndim == 0:
        raise ArgumentTypeError(f"{name} must be a sequence, not {type(values).__name__}.")
    if array.ndim != 1:
        raise ArgumentError(f"{name} must be a flat sequence, but has shape {array.shape}.")
    return array


def integers(name: str, values: object) -> np.ndarray:
    array = vector(name, values)
    if array.size and array.dtype.kind not in "iu":
        hint = " For a mask, pass numpy.flatnonzero(mask)." if array.dtype.kind == "b" else ""
        raise ArgumentTypeError(f"{name} must be integers, not {array.dtype} values.{hint}")
    return array.astype(np.int64, copy=False)


def check_in_range(name: str, indices: np.ndarray, size: int) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= size):
        outside = indices[(indices < 0) | (indices >= size)]
        raise ArgumentError(
            f"{name} holds index {outside[0]}, but the source has {size} samples. "
            f"Use indices from 0 to {size - 1}."
        )


def listed(values: Collection[object], most: int = 12) -> str:
    shown = [repr(value) for value, _ in zip(values, range(most), strict=False)]
    return ", ".join(shown) + (f" and {len(values) - most} more" if len(values) > most else "")


def as_call(instance: object) -> str:
    """A repr from the public attributes."""
    shown = (f"{name}={value!r}" for name, value in vars(instance).items() if name[0] != "_")
    return f"{type(instance).__name__}({', '.join(shown)})"


def byte_size(name: str, value: object, least: int) -> int:
    """From a number of bytes, or a text like "8GB" or "1.5 GiB"."""
    match = re.fullmatch(r"(\d+\.?\d*) ?(?:([KMGT])(I?))?B?", str(value).strip().upper())
    if match is None:
        raise ArgumentError(f'{name} must be a size such as "8GB", not {value!r}.')
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if size < least:
        raise ArgumentError(f'{name}={value!r} is only {size} bytes. Give a unit, as in "8GB".')
    return size
