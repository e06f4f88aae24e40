"""In a reader: given positions of a stream's batches, over a range of steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.core.randomness import key
from raydl.errors import DataError
from raydl.order.base import RawRows, RowReader
from raydl.order.lane import Lane
from raydl.order.position import Position
from raydl.order.stages.base import Rows, Windows
from raydl.order.stages.files import Files
from raydl.order.stages.preprocess import Preprocess
from raydl.order.stages.shuffle import Shuffle
from raydl.order.step_rows import StepRows
from raydl.order.stream_data import StreamData
from raydl.storage.context import ReadContext


class StreamRequest(NamedTuple):
    at: Position
    steps: int
    positions: np.ndarray
    pads: bool  # Whether a step that has any row gets fillers at its other positions.
    cursors: dict[int, Windows] | None  # Where each lane starts, unless it goes on from before.
    only_fillers: bool = False  # The reader has no row, but the step exists.
    own: np.ndarray | None = None  # If the other positions are only for mixing with these.


class StreamRowReader(RowReader):
    def __init__(
        self,
        data: StreamData,
        widths: list[int],
        seed: int,
        context: ReadContext,
        errors: ErrorBudget,
        is_good: Callable[[Columns], bool],
    ) -> None:
        self._data, self._widths, self._seed = data, widths, seed
        self._context, self._errors, self._is_good = context, errors, is_good
        self._batch_size = sum(widths)
        self._lanes: dict[int, Lane] = {}

    def read(self, request: StreamRequest) -> RawRows:
        if request.cursors is not None:
            self._open_lanes(request.at.epoch, request.cursors)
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
        )
        progress = {n: new for n, lane in self._lanes.items() if (new := lane.take_progress())}
        own = None if request.own is None else np.isin(positions, request.own)
        return RawRows(rows.columns, served, progress, own)

    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        yield int(self._filler.ids[0]), self._filler.columns

    def _open_lanes(self, epoch: int, cursors: dict[int, Windows]) -> None:
        data, seed, widths = self._data, self._seed, self._widths
        assigned = lru_cache(4)(lambda n: data.assign_files(widths, key("deal", seed, epoch, n)))

        def stages(lane: int) -> Shuffle:
            def pass_of(number: int) -> tuple[Sequence[int], int]:
                run = key("rows", seed, epoch, number, lane if data.overlap else "")
                return assigned(number)[lane], run

            files = Files(data.format, pass_of, data.repeat, self._context)
            kept = Preprocess(
                files, data.format, data.functions, self._context, self._errors.scanned
            )
            size = max(data.shuffle_buffer // self._batch_size, 1) * widths[lane]
            return Shuffle(
                kept, size, key("lane", seed, epoch, lane) if data.shuffle_buffer else None
            )

        self._lanes = {lane: Lane(stages(lane), cursor) for lane, cursor in cursors.items()}

    def _gather(self, request: StreamRequest) -> tuple[list[Rows], np.ndarray, np.ndarray]:
        """The lanes' rows; the places that are asked for and filled; and the row at each."""
        found: list[Rows] = []
        positions, count = request.positions.astype(np.int64), 0
        row_at = np.full((request.steps, len(positions)), -1)
        for number, lane in {} if request.only_fillers else self._lanes.items():
            width, offset = self._widths[number], sum(self._widths[:number])
            taken = lane.take(request.at.step * width, (request.at.step + request.steps) * width)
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
