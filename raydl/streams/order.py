"""The order of a stream: its steps are found by reading its lanes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.core.randomness import key
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, StateMismatchError, warn
from raydl.order import probes, state
from raydl.order.base import Dispatcher, Link, Order, Rank, Requests, RowReader, Verdict
from raydl.order.lane_layout import lanes_of
from raydl.order.position import Position
from raydl.order.slicing import Rebatched, Slice
from raydl.order.step_rows import StepRows
from raydl.storage.context import ReadContext
from raydl.streams.base import StreamData
from raydl.streams.row_reader import StreamRequest, StreamRowReader
from raydl.streams.stages.base import LaneCursor
from raydl.streams.sync.peers import CoordinatedPeers, Peers, SeparatePeers
from raydl.streams.sync.progress import Lanes, Progress, StreamProgress
from raydl.streams.sync.progress_sync import ProgressSync


class StreamOrder(Order):
    has_indices = False
    why_no_length = "A stream has no len(): its length is found only by reading it."
    data: StreamData

    def __init__(self, data: StreamData, batch_size: int, seed: int) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, seed
        self.lanes = self._lanes_for(batch_size)
        if self.lanes > batch_size:
            raise ArgumentError(f"{self.lanes} lanes cannot share a batch of {batch_size}.")
        data.settle(self.lanes)
        self.knows_global_size = data.repeat
        self.shuffles = all(source.shuffles for source in data.named_sources().values())
        self.probes = probes.of_stream(data)

    def describe_run(self, batch_size: int) -> state.Run:
        lanes = f"StreamLanes(lanes={self._lanes_for(batch_size)})"
        return state.describe_run(self.data, 0, lanes, self.seed, batch_size)

    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        return Rebatched(epoch, batch_size, (0,) * self._lanes_for(batch_size))

    def why_no_rebatch(self, begun: Rebatched) -> str | None:
        lanes = len(begun.shifts)
        return (
            f"each of its {lanes} lanes needs a row of the batch"
            if lanes > self.batch_size
            else None
        )

    def check_world(self, count: int, slicing: str) -> None:
        if count > self.lanes and self.data.how_to_add_lanes:
            warn(
                f"{count} ranks share {self.lanes} lanes, so several read the same data, though "
                f"each gets rows of its own. {self.data.how_to_add_lanes}."
            )
        super().check_world(count, slicing)

    def sampling(self) -> NoReturn:
        raise ArgumentTypeError("A stream has no indices, and so no plan of an epoch.")

    def replays_to_seek(self) -> bool:
        return self.data.replays_to_seek()

    def uses_coordinator(self, part: Slice) -> bool:
        """Ranks that all read every lane have nothing to tell each other."""
        return 1 not in (part.count, self.lanes)

    def shared_state(self) -> StreamProgress:
        return StreamProgress()

    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        return StreamDispatcher(self, rank, link, timeout)

    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        return StreamRowReader(self.data, self.batch_size, self.seed, context, errors, is_good)

    def _lanes_for(self, batch_size: int) -> int:
        return self.data.stated_lanes or self.data.default_lanes(batch_size)


class StreamDispatcher(Dispatcher):
    def __init__(self, order: StreamOrder, rank: Rank, link: Link | None, timeout: float) -> None:
        self._order, self._has_peers = order, order.uses_coordinator(rank.part)
        own = order.shared_state()
        peers: Peers
        if link:
            peers = CoordinatedPeers(link, own)
        else:
            run = f"{key(str(self._run)):x}" if self._has_peers else None
            peers = SeparatePeers(order.data, order.seed, rank, own, run)
        self._sync = ProgressSync(own, rank, peers, timeout)
        self._restored: Position | None = None
        self._has_warned = False

    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        positions = part.positions(part.batch_size)
        spans = itertools.pairwise(cuts or [0, len(positions)])
        self._positions = [positions[start:stop] for start, stop in spans]
        self._next, self._part, self._has_moved = at, part, True

    def requests(self, steps: int, needed: bool) -> Requests:
        at, part, by_reader = self._next, self._part, {}
        lanes, rows = self._locate(at, part)
        for reader, own in enumerate(self._positions):
            cursors, positions = None, own
            if part.group > 1:
                positions = np.intersect1d(part.groups_of(own), np.arange(part.batch_size))
            if self._has_moved:
                read = np.unique(lanes_of(positions, part.batch_size, lanes.number)).tolist()
                cursors = self._sync.windows(lanes, {n: rows[n] for n in read}, at.step)
            by_reader[reader] = StreamRequest(
                at,
                steps,
                positions,
                part.last_batch == "pad",
                lanes,
                rows,
                cursors,
                own=own if len(own) < len(positions) else None,
            )
        stops = [Position(at.epoch, at.step + number) for number in range(steps + 1)]
        self._next, self._has_moved = stops[-1], False
        return Requests(stops, by_reader)

    def note(self, epoch: int, progress: Progress) -> None:
        self._sync.add(self._locate(Position(epoch, 0), self._part)[0], progress)

    def confirm(self, at: Position, arrived: Mapping[int, StepRows]) -> Verdict | None:
        part, policy = self._part, self._part.last_batch
        if self._order.data.repeat:
            return Verdict(part.batch_size)
        lanes, rows = self._locate(at, part)
        progress = self._sync.own.of(lanes)
        if not self.has_step(at, part):
            leaves_rows = progress.has_rows(dict(enumerate(rows)), every=False) is not False
            if not at.step:
                raise DataError(self._why_no_step(leaves_rows))
            if policy == "drop" and leaves_rows and not self._has_warned:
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
        size: int | None = part.batch_size
        if policy != "drop":  # Over all ranks, unless that would mean a wait for the others.
            size = None if self._has_peers else progress.count(rows, self._after(at, part))
        filling = {
            n: StreamRequest(at, 1, own, True, lanes, rows, None, only_fillers=True)
            for n, own in empty.items()
        }
        return Verdict(size, filling)

    def describe(self, requests: Requests) -> str:
        return "a large shuffle_buffer, a strict filter or a replay makes it slow"

    def num_steps(self, epoch: int, part: Slice) -> None:
        return None

    def is_endless(self, epoch: int) -> bool:
        return self._order.data.repeat

    def save(self, at: Position, part: Slice) -> state.State:
        if at.step and at != self._restored and not self.has_step(at, part):
            at = Position(at.epoch + 1, 0)
        lanes, rows = self._locate(at, part)
        windows = self._sync.windows(lanes, dict(enumerate(rows if at.step else ())), at.step)
        saved = state.save(at, self._run, part.rebatched, self._order.probes)
        saved["lanes"] = state.as_json([windows[lane].saved() for lane in sorted(windows)])
        return saved

    def restore(self, saved: Mapping[str, Any], at: Position, part: Slice) -> None:
        lanes, rows = self._locate(at, part)
        try:
            cursors = list(zip(state.as_json(saved["lanes"]), rows, strict=True)) if at.step else []
            for cursor, _ in cursors:
                self._order.data.check_saved(cursor)
        except (KeyError, TypeError, ValueError):
            lacks = f"The state lacks the cursors of {lanes.number} lanes."
            raise StateMismatchError(lacks) from None
        self._sync.add(lanes, {n: [LaneCursor.restored(*each)] for n, each in enumerate(cursors)})
        self._restored = at

    @cached_property
    def _run(self) -> state.Run:
        return self._order.describe_run(self._order.batch_size)

    def _why_no_step(self, leaves_rows: bool) -> str:
        if leaves_rows:
            return (
                f"Dropping short batches leaves no step of {self._order.data!r}: one of its "
                f"{self._order.lanes} lanes cannot fill its part of the first. Keep the short "
                "batch, or use fewer lanes."
            )
        return (
            f"{self._order.data!r} has no rows: it is empty, or its filter or preprocess keeps "
            "nothing."
        )

    def _locate(self, at: Position, part: Slice) -> tuple[Lanes, list[int]]:
        """The epoch's lanes, and the first row of each at this step."""
        begun = part.rebatched
        if begun is None or begun.epoch != at.epoch:
            begun = Rebatched(at.epoch, part.batch_size, (0,) * self._order.lanes)
        lanes = Lanes(at.epoch, begun.batch_size, len(begun.shifts))
        return lanes, begun.rows(at.step, part.batch_size)

    def _after(self, at: Position, part: Slice) -> list[int]:
        return self._locate(Position(at.epoch, at.step + 1), part)[1]

    def has_step(self, at: Position, part: Slice) -> bool:
        if self._order.data.repeat:
            return True
        (lanes, rows), every = self._locate(at, part), part.last_batch == "drop"
        rows = [stop - 1 for stop in self._after(at, part)] if every else rows
        return self._sync.has_rows(lanes, dict(enumerate(rows)), every, at.step)
