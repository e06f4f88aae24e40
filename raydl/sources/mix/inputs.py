"""A lane of a mix reads the same lane of each source, over as many passes as it needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raydl.core.randomness import key
from raydl.errors import DataError
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import check_counts
from raydl.streams.lane_reader import InnerLane
from raydl.streams.rows import PASS, Rows, count_rows, drawn_once

_EMPTY_PASSES_A_LANE = 20


class Input:
    """One lane of one source. Its cursor is its pass, followed by its position in that pass."""

    def __init__(self, source: StreamData, lane: LaneSpec, cursor: Sequence[Any]) -> None:
        self.source = source
        self._spec = lane
        self.pass_number, *position = cursor or [0]
        self._lane = self._open(position)

    @staticmethod
    def check_cursor(source: StreamData, cursor: Sequence[Any]) -> None:
        pass_number, *position = cursor
        check_counts([pass_number], 1)
        InnerLane.check_position(source, position)

    @property
    def has_finished(self) -> bool:
        """Whether every row has come once."""
        return self.pass_number > 0 or not self._lane.has_row()

    def cursor(self) -> list[Any]:
        return [self.pass_number, *self._lane.position()]

    def take(self, count: int) -> list[Rows]:
        """Returns the next rows, which are fewer if this pass ends first."""
        return [self._with_pass(rows) for rows in self._lane.take(count)]

    def take_again(self, count: int) -> list[Rows]:
        """Returns that many rows from further passes."""
        parts: list[Rows] = []
        empty_passes = 0
        while count > 0:
            self.pass_number += 1
            self._lane = self._open(position=())
            more = self.take(count)
            parts += more
            count -= count_rows(more)
            empty_passes = 0 if more else empty_passes + 1
            if empty_passes == _EMPTY_PASSES_A_LANE * len(self._spec.widths):
                raise DataError(f"{self.source!r} has no rows, so it cannot get its share.")
        return parts

    def _open(self, position: Sequence[Any]) -> InnerLane:
        spec = self._spec
        if self.pass_number:  # It takes another lane's place, since this one's may be empty.
            number = (spec.number + self.pass_number) % len(spec.widths)
            epoch = key(spec.epoch, self.pass_number) >> 33
            spec = replace(spec, number=number, epoch=epoch)
        return InnerLane(self.source, spec, position)

    def _with_pass(self, rows: Rows) -> Rows:
        if rows.drawn is None:
            return rows._replace(drawn=drawn_once(len(rows.ids), self.pass_number))
        if not self.pass_number:
            return rows
        drawn = rows.drawn.copy()
        passes = drawn[..., PASS]
        passes[passes > 0] += self.pass_number  # A 0 marks a source that has no part in the row.
        return rows._replace(drawn=drawn)
