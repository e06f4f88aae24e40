"""In a reader, this reads some positions of a stream's batches over a range of steps."""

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
from raydl.streams.cursors import LaneCursor
from raydl.streams.lane_reader import LaneReader
from raydl.streams.rows import Rows, count_rows
from raydl.streams.sync.progress import Lanes, Progress

_NO_ROW = -1


class StreamRequest(NamedTuple):
    """What one reader is asked to read.

    Attributes:
        at: The first step.
        steps: How many steps there are.
        positions: Those of each global batch that the reader fills.
        pads: Whether a step that has any row gets fillers at its other positions.
        first_rows: For each lane, the number of its first row in the first step.
        cursors: Where each lane starts, or `None` if the lanes go on from the last request.
        only_fillers: The step exists, but this reader has no row of it.
        own: The positions to deliver, if the others are only there to be mixed with these.
    """

    at: Position
    steps: int
    positions: np.ndarray
    pads: bool
    lanes: Lanes
    first_rows: list[int]
    cursors: dict[int, LaneCursor] | None = None
    only_fillers: bool = False
    own: np.ndarray | None = None


class _Gathered(NamedTuple):
    """Rows, and where they go. A slot is `step * batch_size + position`, from the first step on."""

    parts: list[Rows]
    slots: np.ndarray  # Those that are filled, in ascending order.
    order: np.ndarray  # For each of those, its row among all the parts.
    valid: np.ndarray  # For each of those, false if it holds a filler.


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
        self._data = data
        self._batch_size = batch_size
        self._seed = seed
        self._context = context
        self._errors = errors
        self._is_good = is_good
        self._lanes: dict[int, LaneReader] = {}

    def read(self, request: StreamRequest) -> RawRows:
        if request.cursors is not None:
            self._lanes = {
                number: self._open_lane(request.lanes, number, at)
                for number, at in request.cursors.items()
            }
        gathered = self._gather(request)
        if request.pads:
            gathered = self._with_fillers(gathered, request)
        rows = Rows.join(gathered.parts, gathered.order, self._context.buffers)

        step_of_row = gathered.slots // self._batch_size
        positions = gathered.slots - step_of_row * self._batch_size
        first_step = request.at.step
        served = StepRows(
            epochs=[request.at.epoch] * request.steps,
            steps=list(range(first_step, first_step + request.steps)),
            global_sizes=[self._batch_size] * request.steps,
            counts=np.bincount(step_of_row, minlength=request.steps).tolist(),
            indices=rows.ids,
            positions=positions.astype(np.int32),
            valid=gathered.valid,
            drawn=rows.drawn,
        )
        is_own = None if request.own is None else np.isin(positions, request.own)
        return RawRows(rows.columns, served, self._take_progress(), is_own)

    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        yield int(self._filler.ids[0]), self._filler.columns

    def _open_lane(self, lanes: Lanes, number: int, at: LaneCursor) -> LaneReader:
        lane = LaneSpec(
            number=number,
            widths=lanes.widths,
            seed=self._seed,
            epoch=lanes.epoch,
            context=self._context,
            on_scan=self._errors.scanned,
        )
        return LaneReader(self._data.open(lane, at), at)

    def _gather(self, request: StreamRequest) -> _Gathered:
        """Takes each lane's rows for these steps. A lane that ends leaves its slots empty."""
        positions = request.positions.astype(np.int64)
        steps = np.arange(request.steps)
        widths = lane_widths(self._batch_size, request.lanes.number)
        lanes = {} if request.only_fillers else self._lanes

        parts: list[Rows] = []
        rows_before = 0
        row_at = np.full((request.steps, len(positions)), _NO_ROW)
        for number, lane in lanes.items():
            width = widths[number]
            first_position = sum(widths[:number])
            first_row = request.first_rows[number]
            taken = lane.take(first_row, first_row + request.steps * width)
            rows_after = rows_before + count_rows(taken)

            own = slice(*np.searchsorted(positions, [first_position, first_position + width]))
            rows = np.add.outer(steps * width, positions[own] + (rows_before - first_position))
            rows[rows >= rows_after] = _NO_ROW
            row_at[:, own] = rows
            parts += taken
            rows_before = rows_after

        order = row_at.ravel()
        slots = self._slots(request.steps, positions)
        if order.min() == _NO_ROW:
            slots = slots[order != _NO_ROW]
            order = order[order != _NO_ROW]
        return _Gathered(parts, slots, order, valid=np.ones(len(slots), bool))

    def _with_fillers(self, gathered: _Gathered, request: StreamRequest) -> _Gathered:
        """Fills up every step that has a row. Only the shard can tell if a later one exists."""
        if len(gathered.slots):
            steps = int(gathered.slots[-1]) // self._batch_size + 1
        else:
            steps = int(request.only_fillers)
        if len(gathered.slots) == steps * len(request.positions):
            return gathered
        slots = self._slots(steps, request.positions)
        valid = np.isin(slots, gathered.slots)
        order = np.full(len(slots), count_rows(gathered.parts))  # The filler follows the parts.
        order[valid] = gathered.order
        return _Gathered([*gathered.parts, self._filler], slots, order, valid)

    def _slots(self, steps: int, positions: np.ndarray) -> np.ndarray:
        return np.add.outer(np.arange(steps) * self._batch_size, positions).ravel()

    def _take_progress(self) -> Progress:
        reached = {number: lane.take_progress() for number, lane in self._lanes.items()}
        return {number: cursors for number, cursors in reached.items() if cursors}

    @cached_property
    def _filler(self) -> Rows:
        """The stream's first good row, which every reader finds alike."""
        for rows in self._data.scan(self._context):
            for number in range(len(rows.ids)):
                row = rows.pick(np.array([number]))
                if self._is_good(row.columns):
                    return row
        raise DataError(f"No row of {self._data!r} can be transformed.")
