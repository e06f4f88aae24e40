"""The order of a stream: its steps are found by reading its lanes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.errors import ArgumentTypeError, StateMismatchError, warn
from raydl.order import state
from raydl.order.base import Dispatcher, Link, Order, Rank, Requests, RowReader, Verdict
from raydl.order.lanes import lane_bounds, lanes_of
from raydl.order.position import Position
from raydl.order.progress import Progress, StreamProgress
from raydl.order.progress_sync import ProgressSync
from raydl.order.slicing import Slice
from raydl.order.stages.base import FileCursor, RowCursor, Windows
from raydl.order.step_rows import StepRows
from raydl.order.stream_data import StreamData
from raydl.order.stream_rows import StreamRequest, StreamRowReader
from raydl.storage.context import ReadContext


class StreamOrder(Order):
    has_indices = False
    why_no_length = "A stream has no len(): its length is found only by reading it."
    data: StreamData

    def __init__(self, data: StreamData, batch_size: int, seed: int) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, seed
        self.lanes = data.lane_count(batch_size)
        self.widths: list[int] = np.diff(lane_bounds(batch_size, self.lanes)).tolist()
        self.knows_global_size = data.repeat

    def describe_run(self) -> state.Run:
        lanes = f"StreamLanes(lanes={self.lanes})"
        return state.describe_run(self.data, 0, lanes, self.seed, self.batch_size)

    def check_world(self, count: int, slicing: str) -> None:
        if count > self.lanes:
            warn(
                f"{count} ranks share {self.lanes} lanes, so several read the same files, "
                "though each gets rows of its own. More files, or Stream(lanes=...), avoid it."
            )
        super().check_world(count, slicing)

    def sampling(self) -> NoReturn:
        raise ArgumentTypeError("A stream has no indices, and so no plan or dataset of an epoch.")

    def uses_coordinator(self, part: Slice) -> bool:
        """Ranks that all read every lane have nothing to tell each other."""
        return 1 not in (part.count, self.lanes)

    def shared_state(self) -> StreamProgress:
        return StreamProgress(self.widths)

    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        return StreamDispatcher(self, rank, link, timeout)

    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        return StreamRowReader(self.data, self.widths, self.seed, context, errors, is_good)


class StreamDispatcher(Dispatcher):
    def __init__(self, order: StreamOrder, rank: Rank, link: Link | None, timeout: float) -> None:
        self._order = order
        self._sync = ProgressSync(order.shared_state(), rank, link, timeout)
        self._restored: Position | None = None
        self._has_warned = False

    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        positions = part.positions(part.batch_size)
        spans = itertools.pairwise(cuts or [0, len(positions)])
        self._positions = [positions[start:stop] for start, stop in spans]
        self._next, self._part, self._has_moved = at, part, True

    def requests(self, steps: int, needed: bool) -> Requests:
        at, part, by_reader = self._next, self._part, {}
        for reader, own in enumerate(self._positions):
            cursors, positions = None, own
            if part.group > 1:
                positions = np.intersect1d(part.groups_of(own), np.arange(part.batch_size))
            if self._has_moved:
                lanes = np.unique(lanes_of(positions, part.batch_size, part.lanes)).tolist()
                cursors = self._sync.windows(at, lanes)
            by_reader[reader] = StreamRequest(
                at,
                steps,
                positions,
                part.last_batch == "pad",
                cursors,
                own=own if len(own) < len(positions) else None,
            )
        stops = [Position(at.epoch, at.step + number) for number in range(steps + 1)]
        self._next, self._has_moved = stops[-1], False
        return Requests(stops, by_reader)

    def note(self, epoch: int, progress: Progress) -> None:
        self._sync.add(epoch, progress)

    def confirm(self, at: Position, arrived: Mapping[int, StepRows]) -> Verdict | None:
        policy = self._part.last_batch
        if not self._has_step(at, self._part):
            if policy == "drop" and not self._has_warned and self._sync.leaves_rows(at):
                self._has_warned = True
                warn(
                    f'last_batch="drop" ends the stream after {at.step} steps, where its first '
                    'lane runs out. The rest is left out; "partial" and "pad" deliver every row.'
                )
            return None
        if policy == "pad":
            empty = {n: own for n, own in enumerate(self._positions) if n not in arrived}
        else:
            empty = {} if arrived else {0: self._positions[0][:1]}
        is_full = policy == "drop" or self._order.data.repeat
        return Verdict(
            self._order.batch_size if is_full else self._sync.rows_at(at),
            {
                n: StreamRequest(at, 1, own, True, None, only_fillers=True)
                for n, own in empty.items()
            },
        )

    def describe(self, requests: Requests) -> str:
        return "a large shuffle_buffer or a strict filter makes it slow"

    def num_steps(self, epoch: int, part: Slice) -> None:
        return None

    def is_endless(self, epoch: int) -> bool:
        return self._order.data.repeat

    def save(self, at: Position, part: Slice) -> state.State:
        if at.step and at != self._restored and not self._has_step(at, part):
            at = Position(at.epoch + 1, 0)
        lanes = list(range(self._order.lanes if at.step else 0))
        windows, saved = self._sync.windows(at, lanes), state.save(at, self._run)
        saved["lanes"] = [_as_integers(windows[lane]) for lane in lanes]
        return saved

    def restore(self, saved: Mapping[str, Any], strict: bool) -> Position:
        at, widths = state.load(saved, self._run, strict), self._order.widths
        try:
            cursors = list(zip(saved["lanes"], widths, strict=True)) if at.step else []
            windows = [_of_integers(cursor, at.step * width) for cursor, width in cursors]
        except (KeyError, TypeError, ValueError):
            lacks = f"The state lacks the cursors of {len(widths)} lanes."
            raise StateMismatchError(lacks) from None
        self._sync.add(at.epoch, {lane: [window] for lane, window in enumerate(windows)})
        self._restored = at
        return at

    @cached_property
    def _run(self) -> state.Run:
        return self._order.describe_run()

    def _has_step(self, at: Position, part: Slice) -> bool:
        return self._order.data.repeat or self._sync.has_step(at, part.last_batch == "drop")


def _as_integers(window: Windows) -> list[int]:
    """The lane's rows before the window and, unless the lane has ended, where it begins."""
    first = window.first
    return [window.start, *first.block, first.kept] if first else [window.start]


def _of_integers(cursor: list[int], next_row: int) -> Windows:
    start, *first = cursor
    if not first:
        return Windows.end(start)
    pass_number, file, block, kept = first
    known = next_row - start + 1  # It is at least this long.
    return Windows(start, known, known, RowCursor(FileCursor(pass_number, file, block), kept))
