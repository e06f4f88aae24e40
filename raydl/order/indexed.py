"""The order of indexed data: a sampler plans every step, and any reader can read any of them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.data.base import IndexedData
from raydl.order import probes, state
from raydl.order.base import (
    Answer,
    Dispatcher,
    Link,
    Order,
    Rank,
    RawRows,
    Requests,
    RowReader,
    Verdict,
)
from raydl.order.plan import ENDLESS, Plan, Sampling
from raydl.order.planner import PlannedRows, Planner
from raydl.order.position import Position
from raydl.order.schedule import Schedule
from raydl.order.slicing import Rebatched, Slice
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext

_MOST_SUBSTITUTES_TRIED = 10_000


class IndexedRequest(NamedTuple):
    rows: StepRows
    upcoming: np.ndarray  # Indices of the reader's next call, which storage is already asked for.


class IndexedOrder(Order):
    has_indices = True
    why_no_length = ENDLESS
    data: IndexedData

    def __init__(self, data: IndexedData, schedule: Schedule, batch_size: int, seed: int) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, seed
        self.lanes, self.slicing = schedule.lanes, schedule.slicing
        self.window_steps, self.sampler_name = schedule.window_steps, schedule.name
        self._schedule = schedule
        self.shuffles = schedule.shuffles
        self.probes = probes.of_indexed(data, schedule, seed)

    def describe_run(self, batch_size: int) -> state.Run:
        sampler = self._schedule.for_batch_size(batch_size).fingerprint()
        return state.describe_run(self.data, len(self.data), sampler, self.seed, batch_size)

    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        return Rebatched(epoch, batch_size, (0,))

    def why_no_rebatch(self, begun: Rebatched) -> str | None:
        return self._schedule.why_no_rebatch() if self._schedule.why_no_rebatch else None

    def check_world(self, count: int, slicing: str) -> None:
        if self._schedule.check_world:
            self._schedule.check_world(self.batch_size, count)
        super().check_world(count, slicing)

    def may_fill_a_batch(self) -> bool:
        return self._schedule.replays or bool(Plan(self.sampling(), 0, drop=True))

    def sampling(self) -> Sampling:
        return Sampling(self._schedule, len(self.data), self.batch_size, self.seed)

    def replays_to_seek(self) -> bool:
        return self._schedule.replays

    def uses_coordinator(self, part: Slice) -> bool:
        return True

    def shared_state(self) -> Planner:
        return Planner(self.sampling())

    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        return IndexedDispatcher(self, rank, link)

    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        return IndexedRowReader(self, context)


class IndexedDispatcher(Dispatcher):
    """Fetches its indices ahead of need, and across the ends of epochs."""

    def __init__(self, order: IndexedOrder, rank: Rank, link: Link | None) -> None:
        self._link = link
        self._order, self._rank = order, rank
        self._sampling = order.sampling()
        self.forget()

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_link", "_order", "_rank", "_sampling")}

    def __setstate__(self, kept: dict[str, object]) -> None:
        vars(self).update(kept)
        self.forget()

    def forget(self) -> None:
        self._planner = Planner(self._sampling)
        # Until the first batch, which a coordinator that started beside the readers would delay.
        self._plans_alone = self._sampling.schedule.is_quick
        self.seek(Position(0, 0), self._rank.part, 1, [])

    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        self._part, self._cuts, self._turns = part, cuts, 1 if cuts else readers
        self._next = at  # After all that is fetched.
        self._answer: Answer | None = None
        self._fetched: StepRows | None = None
        self._used = self._calls = 0
        self._queued: deque[tuple[StepRows, Position]] = deque()

    def requests(self, steps: int, needed: bool) -> Requests | None:
        # One round further, so that each reader can be told what its next call will need.
        while len(self._queued) <= self._turns and self._queue(steps, needed and not self._queued):
            pass
        if not self._queued:
            return None
        later = self._queued[self._turns][0] if len(self._queued) > self._turns else None
        rows, after = self._queued.popleft()
        self._calls += 1
        stops = [*map(Position, rows.epochs, rows.steps), after]
        if not self._cuts:
            upcoming = later.indices if later else rows.indices[:0]
            return Requests(stops, {self._calls % self._turns: IndexedRequest(rows, upcoming)})
        if later:  # A few steps show which chunks the lanes will need.
            numbers = range(len(later.steps))[::-16]
            later = StepRows.join([later.cut(number, number + 1) for number in numbers])
        by_reader = {}
        for reader in range(len(self._cuts) - 1):
            share = (self._cuts[reader], self._cuts[reader + 1], self._cuts[-1])
            upcoming = later.share(*share).indices if later else rows.indices[:0]
            by_reader[reader] = IndexedRequest(rows.share(*share), upcoming)
        return Requests(stops, by_reader)

    def confirm(self, at: Position, arrived: Mapping[int, StepRows]) -> Verdict:
        if self._plans_alone:
            self._plans_alone = False
            self._ask_ahead()
        return Verdict(next(iter(arrived.values())).global_sizes[0])

    def describe(self, requests: Requests) -> str:
        asked = requests.by_reader.values()
        indices = [index for each in asked for index in each.rows.cut(0, 1).indices.tolist()]
        file = self._order.data.file_of(indices[0])
        return f"samples {arguments.listed(indices, 4)}" + (
            f"; the first in {file}" if file else ""
        )

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        if self._sampling.schedule.replays and self._link and self._link.is_reachable():
            return self._link.ask("num_steps", epoch, part).get()
        return self._planner.num_steps(epoch, part)

    def is_endless(self, epoch: int) -> bool:
        return self.num_steps(epoch, self._rank.part) is None

    def save(self, at: Position, part: Slice) -> state.State:
        return state.save(at, self._run, part.rebatched, self._order.probes)

    @cached_property
    def _run(self) -> state.Run:
        return self._order.describe_run(self._order.batch_size)

    def _queue(self, steps: int, needed: bool) -> bool:
        """Set the next call's steps aside, if there are any."""
        if self._left() < steps:
            needed = needed and not self._left()
            try:
                self._fetch(needed)
            except Exception:
                if needed:
                    raise
        if not (self._fetched and self._left()):
            return False
        start, self._used = self._used, self._used + min(steps, self._left())
        after = self._fetched.at(self._used) if self._left() else self._next
        self._queued.append((self._fetched.cut(start, self._used), after))
        return True

    def _left(self) -> int:
        return len(self._fetched.steps) - self._used if self._fetched else 0

    def _fetch(self, needed: bool) -> None:
        planned: PlannedRows
        if self._link is None or self._plans_alone:
            planned = self._planner.plan(self._next, self._part)
        else:
            self._answer = self._answer or self._link.ask("plan", self._next, self._part)
            if not (needed or self._answer.is_ready()):
                return
            planned = self._answer.get()
        if not len(planned.sizes):
            return
        rows = planned.rows(self._part)
        if self._fetched and self._left():
            rows = StepRows.join([self._fetched.cut(self._used, len(self._fetched.steps)), rows])
        self._fetched, self._used, self._next = rows, 0, planned.after
        self._ask_ahead()

    def _ask_ahead(self) -> None:
        if self._link and not self._plans_alone:
            self._answer = self._link.ask("plan", self._next, self._part)


class IndexedRowReader(RowReader):
    def __init__(self, order: IndexedOrder, context: ReadContext) -> None:
        self._data, self._seed, self._context = order.data, order.seed, context

    def read(self, request: IndexedRequest) -> RawRows:
        rows, own = request.rows.with_partners()
        keys = rows.keys(self._seed)
        try:
            for indices in filter(len, (rows.indices, request.upcoming)):
                self._data.prefetch(indices, self._context)
            columns = self._read(rows.indices, keys) if len(keys) else Columns.of_rows([])
        finally:
            self._context.end_call(len(rows.steps))
        return RawRows(columns, rows, own=own)

    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        for distance in range(1, min(len(self._data), _MOST_SUBSTITUTES_TRIED) + 1):
            other = (index + distance) % len(self._data)
            yield other, self._read(np.array([other]), key)

    def _read(self, indices: np.ndarray, keys: np.ndarray) -> Columns:
        return self._context.marked(
            indices, lambda rows: self._data.read(indices[rows], keys[rows], self._context)
        )
