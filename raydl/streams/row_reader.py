"""In a reader, this reads some positions of a stream's batches over a range of steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.core import returned
from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.errors import DataError
from raydl.order.base import RawRows, RowReader
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext
from raydl.streams.base import StreamData
from raydl.streams.lane_reader import LaneReader
from raydl.streams.lanes import Lanes, open_lane
from raydl.streams.lineage import Lineage
from raydl.streams.requests import LaneRequest, StreamRequest
from raydl.streams.rows import Rows, count_rows
from raydl.streams.sync.progress import Progress

_NO_ROW = -1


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
        lineage: Lineage,
    ) -> None:
        self._data = data
        self._batch_size = batch_size
        self._seed = seed
        self._context = context
        self._errors = errors
        self._is_good = is_good
        self._lineage = lineage
        self._of_rows = data.lineage_of_rows(lineage)
        self._lanes: dict[int, LaneReader] = {}
        self._lanes_of_epoch: Lanes | None = None

    def read(self, request: StreamRequest) -> RawRows:
        gathered = self._skip(request) if request.skips else self._gather(request)
        if request.pads:
            gathered = self._with_fillers(gathered, request)
        if len(self._of_rows.excluded) and gathered.parts:
            gathered = self._without_excluded(gathered)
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

    def _lane_for(self, lanes: Lanes, number: int, wanted: LaneRequest) -> LaneReader:
        lane = self._lanes.pop(number, None)
        at = wanted.cursor
        if at is None:
            assert lane, "An earlier request has failed, so this one will be discarded."
            return lane
        may_go_back = wanted.keep_from is not None and lanes == self._lanes_of_epoch
        if lane and may_go_back and lane.can_go_to(at, wanted.first_row):
            lane.report_again()  # Its earlier replies may have been discarded.
            return lane
        del lane  # So that its rows are freed before others are read.
        spec = lanes.spec(number, self._seed, self._context, self._errors.scanned)
        return LaneReader(open_lane(self._data, replace(spec, lineage=self._lineage), at), at)

    def _choose_lanes(self, request: StreamRequest) -> None:
        if request.only_fillers:
            return
        self._lanes = {
            number: self._lane_for(request.lanes, number, wanted)
            for number, wanted in request.by_lane.items()
        }
        self._lanes_of_epoch = request.lanes

    def _take(self, request: StreamRequest, number: int) -> list[Rows]:
        wanted = request.by_lane[number]
        lane = self._lanes.pop(number)  # It cannot go on after an error or Ctrl-C.
        lane.keep_from(wanted.keep_from)
        stop = wanted.first_row + request.steps * wanted.stride
        taken = lane.take(wanted.first_row, stop)
        if request.looks_ahead:
            lane.keep_from(stop if wanted.keep_from is None else wanted.keep_from)
            lane.reach(stop + wanted.stride - 1)
        self._lanes[number] = lane
        if self._context.as_returned and wanted.keep_from is not None:
            return list(map(_safe_to_change, taken))
        return taken

    def _skip(self, request: StreamRequest) -> _Gathered:
        self._choose_lanes(request)
        for number in request.by_lane:
            self._take(request, number)
        nothing = np.empty(0, np.int64)
        return _Gathered([], slots=nothing, order=nothing, valid=np.empty(0, bool))

    def _gather(self, request: StreamRequest) -> _Gathered:
        """Takes each lane's rows for these steps. A lane that ends leaves its slots empty."""
        self._choose_lanes(request)
        positions = request.positions.astype(np.int64)
        steps = np.arange(request.steps)

        parts: list[Rows] = []
        rows_before = 0
        row_at = np.full((request.steps, len(positions)), _NO_ROW)
        for number, wanted in request.by_lane.items():
            taken = self._take(request, number)
            rows_after = rows_before + count_rows(taken)
            for position, length, _, offset in wanted.runs:
                own = slice(*np.searchsorted(positions, [position, position + length]))
                in_first_step = positions[own] + (rows_before + offset - position)
                rows = np.add.outer(steps * wanted.stride, in_first_step)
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

    def _without_excluded(self, gathered: _Gathered) -> _Gathered:
        ids = np.concatenate([part.ids for part in gathered.parts])
        is_excluded = self._of_rows.excludes(ids[gathered.order])
        if not is_excluded.any():
            return gathered
        return gathered._replace(
            parts=[*gathered.parts, self._filler],
            order=np.where(is_excluded, len(ids), gathered.order),
            valid=gathered.valid & ~is_excluded,
        )

    def _slots(self, steps: int, positions: np.ndarray) -> np.ndarray:
        return np.add.outer(np.arange(steps) * self._batch_size, positions).ravel()

    def _take_progress(self) -> Progress:
        reached = {number: lane.take_progress() for number, lane in self._lanes.items()}
        return {number: cursors for number, cursors in reached.items() if cursors}

    @cached_property
    def _filler(self) -> Rows:
        """The stream's first good row that is not excluded, which every reader finds alike."""
        for rows in self._data.scan(self._context, lineage=self._lineage):
            for number in np.flatnonzero(~self._of_rows.excludes(rows.ids)).tolist():
                row = rows.pick(np.array([number]))
                if self._is_good(row.columns):
                    return row
        raise DataError(f"No row of {self._data!r} is left that can be transformed.")


def _safe_to_change(rows: Rows) -> Rows:
    """Copies a dataset's own samples, which `collate` may change before they are taken again."""
    copies = [returned.as_sample(returned.value_of(row)) for row in rows.columns.rows()]
    return rows._replace(columns=Columns.of_rows(copies))
