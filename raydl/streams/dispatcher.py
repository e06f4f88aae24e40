"""In a shard, this asks the readers for a stream's rows, and finds out where the stream ends.

The readers work ahead as if no further lane would end. If one does, and that changes this rank's
rows, their work is discarded and asked for again.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raydl.errors import ArgumentError, DataError
from raydl.order import state
from raydl.order.base import Dispatcher, Link, Rank, Requests, StaleRequests, Verdict
from raydl.order.lane_layout import divide
from raydl.order.position import Position
from raydl.order.slicing import Slice
from raydl.storage.context import ReadContext
from raydl.streams import remixing, saving
from raydl.streams.epoch import Checkpoint, StreamEpoch
from raydl.streams.lanes import Lanes
from raydl.streams.requests import LaneRequest, StreamRequest, runs_by_lane
from raydl.streams.seating import Period, Run
from raydl.streams.sync.peers import CoordinatedPeers, GroupPeers, Peers
from raydl.streams.sync.progress import Progress, StreamProgress
from raydl.streams.sync.progress_sync import ProgressSync
from raydl.streams.sync.scout import Scout

if TYPE_CHECKING:
    from raydl.streams.order import StreamOrder

_EPOCHS_KEPT = 4


class _Sent(NamedTuple):
    """The seating by which some steps were requested."""

    stop: int
    period: Period
    revision: int


class StreamDispatcher(Dispatcher):
    def __init__(self, order: StreamOrder, rank: Rank, link: Link | None, timeout: float) -> None:
        self._order = order
        own = StreamProgress()
        peers: Peers | None = None
        if link:
            peers = CoordinatedPeers(link, own)
        elif order.uses_coordinator(rank.part):
            peers = GroupPeers(rank, own, str(self._run), order.probes)
        self._sync = ProgressSync(own, rank, peers, Scout(order.data, order.seed, own), timeout)
        self._epochs: dict[int, StreamEpoch] = {}
        self._has_peers = peers is not None
        self._revisions: dict[int, int] = {}  # Of each epoch that a pass has read.
        self._outdated: set[int] = set()  # The epochs whose lanes may now end elsewhere.
        self._removed: list[Any] = []  # The sources that a remix has taken out.
        self._counted: dict[Lanes, int | None] = {}
        self._sent: deque[_Sent] = deque()

    def begin_pass(self, at: Position, has_changed: bool) -> None:
        """A lone rank always forgets where lanes ended. Peers must all do so at the same time."""
        if has_changed:
            self._counted = {}
        if (has_changed or not self._has_peers) and not self._order.data.repeat:
            self._outdated = set(self._revisions)
        self._revisions.setdefault(at.epoch, 0)
        if at.epoch in self._outdated and not at.step:
            self._outdated.remove(at.epoch)
            self._revisions[at.epoch] += 1

    @contextmanager
    def keeping_its_place(self) -> Iterator[None]:
        epochs = dict(self._epochs)
        try:
            yield
        finally:
            self._epochs = epochs

    def seek(self, at: Position, part: Slice, readers: int, cuts: list[int]) -> None:
        if not at.step:  # An epoch that was loaded from a state starts again.
            self._epochs.pop(at.epoch, None)
        self._epoch = self._epoch_at(at)
        positions = part.positions(part.batch_size)
        if cuts and self._epoch.lanes.number != part.lanes:  # It has those of a saved state.
            cuts = divide(positions, part.batch_size, self._epoch.lanes.number, readers)
        spans = itertools.pairwise(cuts or [0, len(positions)])
        self._own_by_reader = [positions[start:stop] for start, stop in spans]
        self._read_by_reader = [_with_partners(own, part) for own in self._own_by_reader]
        self._open_lanes: list[Collection[int]] = [() for _ in self._own_by_reader]
        self._runs: tuple[Period, list[dict[int, list[Run]]]] | None = None
        self._next = at
        self._next_to_confirm = at.step
        self._part = part
        self._sent.clear()

    def requests(self, steps: int, needed: bool) -> Requests | None:
        at = self._next
        seating = self._epoch.seating
        period = seating.period_at(at.step)
        if period.size < self._part.batch_size:
            if not needed and not period.runs:
                return None
            steps = 1
        steps = min(steps, period.stop - at.step)
        by_lane = self._lane_requests(period, at.step, needed)
        if by_lane is None:
            return None
        by_reader = {
            reader: self._request(reader, at, steps, own) for reader, own in enumerate(by_lane)
        }
        stops = [Position(at.epoch, at.step + number) for number in range(steps + 1)]
        self._next = stops[-1]
        self._open_lanes = [own.keys() for own in by_lane]
        if not self._order.data.repeat:
            self._sent.append(_Sent(self._next.step, period, seating.revision))
        return Requests(stops, by_reader)

    def without_rows(self, request: StreamRequest) -> StreamRequest:
        return request._replace(skips=True, pads=False)

    def history(self, at: Position) -> Lanes:
        return self._epoch_at(at).lanes if at.step else self._lanes_of(at.epoch)

    def follow(self, at: Position, progress: Sequence[Progress]) -> None:
        if not at.step:
            self._epochs.pop(at.epoch, None)
        epoch = self._epoch_at(at)
        for report in progress:
            self._sync.own.add(epoch.lanes, report)  # The replica has told the other ranks.
        epoch.note_ends()
        epoch.settle(at.step, check=lambda: None)

    def note(self, epoch: int, progress: Progress) -> None:
        self._sync.add(self._epoch.lanes, progress)
        self._epoch.note_ends()

    def confirm(self, at: Position, arrived: Collection[int], planned_size: int) -> Verdict | None:
        part = self._part
        if self._order.data.repeat:
            return Verdict(part.batch_size)
        while self._sent[0].stop <= at.step:
            self._sent.popleft()
        self._epoch.settle(at.step, check=lambda: self._require_as_sent(at.step))
        size = self._require_as_sent(at.step)
        self._next_to_confirm = at.step + 1
        if size == part.batch_size:
            return Verdict(size)
        if size and part.last_batch != "drop":
            return Verdict(size, self._requests_for_fillers(at, arrived))
        if not at.step:
            raise DataError(self._why_no_step(size))
        return None

    def has_step(self, at: Position, part: Slice) -> bool:
        needed_rows = part.batch_size if part.last_batch == "drop" else 1
        return self._epoch_at(at).has_rows(at.step, needed_rows)

    def describe(self, requests: Requests) -> str:
        return "a large shuffle_buffer, a strict filter or a replay makes it slow"

    def num_steps(self, epoch: int, part: Slice) -> int | None:
        counted = self._full_steps_and_rest(epoch, part)
        if counted is None:
            return None
        full_steps, left_over = counted
        return full_steps + (left_over > 0)

    def short_steps(self, epoch: int, part: Slice) -> list[int]:
        _, left_over = self._full_steps_and_rest(epoch, part) or (0, 0)
        return [left_over] if left_over else []

    def is_endless(self, epoch: int) -> bool:
        return self._order.data.repeat

    def save(self, at: Position, part: Slice) -> state.State:
        order = self._order
        with self._sync.saving():
            checkpoint = self._checkpoint(at, part)
        at = Position(checkpoint.lanes.epoch, checkpoint.step)
        begun = saving.as_begun(checkpoint, order.batch_size)
        is_regular = begun == order.as_begun(at.epoch, order.batch_size)
        saved = state.save(at, self._run, None if is_regular else begun, order.probes)
        saving.add_lanes(saved, checkpoint, order.data)
        if at.step and self._mix_record:
            removed = {"removed": self._removed} if checkpoint.lanes.remix else {}
            saved["mix"] = state.as_json(self._mix_record | removed)
            saved["format_version"] = 4
        return saved

    def restore(self, saved: state.SavedState, at: Position, part: Slice) -> None:
        order = self._order.of_version(saved["order_version"])
        if saved["fingerprint"].get("source") != self._run["source"]:
            order = order.of_version(order.latest_version)
        start = order.checkpoint_in(saved, at) if at.step else None
        self._order = order
        self._run = order.describe_run(order.batch_size)
        self._epochs = {}
        if start:
            start = start._replace(lanes=self._as_revised(start.lanes))
            self._epochs[at.epoch] = StreamEpoch(order.data, order.batch_size, start, self._sync)
        self._removed = state.as_json(saved.get("mix", {})).get("removed", [])

    @cached_property
    def _run(self) -> state.Fingerprint:
        return self._order.describe_run(self._order.batch_size)

    @cached_property
    def _mix_record(self) -> dict[str, Any] | None:
        mix = self._order.data.mix_within()
        return None if mix is None else remixing.record_of(self._order.data, mix)

    def _checkpoint(self, at: Position, part: Slice) -> Checkpoint:
        if not at.step:
            return Checkpoint.start_of(self._lanes_of(at.epoch))
        epoch = self._epoch_at(at)
        if at.step < epoch.start.step:
            raise ArgumentError(
                f"after= names a batch from before the loaded state, at step {epoch.start.step}."
            )
        epoch.settle(at.step - 1, check=lambda: None)  # The batch may be of an earlier pass.
        if at.step == epoch.start.step or self.has_step(at, part):
            return epoch.checkpoint(at.step)
        return Checkpoint.start_of(self._lanes_of(at.epoch + 1))

    def _epoch_at(self, at: Position) -> StreamEpoch:
        epoch = self._epochs.get(at.epoch)
        if epoch is None:
            start = Checkpoint.start_of(self._lanes_of(at.epoch))
            epoch = StreamEpoch(self._order.data, self._order.batch_size, start, self._sync)
            kept = [*self._epochs.items(), (at.epoch, epoch)][-_EPOCHS_KEPT:]
            self._epochs = dict(kept)
        return epoch

    def _lanes_of(self, epoch: int) -> Lanes:
        order = self._order
        return self._as_revised(Lanes(epoch, order.batch_size, order.lanes, order.version))

    def _as_revised(self, lanes: Lanes) -> Lanes:
        return lanes._replace(revision=self._revisions.get(lanes.epoch, 0))

    def _full_steps_and_rest(self, epoch: int, part: Slice) -> tuple[int, int] | None:
        """Returns the epoch's full steps and the rows of a short last one, if they are known."""
        known = self._epochs.get(epoch)
        start = Checkpoint.start_of(self._lanes_of(epoch))
        if known and part.rebatched:
            start = known.start
        rows = self._count_rows(start.lanes._replace(revision=0))
        if rows is None:
            return None
        full_steps, left_over = divmod(rows - sum(start.rows), part.batch_size)
        return start.step + full_steps, 0 if part.last_batch == "drop" else left_over

    def _count_rows(self, lanes: Lanes) -> int | None:
        if lanes not in self._counted:
            self._counted = {lanes: _rows_of_all_lanes(self._order, lanes)}
        return self._counted[lanes]

    def _runs_by_reader(self, period: Period) -> list[dict[int, list[Run]]]:
        if self._runs is None or self._runs[0] is not period:
            self._runs = (period, [runs_by_lane(period, each) for each in self._read_by_reader])
        return self._runs[1]

    def _lane_requests(
        self, period: Period, step: int, needed: bool
    ) -> list[dict[int, LaneRequest]] | None:
        """Returns them for each reader, or `None` in place of a wait that is not `needed`."""
        epoch = self._epoch
        runs_by_reader = self._runs_by_reader(period)
        new_lanes = [
            lane
            for runs, open_lanes in zip(runs_by_reader, self._open_lanes, strict=True)
            for lane in runs
            if lane not in open_lanes
        ]
        cursors = {}
        if new_lanes:
            cursors = epoch.cursors_at(step, new_lanes, may_wait=needed)
            if cursors.keys() < set(new_lanes):
                return None

        first_rows = period.rows_at(step).tolist()
        strides = period.strides.tolist()
        keep_from = [None] * len(strides)
        if not self._order.data.repeat and epoch.seating.lane_count > 1:
            keep_from = epoch.seating.rows_at(self._next_to_confirm).tolist()
        return [
            {
                lane: LaneRequest(
                    first_row=first_rows[lane],
                    stride=strides[lane],
                    runs=own,
                    cursor=None if lane in open_lanes else cursors[lane],
                    keep_from=keep_from[lane],
                )
                for lane, own in runs.items()
            }
            for runs, open_lanes in zip(runs_by_reader, self._open_lanes, strict=True)
        ]

    def _request(
        self, reader: int, at: Position, steps: int, by_lane: dict[int, LaneRequest]
    ) -> StreamRequest:
        own = self._own_by_reader[reader]
        positions = self._read_by_reader[reader]
        return StreamRequest(
            at=at,
            steps=steps,
            positions=positions,
            pads=self._part.last_batch == "pad",
            lanes=self._epoch.lanes,
            by_lane=by_lane,
            looks_ahead=self._part.last_batch == "drop" and not self._order.data.repeat,
            own=own if len(own) < len(positions) else None,
        )

    def _require_as_sent(self, step: int) -> int:
        """Raises unless the readers were asked for the step's own rows. Returns its global size."""
        seating = self._epoch.seating
        period = seating.period_at(step)
        sent = self._sent[0]
        has_changed = sent.revision != seating.revision
        if has_changed and self._rows_read(sent.period, step) != self._rows_read(period, step):
            raise StaleRequests
        return period.size

    def _rows_read(self, period: Period, step: int) -> list[tuple[int, int, range]]:
        """Returns a position, a lane and its rows for each run that this rank's readers have."""
        ends = self._sync.own.of(self._epoch.lanes).ends
        first_rows = period.rows_at(step).tolist()
        found = []
        for positions in self._read_by_reader:
            for lane, runs in runs_by_lane(period, positions).items():
                for position, length, _, offset in runs:
                    start = first_rows[lane] + offset
                    if rows := range(start, min(start + length, ends.get(lane, start + length))):
                        found.append((position, lane, rows))
        return found

    def _requests_for_fillers(
        self, at: Position, arrived: Collection[int]
    ) -> dict[int, StreamRequest]:
        """A reader without rows did not know that the step exists, so it has made no fillers."""
        empty = {}
        if self._part.last_batch == "pad":
            by_reader = enumerate(self._own_by_reader)
            empty = {reader: own for reader, own in by_reader if reader not in arrived}
        elif not arrived:
            empty = {0: self._own_by_reader[0][:1]}
        return {
            reader: StreamRequest(
                at=at,
                steps=1,
                positions=positions,
                pads=True,
                lanes=self._epoch.lanes,
                by_lane={},
                only_fillers=True,
            )
            for reader, positions in empty.items()
        }

    def _why_no_step(self, rows: int) -> str:
        if rows:
            return (
                f"Dropping short batches leaves no step of {self._order.data!r}, which has only "
                f"{rows} rows. Lower global_batch_size, or keep the short batch."
            )
        return (
            f"{self._order.data!r} has no rows: it is empty, or its filter or preprocess keeps "
            "nothing."
        )


def _rows_of_all_lanes(order: StreamOrder, lanes: Lanes) -> int | None:
    """Returns `None` at the first lane that cannot be counted cheaply."""
    total = 0
    with closing(ReadContext()) as context:
        for lane in range(lanes.number):
            rows = order.data.count_rows(lanes.spec(lane, order.seed, context))
            if rows is None:
                return None
            total += rows
    return total


def _with_partners(own: np.ndarray, part: Slice) -> np.ndarray:
    """Adds the neighbours that a transform mixes with these positions."""
    if part.group == 1:
        return own
    return np.intersect1d(part.groups_of(own), np.arange(part.batch_size))
