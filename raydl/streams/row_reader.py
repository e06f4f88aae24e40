"""In a reader: given positions of a stream's batches, over a range of steps."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.errors import DataError
from raydl.order.base import RawRows, RowReader
from raydl.order.lane_layout import lane_widths
from raydl.order.position import Position
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.lane_reader import LaneReader
from raydl.streams.stages.base import LaneCursor, Rows
from raydl.streams.sync.progress import Lanes


class StreamRequest(NamedTuple):
    at: Position
    steps: int
    positions: np.ndarray
    pads: bool  # Whether a step that has any row gets fillers at its other positions.
    lanes: Lanes
    rows: list[int]  # The first of each lane.
    cursors: dict[int, LaneCursor] | None  # Where each lane starts, unless it goes on from before.
    only_fillers: bool = False  # The reader has no row, but the step exists.
    own: np.ndarray | None = None  # If the other positions are only for mixing with these.


class StreamRowReader(RowReader):
    def __init__(
        self,
        data: StreamData,
        batch_size: int,
        seed: int,
        context: ReadContext,
        errors: ErrorBudget,
        is_good: Callable[[Columns], bool],
    ) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        self._context, self._errors, self._is_good = context, errors, is_good
        self._lanes: dict[int, LaneReader] = {}

    def read(self, request: StreamRequest) -> RawRows:
        if request.cursors is not None:
            self._open_lanes(request.lanes, request.cursors)
        # A place is `step * batch_size + position`, with steps counted from the request's first.
        found, places, order = self._gather(request)
        valid = np.ones(len(places), bool)
        # Whether a step without rows exists at all is for the shard to find out.
        begun = (
            int(places[-1]) // self._batch_size + 1 if len(places) else int(request.only_fillers)
        )
        if request.pads and len(places) < begun * len(request.positions):
            filled = places
            places = np.add.outer(np.arange(begun) * self._batch_size, request.positions).ravel()
            valid, padded = (
                np.isin(places, filled),
                np.full(len(places), sum(len(f.ids) for f in found)),
            )
            padded[valid] = order
            found, order = [*found, self._filler], padded
        rows = Rows.join(found, order)
        numbers = places // self._batch_size
        positions = places - numbers * self._batch_size
        (epoch, first), count = request.at, request.steps
        served = StepRows(
            [epoch] * count,
            list(range(first, first + count)),
            [self._batch_size] * count,
            np.bincount(numbers, minlength=count).tolist(),
            rows.ids,
            positions.astype(np.int32),
            valid,
            drawn=rows.drawn,
        )
        progress = {n: new for n, lane in self._lanes.items() if (new := lane.take_progress())}
        own = None if request.own is None else np.isin(positions, request.own)
        return RawRows(rows.columns, served, progress, own)

    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        yield int(self._filler.ids[0]), self._filler.columns

    def _open_lanes(self, lanes: Lanes, cursors: dict[int, LaneCursor]) -> None:
        common = (lanes.widths, self._seed, lanes.epoch, self._context, self._errors.scanned)
        self._lanes = {
            number: LaneReader(self._data.open(LaneSpec(number, *common), at), at)
            for number, at in cursors.items()
        }

    def _gather(self, request: StreamRequest) -> tuple[list[Rows], np.ndarray, np.ndarray]:
        """The lanes' rows; the places that are asked for and filled; and the row at each."""
        found: list[Rows] = []
        positions, count = request.positions.astype(np.int64), 0
        widths = lane_widths(self._batch_size, request.lanes.number)
        row_at = np.full((request.steps, len(positions)), -1)
        for number, lane in {} if request.only_fillers else self._lanes.items():
            width, offset = widths[number], sum(widths[:number])
            taken = lane.take(request.rows[number], request.rows[number] + request.steps * width)
            end = count + sum(len(each.ids) for each in taken)
            own = slice(*np.searchsorted(positions, [offset, offset + width]))
            rows = np.add.outer(np.arange(request.steps) * width, positions[own] + (count - offset))
            rows[rows >= end] = -1
            row_at[:, own] = rows
            found, count = found + taken, end
        order = row_at.ravel()
        places = np.add.outer(np.arange(request.steps) * self._batch_size, positions)
        filled = slice(None) if order.min() >= 0 else order >= 0
        return found, places.ravel()[filled], order[filled]

    @cached_property
    def _filler(self) -> Rows:
        """The stream's first good row, which every reader finds alike."""
        for rows in self._data.scan(self._context):
            for number in range(len(rows.ids)):
                if self._is_good((one := rows.pick(np.array([number]))).columns):
                    return one
        raise DataError(f"No row of {self._data!r} can be transformed.")
