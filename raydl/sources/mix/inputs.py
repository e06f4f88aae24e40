"""A lane of a mix reads the same lane of each source, over as many passes as it needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from raydl.core import bitmask
from raydl.core.randomness import key
from raydl.errors import DataError
from raydl.sources.mix.cursor import InputCursor
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import check_counts
from raydl.streams.history import BEYOND, Seat
from raydl.streams.lane_reader import InnerLane
from raydl.streams.rows import COUNT, PASS, Rows, count_rows, drawn_once

_EMPTY_PASSES_A_LANE = 20


class Input:
    """One lane of one source. It leaves out what its cursor marks as delivered."""

    def __init__(self, source: StreamData, lane: LaneSpec, cursor: InputCursor) -> None:
        self.source = source
        self._spec = replace(lane, seed=key(lane.seed, cursor.seed))
        self._seed = cursor.seed
        self._delivered = cursor.delivered
        self._cuts = cursor.cuts
        self._empty_passes = 0
        self.new_rows = 0  # How many of those that were taken last are of the first pass.
        first_pass = 0 if source.repeat else lane.past.first_pass
        self.pass_number, *position = cursor.position or [first_pass]
        self._lane = self._open(position)
        self._skip_delivered()

    @staticmethod
    def check_cursor(source: StreamData, cursor: InputCursor) -> None:
        if not cursor.position:
            return
        pass_number, *position = cursor.position
        check_counts([pass_number], 1)
        InnerLane.check_position(source, position)

    @property
    def has_row(self) -> bool:
        """Whether this pass has another."""
        return self._lane.has_row()

    @property
    def has_finished(self) -> bool:
        """Whether every row has come once."""
        return self.pass_number > 0 or not self.has_row

    @property
    def is_empty(self) -> bool:
        return not (self.pass_number or self._lane.next_row or self.has_row)

    def cursor(self) -> InputCursor:
        position = [self.pass_number, *self._lane.position()]
        return InputCursor(position, self._seed, self._delivered, self._cuts)

    def take(self, count: int) -> list[Rows]:
        """Returns the next rows, which are fewer if this pass ends first."""
        if not (len(self._delivered) or self._cuts):
            parts = [self._with_pass(rows) for rows in self._lane.take(count)]
            self.new_rows = 0 if self.pass_number else count_rows(parts)
            return parts
        parts = []
        self.new_rows = 0
        while count > 0 and self.has_row:
            is_wanted = ~np.append(self._delivered, np.zeros(count, bool))
            stored = 1 if 0 in self._cuts else int(np.flatnonzero(is_wanted)[count - 1]) + 1
            rows = self._take_stored(min([stored, *filter(None, self._cuts)]))
            parts.append(rows.pick(np.flatnonzero(is_wanted[: len(rows.ids)])))
            count -= len(parts[-1].ids)
            if not self.pass_number:
                self.new_rows += len(parts[-1].ids)
            self._skip_delivered()  # Those may reach into the next pass.
        return parts

    def take_again(self, count: int) -> list[Rows]:
        """Returns that many rows from further passes."""
        parts: list[Rows] = []
        while count > 0:
            self._begin_next_pass()
            self._skip_delivered()
            more = self.take(count)
            parts += more
            count -= count_rows(more)
        return parts

    def pass_the_delivered(self) -> None:
        """Reads on until no row lies ahead that has come, whole or in part."""
        while count := max([len(self._delivered), *(row + 1 for row in self._cuts)]):
            if self.has_row:
                self._take_stored(1 if self._cuts else count)
            else:
                self._begin_next_pass()
        self._lane.has_row()

    def _take_stored(self, count: int) -> Rows:
        """Returns the next rows of the source, delivered or not. Only the first may be cut."""
        rows = self._with_pass(Rows.join(self._lane.take(count)))
        for ranges in self._cuts.get(0, []):
            assert self._spec.cut and rows.drawn is not None
            drawn = rows.drawn.copy()
            drawn[..., COUNT] = 0  # It was counted where it began.
            rows = Rows(self._spec.cut(rows.columns, ranges), rows.ids, drawn)
        taken = len(rows.ids)
        self._delivered = self._delivered[taken:]
        self._cuts = {row - taken: cuts for row, cuts in self._cuts.items() if row >= taken}
        return rows

    def _skip_delivered(self) -> None:
        while count := bitmask.leading(self._delivered):
            if self.has_row:
                self._take_stored(min(count, self._spec.rows_a_window))
            else:
                self._begin_next_pass()

    def _begin_next_pass(self) -> None:
        self._empty_passes = 0 if self._lane.next_row else self._empty_passes + 1
        if self._empty_passes > _EMPTY_PASSES_A_LANE * self._spec.most_sharers:
            raise DataError(f"{self.source!r} has no rows, so it cannot get its share.")
        self.pass_number += 1
        self._lane = self._open(position=())

    def _open(self, position: Sequence[Any]) -> InnerLane:
        spec = self._spec
        if self.pass_number:  # It takes another lane's place, since this one's may be empty.
            seat = Seat(spec.number, spec.widths).after(self.pass_number)
            root = spec.past.root and spec.past.root.after(self.pass_number)
            past = replace(spec.past, root=root, passes_before=self.pass_number)
            epoch = key(spec.epoch, self.pass_number) >> 33
            spec = replace(spec, number=seat.number, epoch=epoch, past=past)
        # This stands if the lane is at its end, and so reads nothing.
        spec.past.note_read(0, BEYOND)
        spec.past.note_handed_on(0)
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
