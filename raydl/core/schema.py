"""A schema is a tree shaped like a sample, whose leaves say what each field holds."""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raydl.core import arguments, exact, tree
from raydl.core.tree import Tree
from raydl.errors import ArgumentTypeError, DataError


@dataclass(frozen=True)
class Array:
    """Numbers of one dtype, in a schema. `None` in the shape stands for any length.

    Example:
        sources.Function(get, length, schema={"boxes": sources.Array("float32", (None, 4))})
    """

    dtype: Any
    shape: tuple[int | None, ...] = ()

    def __post_init__(self) -> None:
        sides = self.shape if isinstance(self.shape, list | tuple) else [self.shape]
        shape = tuple(arguments.optional_integer("A side of shape", side) for side in sides)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "shape", shape)

    def __str__(self) -> str:
        return f"an array of {self.dtype}, shape {self.shape}" if self.shape else self.dtype


@dataclass(frozen=True)
class Window(Array):
    """Numbers whose first axis is the steps of a window."""


@dataclass(frozen=True)
class Spectrogram(Array):
    """Numbers of the shape (..., bands, frames), unless a function has transposed them."""

    time_axis: int = -1


@dataclass(frozen=True)
class Image:
    """Decoded pixels."""

    channels: int
    dtype: str = "uint8"
    is_clip: bool = False
    is_scaled: bool = field(default=False, compare=False)  # To between 0 and 1, from integers.
    may_be_several: bool = field(default=False, compare=False)  # As a list of paths would give.

    def __str__(self) -> str:
        return (
            f"a decoded {self.channels}-channel {self.dtype} {'clip' if self.is_clip else 'image'}"
        )


@dataclass(frozen=True)
class Kind:
    """A value that is not numeric."""

    name: str

    def __str__(self) -> str:
        return self.name


class Unread:
    """The base of the values that stand for a file's bytes. A schema shows them as bytes."""

    __slots__ = ()


Leaf = Array | Image | Kind
Schema = dict[str, Any] | tuple[Any, ...]  # With `Leaf`s as leaves.

BYTES = Kind("bytes")
TEXT = Kind("a string")
UNKNOWN = Kind("a Python object")


def is_tensor(value: object) -> bool:
    # Without importing torch: tables are read by processes that never need it.
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_pillow_image(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def listed(fields: Schema | None) -> dict[str, str]:
    """Each field's dotted name and what it holds, for showing."""
    return {tree.dotted(path): str(leaf) for path, leaf in tree.leaves(fields or {})}


def infer(sample: Tree) -> Schema:
    return tree.map_leaves(sample, lambda _, value: kind_of(value))


def kind_of(value: Any) -> Leaf:
    if isinstance(value, bytes | bytearray | memoryview | Unread):
        return BYTES
    if isinstance(value, str):
        return TEXT
    if is_pillow_image(value):
        return Image({"L": 1, "RGBA": 4}.get(value.mode, 3))
    if is_tensor(value):
        return Array(value.dtype, tuple(value.shape))
    if isinstance(value, int | float | list | np.ndarray | np.generic):
        try:
            array = np.asarray(value)
        except ValueError:
            return UNKNOWN
        if array.dtype.kind in "biufc":
            return Array(array.dtype.name, array.shape)
    return UNKNOWN


def dtype_name(dtype: Any) -> str:
    """From a NumPy, torch or Python number type, or its name."""
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16":
        return name
    try:
        found = np.dtype(name if str(dtype).startswith("torch.") else dtype)
    except TypeError:
        found = None
    if dtype is None or found is None or found.kind not in "biufc":
        raise ArgumentTypeError(f"Expected a number type such as 'float32', not {dtype!r}.")
    return found.name


def cast(value: Any, dtype: str, is_exact: bool) -> Any:
    """Numbers in another dtype. Raises `DataError` where an integer type cannot hold one.

    Unless `is_exact`, fractions are cut off first, and a float type may round.
    """
    try:
        array = exact.as_array(value.detach() if is_tensor(value) else value)
        if is_exact and array.dtype.kind in "iu":
            exact.astype(array, dtype)
    except exact.Rounded as error:
        raise DataError(str(error)) from None
    if array.dtype.kind not in "biufc":
        raise DataError(f"{value!r:.60} is not made of numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and result.dtype.kind in ("biu" if is_exact else "iu"):
        whole = np.trunc(array) if array.dtype.kind == "f" and not is_exact else array
        if (wrong := result != whole).any():
            raise DataError(f"{dtype} cannot hold {array[wrong][0]}")
    return result[()]
