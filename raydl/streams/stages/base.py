"""What a stage is, and the blocks of rows that stages hand to `Preprocess`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from raydl.core import schema, sound_marks, tree
from raydl.core.columns import Columns, Row
from raydl.data import arrow
from raydl.streams.cursors import Cursor, advanced

Item = TypeVar("Item", covariant=True)
# Rows stay in the form that their reader or the last function gave them, until another is needed.
Values: TypeAlias = pa.Table | Columns | list[Row]
NULLS_AS_GAPS = arrow.Nulls(as_gaps=True)


class Stage(Protocol[Item]):
    def open(self, cursor: Cursor) -> Iterator[Item]:
        """Yields all that follows a cursor. Each item has the cursor that finds it again."""


class Block(NamedTuple):
    """The rows that the preprocess functions work on together.

    Attributes:
        ids: As in `Rows`, and so is `drawn`.
        key: The seed of the functions' random values.
        read_from: The file or source, for messages.
        pass_number: It grows whenever an endless stream has been through all its data.
        nulls: What the nulls become, if the values are an Arrow table.
    """

    values: Values
    ids: np.ndarray
    cursor: Cursor
    key: int
    read_from: str
    pass_number: int
    nulls: arrow.Nulls = NULLS_AS_GAPS
    drawn: np.ndarray | None = None

    def head(self, count: int) -> Block:
        """Returns the first rows."""
        return self._pick(slice(count))

    def after(self, count: int) -> Block:
        """Returns all but the first rows. The cursor's last value must count rows."""
        if not count:
            return self
        return self._pick(slice(count, None))._replace(cursor=advanced(self.cursor, count))

    def _pick(self, rows: slice) -> Block:
        drawn = None if self.drawn is None else self.drawn[rows]
        return self._replace(values=self.values[rows], ids=self.ids[rows], drawn=drawn)


def in_same_pass(first: Cursor, second: Cursor) -> bool:
    return bool(first[0] == second[0])


def copied(value: Any) -> Any:
    """Copies a row's containers and arrays. `deepcopy` would take ten times as long over tokens."""
    if isinstance(value, dict):
        own = copy.copy(value)
        own.update((name, copied(part)) for name, part in value.items())
        return own
    if isinstance(value, tuple):
        return tree.rebuild(value, [copied(part) for part in value])
    if isinstance(value, list) and value and not np.isscalar(value[0]):
        return type(value)(map(copied, value))
    if isinstance(value, list | np.ndarray):
        return copy.copy(value)
    if schema.is_tensor(value):
        return sound_marks.marked(value.clone(), sound_marks.mark_of(value))
    return value
