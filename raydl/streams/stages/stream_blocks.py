"""The first stage over another stream cuts that stream's lane into blocks.

The stream's own chunks would not do: their bounds may change from one run to the next.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from raydl.core.columns import Columns, PerSample
from raydl.core.randomness import key
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import Cursor, check_counts
from raydl.streams.lane_reader import InnerLane
from raydl.streams.rows import PASS, Rows
from raydl.streams.stages.base import Block, copied

# The functions' seeds and saved cursors depend on the size of a block, so these never change.
_STEPS_A_BLOCK = 4
_FEWEST_ROWS_A_BLOCK = 16


class StreamBlocks:
    """Its cursor is a 0, since all its blocks count as one pass, and the inner lane's position."""

    CURSOR_LENGTH = 2

    def __init__(self, source: StreamData, lane: LaneSpec, seed: int) -> None:
        self._source = source
        self._seed = seed
        self._size = max(_STEPS_A_BLOCK * lane.width, _FEWEST_ROWS_A_BLOCK)
        self._keeps_drawn = lane.is_mixed or bool(source.mixed)
        # Only an endless stream's passes can show that the functions keep none of its rows.
        self._lane = replace(lane, narrow=None, is_mixed=lane.is_mixed or source.repeat)

    @classmethod
    def check_cursor(cls, source: StreamData, cursor: Cursor) -> None:
        zero, position = cursor
        check_counts([zero], 1)
        InnerLane.check_position(source, position)

    def open(self, cursor: Cursor) -> Iterator[Block]:
        lane = InnerLane(self._source, self._lane, cursor[1] if cursor else ())
        read_from = repr(self._source)
        passes = np.zeros(1, np.int32)  # The latest of each of the stream's sources.
        while lane.has_row():
            position = lane.position()
            seed = key(self._seed, lane.next_row)
            rows = Rows.join(lane.take(self._size))
            if self._source.repeat and rows.drawn is not None:
                passes = np.maximum(passes, rows.drawn[..., PASS].max(axis=0))
            yield Block(
                values=_safe_to_change(rows.columns),
                ids=rows.ids,
                cursor=(0, position),
                key=seed,
                read_from=read_from,
                pass_number=int(passes.min()),
                drawn=rows.drawn if self._keeps_drawn else None,
            )


def _safe_to_change(columns: Columns) -> Columns:
    """Copies whole rows, which may be the very ones that a user's dataset keeps."""
    if not isinstance(columns.fields, PerSample):
        return columns
    return Columns.of_rows(list(map(copied, columns.rows())))
