"""What `DecodeVideo` and `DecodeAudio` share: their input, and which part of it to keep."""

import numbers
from collections.abc import Callable
from typing import Literal

from raydl.core import arguments, schema, tree
from raydl.core.columns import Row
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Sample
from raydl.errors import ArgumentError, ArgumentTypeError, BadMedia
from raydl.media import Content
from raydl.storage.lazy_file import LazyFile
from raydl.storage.threads import in_parallel
from raydl.transforms.internal import files
from raydl.transforms.internal.context import TransformContext

_FEWEST_SECONDS = 1e-3
_LATEST_START = 10**9  # In seconds. It keeps out infinity.


class Start:
    """An argument that is "random", "center", a number, or the name of a field that holds one.

    A negative number counts from the end. In a field, it does so only with `allow_negative`.
    """

    def __init__(
        self,
        name: str,
        start: str | float,
        unit: Literal["frames", "seconds"],
        allow_negative: bool,
    ) -> None:
        self.unit = unit
        self._name = name
        self._allow_negative = arguments.flag("allow_negative", allow_negative)
        self._start = start if isinstance(start, str) else self._checked(start)
        self.needs_length = self._start in ("random", "center")
        self.is_zero = self._start == 0
        is_field = isinstance(start, str) and not self.needs_length
        self._field = Fields(start) if is_field else None

    def __repr__(self) -> str:
        return repr(self._start)

    def check(self, fields: Schema) -> None:
        _require_field(self._field, fields, rule=f'{self._name} is "random", "center" or a field')

    def chosen(self, slack: int, draws: Draws) -> int:
        """Returns a start from 0 to `slack`. It is for a start that `needs_length`."""
        slack = max(slack, 0)
        if self._start == "random":
            return draws.below(slack + 1)
        return slack // 2

    def given(self, sample: Sample) -> float:
        """Returns the number that the argument or the sample's field states."""
        if self._field is None:
            return self._checked(self._start)
        start = self._checked(_number_in(self._field, sample))
        if start < 0 and not self._allow_negative:
            raise ArgumentError(
                f"{self._name} must be at least 0, but field {self._field!r} holds {start:g}. If "
                "that counts from the end, pass allow_negative=True."
            )
        return start

    def _checked(self, value: object) -> float:
        if self.unit == "seconds":
            return arguments.number(self._name, value, -_LATEST_START, _LATEST_START)
        if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(
                f"start must be an integer, the number of a frame, not {value!r}. For a time, use "
                "start_seconds=."
            )
        return arguments.integer(self._name, value, minimum=None)


class Seconds:
    """The `seconds` argument: a number, or the name of a field that holds one."""

    def __init__(self, seconds: str | float, most: float) -> None:
        self._most = most
        self._seconds = seconds if isinstance(seconds, str) else self._checked(seconds)
        self._field = Fields(seconds) if isinstance(seconds, str) else None

    def __repr__(self) -> str:
        return repr(self._seconds)

    def check(self, fields: Schema) -> None:
        _require_field(self._field, fields, rule="seconds is a number or a field")

    def given(self, sample: Sample) -> float:
        if self._field is None:
            return self._checked(self._seconds)
        return self._checked(_number_in(self._field, sample))

    def _checked(self, value: object) -> float:
        seconds = arguments.number("seconds", value, _FEWEST_SECONDS)
        if seconds > self._most:
            raise ArgumentError(f"seconds is {seconds:g}, more than max_seconds={self._most:g}.")
        return seconds


def _require_field(field: Fields | None, fields: Schema, rule: str) -> None:
    """Refuses an argument that names a field which the samples lack."""
    if field is None:
        return
    try:
        field.first(fields)
    except ArgumentError as error:
        raise ArgumentError(f"{rule}, but {error}") from None


def _number_in(field: Fields, sample: Sample) -> object:
    value = field.first(sample)
    if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def decode_each(
    decode: Callable[[Sample, int], Sample],
    samples: list[Row],
    fields: Fields,
    context: TransformContext,
) -> list[Row]:
    """Calls `decode(sample, key)` for each sample, once the `File`s in `fields` are opened."""
    opened = files.opened(samples, fields)

    def decode_row(row: int) -> Row:
        return context.attempt(decode, opened[row], context.keys[row])

    rows = range(len(opened))
    if _hold_remote_files(opened):
        results = in_parallel(decode_row, rows)
    else:
        results = list(map(decode_row, rows))
    return files.naming_files(samples, results)


def _hold_remote_files(samples: list[Row]) -> bool:
    if not tree.holds(samples, LazyFile):
        return False
    leaves = (leaf for sample in samples for _, leaf in tree.leaves(sample))
    return any(isinstance(leaf, LazyFile) and leaf.is_remote for leaf in leaves)


def require_a_file(leaf: Leaf) -> None:
    if leaf == schema.TEXT:
        raise ArgumentError("it holds a string. For a path, use Table(files=...) or sources.File.")
    if leaf not in (schema.BYTES, schema.UNKNOWN):
        raise ArgumentError(f"it holds {leaf}, not the bytes of a file.")


def content_of(value: object) -> Content:
    if value is None:
        raise BadMedia("the file is missing (null)")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, LazyFile):
        raise ArgumentError(f"it holds {value!r:.60}, not the bytes of a file.")
    return value
