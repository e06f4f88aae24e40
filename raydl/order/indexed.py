"""The order of indexed data: a sampler plans every step, and any reader can read any of them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.data.base import IndexedData
from raydl.data.origins import are_among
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
from raydl.order.planner import PlannedRows, Planner, PlannerRelay, plans_one_slice
from raydl.order.position import Position
from raydl.order.schedule import Schedule
from raydl.order.slicing import Rebatched, Slice
from raydl.order.stand_ins import StandIns
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext

_MOST_SUBSTITUTES_TRIED = 10_000
_UNREADABLE_ROWS_OF_A_BAD_CHUNK = 16
_MOST_SLICES_PLANNED_FOR = 64  # Further ones plan for themselves, where that is as cheap.
_STEPS_PER_HINT = 16  # One step in this many is enough to show which chunks a lane will need.


class IndexedRequest(NamedTuple):
    rows: StepRows
    upcoming: np.ndarray  # Indices of the reader's next call, for it to prefetch from storage.


class IndexedOrder(Order):
    has_indices = True
    why_no_length = ENDLESS
    data: IndexedData

    def __init__(self, data: IndexedData, schedule: Schedule, batch_size: int, seed: int) -> None:
        self.data = data
        self.batch_size = batch_size
        self.seed = seed
        self.lanes = schedule.lanes
        self.slicing = schedule.slicing
        self.window_steps = schedule.window_steps
        self.sampler_name = schedule.name
        self.shuffles = schedule.shuffles
        self.probes = probes.of_indexed(data, schedule, seed)
        self._schedule = schedule

    def describe_run(self, batch_size: int) -> state.Fingerprint:
        sampler = self._schedule.for_batch_size(batch_size).fingerprint()
        return state.describe_run(self.data, len(self.data), sampler, self.seed, batch_size)

    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        return Rebatched(epoch, batch_size, shifts=(0,))

    def why_no_rebatch(self, begun: Rebatched) -> str | None:
        if self._schedule.why_no_rebatch is None:
            return None
        return self._schedule.why_no_rebatch()

    def check_world(self, count: int, slicing: str) -> None:
        if self._schedule.check_world:
            self._schedule.check_world(self.batch_size, count)
        super().check_world(count, slicing)

    def may_fill_a_batch(self) -> bool:
        if self._schedule.replays:  # Finding out would mean running it.
            return True
        return bool(Plan(self.sampling(), epoch=0, drop=True))

    def sampling(self) -> Sampling:
        return Sampling(self._schedule, len(self.data), self.batch_size, self.seed, self.excluded)

    def replays_to_seek(self) -> bool:
        return self._schedule.replays

    def uses_coordinator(self, part: Slice) -> bool:
        return part.count <= _MOST_SLICES_PLANNED_FOR or not plans_one_slice(self.sampling(), part)

    def shared_state(self) -> Planner:
        return Planner(self.sampling())

    def relay(self, coordinator: Link, slices: range) -> PlannerRelay:
        return PlannerRelay(coordinator, slices, self._schedule.name)

    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        return IndexedDispatcher(self, rank, link)

    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        return IndexedRowReader(self, context)


class _Group(NamedTuple):
    """Consecutive steps that travel to the readers together."""

    rows: StepRows
    after: Position


class IndexedDispatcher(Dispatcher):
    """Fetches planned steps ahead of need and across the ends of epochs, and deals them out.

    A step is first fetched, with many others. It is then queued in a group, and the group becomes
    the requests for the readers.
    """

    def __init__(self, order: IndexedOrder, rank: Rank, link: Link | None) -> None:
        self._link = link
        self._order = order
        self._rank = rank
        self._sampling = order.sampling()
        self.forget()

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("_link", "_order", "_rank", "_sampling")}

    def __setstate__(self, kept: dict[str, object]) -> None:
        vars(self).update(kept)
        self.forget()

    def forget(self) -> None:
        self._planner = Planner(self._sampling)
        # Until the first batch, which would otherwise wait for the coordinator to start.
        self._plans_alone = self._sampling.schedule.is_quick
        self.seek(Position(0, 0), self._rank.part, readers=1, cuts=[])

    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        self._part = part
        self._cuts = cuts
        self._groups_per_round = 1 if cuts else readers  # In a round, each reader gets one call.
        self._groups_dealt = 0
        self._queued: deque[_Group] = deque()
        self._fetched: StepRows | None = None
        self._fetched_steps_used = 0
        self._next_to_fetch = at
        self._answer: Answer | None = None  # About `_next_to_fetch`.

    def requests(self, steps: int, needed: bool) -> Requests | None:
        # It queues one round more, so that each reader can be told what its next call will need.
        while len(self._queued) <= self._groups_per_round:
            if not self._queue_group(steps, needed=needed and not self._queued):
                break
        if not self._queued:
            return None

        later = None
        if len(self._queued) > self._groups_per_round:
            later = self._queued[self._groups_per_round].rows
        rows, after = self._queued.popleft()
        stops = [*map(Position, rows.epochs, rows.steps), after]
        if self._cuts:
            return Requests(stops, self._divided_among_readers(rows, later))
        reader = self._groups_dealt % self._groups_per_round
        self._groups_dealt += 1
        upcoming = later.indices if later else rows.indices[:0]
        return Requests(stops, {reader: IndexedRequest(rows, upcoming)})

    def confirm(self, at: Position, arrived: Collection[int], planned_size: int) -> Verdict:
        if self._plans_alone:
            self._plans_alone = False
            self._ask_ahead()
        return Verdict(planned_size)

    def describe(self, requests: Requests) -> str:
        indices = []
        for request in requests.by_reader.values():
            indices += request.rows.cut(0, 1).indices.tolist()
        samples = f"samples {arguments.listed(indices, 4)}"
        if file := self._order.data.file_of(indices[0]):
            return f"{samples}; the first in {file}"
        return samples

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        if self._sampling.schedule.replays and self._link and self._link.is_reachable():
            return self._link.ask("num_steps", epoch, part).get()  # One replay serves all ranks.
        return self._planner.num_steps(epoch, part)

    def short_steps(self, epoch: int, part: Slice) -> list[int]:
        planner = Planner(self._sampling)
        at = Position(epoch, planner.steps_known_to_be_full(epoch, part))
        short = []
        while at.epoch == epoch:
            planned = planner.plan(at, part)
            short += planned.sizes[planned.sizes < part.batch_size].tolist()
            at = planned.after
        return short

    def is_endless(self, epoch: int) -> bool:
        return self.num_steps(epoch, self._rank.part) is None

    def save(self, at: Position, part: Slice) -> state.State:
        return state.save(at, self._run, part.rebatched, self._order.probes)

    @cached_property
    def _run(self) -> state.Fingerprint:
        return self._order.describe_run(self._order.batch_size)

    def _divided_among_readers(
        self, rows: StepRows, later: StepRows | None
    ) -> dict[int, IndexedRequest]:
        """Gives each reader the rows of its own lanes, in every step."""
        hints = None
        if later:
            numbers = range(len(later.steps) - 1, -1, -_STEPS_PER_HINT)
            hints = StepRows.join([later.cut(number, number + 1) for number in numbers])
        total = self._cuts[-1]
        by_reader = {}
        for reader, (low, high) in enumerate(itertools.pairwise(self._cuts)):
            upcoming = hints.share(low, high, total).indices if hints else rows.indices[:0]
            by_reader[reader] = IndexedRequest(rows.share(low, high, total), upcoming)
        return by_reader

    def _queue_group(self, steps: int, needed: bool) -> bool:
        """Queues up to this many of the fetched steps. Returns False if there are none."""
        if self._steps_left() < steps:
            must_fetch = needed and self._steps_left() == 0
            try:
                self._fetch(wait=must_fetch)
            except Exception:
                if must_fetch:  # Otherwise the error comes again when its step is due.
                    raise
        if self._fetched is None or self._steps_left() == 0:
            return False

        start = self._fetched_steps_used
        stop = start + min(steps, self._steps_left())
        self._fetched_steps_used = stop
        after = self._fetched.at(stop) if self._steps_left() else self._next_to_fetch
        self._queued.append(_Group(self._fetched.cut(start, stop), after))
        return True

    def _steps_left(self) -> int:
        """Returns how many steps are fetched and not yet queued."""
        if self._fetched is None:
            return 0
        return len(self._fetched.steps) - self._fetched_steps_used

    def _fetch(self, wait: bool) -> None:
        """Appends the next planned steps to the fetched ones, if there are any."""
        planned = self._next_plan(wait)
        if planned is None or len(planned.sizes) == 0:
            return
        rows = planned.rows(self._part)
        if self._fetched and self._steps_left():
            unused = self._fetched.cut(self._fetched_steps_used, len(self._fetched.steps))
            rows = StepRows.join([unused, rows])
        self._fetched = rows
        self._fetched_steps_used = 0
        self._next_to_fetch = planned.after
        self._ask_ahead()

    def _next_plan(self, wait: bool) -> PlannedRows | None:
        if self._link is None or self._plans_alone:
            return self._planner.plan(self._next_to_fetch, self._part)
        if self._answer is None:
            self._answer = self._link.ask("plan", self._next_to_fetch, self._part)
        if wait or self._answer.is_ready():
            return self._answer.get()
        return None

    def _ask_ahead(self) -> None:
        if self._link and not self._plans_alone:
            self._answer = self._link.ask("plan", self._next_to_fetch, self._part)


class IndexedRowReader(RowReader):
    def __init__(self, order: IndexedOrder, context: ReadContext) -> None:
        self._data = order.data
        self._schedule = order.sampling().schedule
        self._seed = order.seed
        self._excluded = order.excluded
        self._runs_user_code = bool(order.data.user_objects())
        self._context = context

    def read(self, request: IndexedRequest) -> RawRows:
        rows, own = request.rows.with_partners()
        # Only a user's code needs them, and they cost as much as gathering a few columns.
        keys = (
            rows.keys(self._seed) if self._runs_user_code else np.zeros(len(rows.valid), np.uint64)
        )
        try:
            for indices in (rows.indices, request.upcoming):
                if len(indices):
                    self._data.prefetch(indices, self._context)
            columns = self._read(rows.indices, keys) if len(keys) else Columns.of_rows([])
        finally:
            self._context.end_call(len(rows.steps))
        return RawRows(columns, rows, own=own)

    def substitutes(self, index: int, key: np.ndarray) -> Iterator[tuple[int, Columns]]:
        """Yields the samples that follow the bad one in the source, or in its group."""
        stand_ins = StandIns(index, self._schedule, len(self._data))

        def ahead(distance: int) -> Iterator[tuple[int, Columns]]:
            other = stand_ins.at(np.array([distance]))
            if not are_among(other, self._excluded)[0]:
                yield int(other[0]), self._read(other, key)

        tried = 0
        unreadable = 0
        farthest = min(stand_ins.count, _MOST_SUBSTITUTES_TRIED + len(self._excluded))
        for distance in range(1, farthest + 1):
            for other, sample in ahead(distance):
                yield other, sample
                tried += 1
                unreadable += len(sample.failures())
                is_in_a_bad_chunk = unreadable == tried == _UNREADABLE_ROWS_OF_A_BAD_CHUNK
                # Otherwise each of its rows would try all the others, and a large one has no end.
                leap = 2 * distance
                while is_in_a_bad_chunk and self._data.traits.is_chunked and leap < stand_ins.alike:
                    yield from ahead(leap)
                    leap *= 2

    def _read(self, indices: np.ndarray, keys: np.ndarray) -> Columns:
        def read(rows: slice) -> Columns:
            return self._data.read(indices[rows], keys[rows], self._context)

        return self._context.marked(indices, read)
