"""Before `batched(fn, rows=N)`, this stage cuts a lane's rows into blocks of that many."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raydl.core import columns
from raydl.core.columns import Columns, Row
from raydl.core.randomness import key
from raydl.data import arrow
from raydl.streams.cursors import Cursor
from raydl.streams.stages.base import Block, Stage, Values, in_same_pass


class Regroup:
    """The last block of a pass may be short. A block's cursor is that of its first row."""

    def __init__(self, blocks: Stage[Block], size: int) -> None:
        self._blocks = blocks
        self._size = size

    def open(self, cursor: Cursor) -> Iterator[Block]:
        parts: list[Block] = []
        room = self._size
        for block in self._blocks.open(cursor):
            if parts and not in_same_pass(parts[0].cursor, block.cursor):
                yield _joined(parts)
                parts = []
                room = self._size
            while len(block.ids) >= room:
                yield _joined([*parts, block.head(room)])
                block = block.after(room)
                parts = []
                room = self._size
            if len(block.ids):
                parts.append(block)
                room -= len(block.ids)
        if parts:
            yield _joined(parts)


def _joined(parts: list[Block]) -> Block:
    first = parts[0]
    drawn = [part.drawn for part in parts if part.drawn is not None]
    return first._replace(
        values=_joined_values(parts),
        ids=np.concatenate([part.ids for part in parts]),
        key=key(first.key, first.cursor[-1]),  # Several groups may begin in one block.
        drawn=np.concatenate(drawn) if drawn else None,
    )


def _joined_values(parts: list[Block]) -> Values:
    """Keeps their form if they all have the same, so that no type or value changes."""
    converted = [part.values for part in parts if isinstance(part.values, Columns)]
    if len(converted) == len(parts):
        return columns.join(converted)
    tables = [part.values for part in parts if isinstance(part.values, pa.Table)]
    if len(tables) == len(parts) and all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    rows: list[Row] = []
    for part in parts:
        each = part.values
        if isinstance(each, pa.Table):
            each = arrow.to_columns(each, part.nulls._replace(as_gaps=True))
        rows += each.rows() if isinstance(each, Columns) else each
    return rows
