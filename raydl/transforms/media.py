"""What `DecodeVideo` and `DecodeAudio` share: their input, and where in it to start."""

import numbers
from typing import Any

from raydl.core import arguments, schema
from raydl.core.randomness import Draws
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Tree
from raydl.errors import ArgumentError, BadMedia
from raydl.media import Content
from raydl.storage.lazy_file import LazyFile


class Start:
    """ "random", "center", a number, or the name of a field that holds one."""

    def __init__(self, start: str | float, is_whole: bool) -> None:
        self._check = arguments.integer if is_whole else _seconds
        self._start = start if isinstance(start, str) else self._check("start", start)
        is_field = isinstance(start, str) and start not in ("random", "center")
        self._field = Fields(start) if is_field else None
        self.needs_length = isinstance(start, str) and not is_field
        self.is_zero = self._start == 0

    def __repr__(self) -> str:
        return repr(self._start)

    def check(self, fields: Schema) -> None:
        try:
            if self._field:
                self._field.first(fields)
        except ArgumentError as error:
            raise ArgumentError(f'start is "random", "center" or a field, but {error}') from None

    def chosen(self, slack: int, draws: Draws) -> int:
        """If it `needs_length`, of which this much is to spare."""
        return draws.below(max(slack, 0) + 1) if self._start == "random" else max(slack, 0) // 2

    def given(self, sample: Tree) -> Any:
        value: Any = self._field.first(sample) if self._field else self._start
        if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) == 0:
            value = value.item()
        return self._check("start", value)


def _seconds(name: str, value: object) -> float:
    return arguments.number(name, value, 0)


def require_a_file(leaf: Leaf) -> None:
    if leaf == schema.TEXT:
        raise ArgumentError("it holds a string. For a path, use Table(files=...).")
    if leaf not in (schema.BYTES, schema.LAZY_FILE, schema.UNKNOWN):
        raise ArgumentError(f"it holds {leaf}, not the bytes of a file.")


def content_of(value: object) -> Content:
    if value is None:
        raise BadMedia("the file is missing (null)")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, LazyFile):
        raise ArgumentError(f"it holds {value!r:.60}, not the bytes of a file.")
    return value
