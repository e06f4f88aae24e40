"""In a shard, this asks the readers for a stream's rows, and finds out where the stream ends."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from raydl.core.randomness import key
from raydl.errors import DataError, StateMismatchError, warn
from raydl.order import state
from raydl.order.base import Dispatcher, Link, Rank, Requests, Verdict
from raydl.order.lane_layout import lanes_of
from raydl.order.position import Position
from raydl.order.slicing import Rebatched, Slice
from raydl.streams.cursors import LaneCursor
from raydl.streams.row_reader import StreamRequest
from raydl.streams.sync.peers import CoordinatedPeers, Peers, SeparatePeers
from raydl.streams.sync.progress import Lanes, Progress
from raydl.streams.sync.progress_sync import ProgressSync

if TYPE_CHECKING:
    from raydl.streams.order import StreamOrder


class StreamDispatcher(Dispatcher):
    def __init__(self, order: StreamOrder, rank: Rank, link: Link | None, timeout: float) -> None:
        self._order = order
        self._has_peers = order.uses_coordinator(rank.part)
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
        self._positions_by_reader = [positions[start:stop] for start, stop in spans]
        self._next = at
        self._part = part
        self._has_moved = True

    def requests(self, steps: int, needed: bool) -> Requests:
        at = self._next
        by_reader = {
            reader: self._request(at, steps, positions)
            for reader, positions in enumerate(self._positions_by_reader)
        }
        stops = [Position(at.epoch, at.step + number) for number in range(steps + 1)]
        self._next = stops[-1]
        self._has_moved = False
        return Requests(stops, by_reader)

    def note(self, epoch: int, progress: Progress) -> None:
        self._sync.add(self._lanes_of(epoch, self._part), progress)

    def confirm(self, at: Position, arrived: Collection[int], planned_size: int) -> Verdict | None:
        if self._order.data.repeat:
            return Verdict(self._part.batch_size)
        if not self.has_step(at, self._part):
            self._check_the_end(at)
            return None
        return Verdict(self._global_size(at), self._requests_for_fillers(at, arrived))

    def has_step(self, at: Position, part: Slice) -> bool:
        if self._order.data.repeat:
            return True
        needs_every_lane = part.last_batch == "drop"
        if needs_every_lane:
            rows = [stop - 1 for stop in self._first_rows(_after(at), part)]
        else:
            rows = self._first_rows(at, part)
        lanes = self._lanes_of(at.epoch, part)
        return self._sync.has_rows(lanes, dict(enumerate(rows)), needs_every_lane, at.step)

    def describe(self, requests: Requests) -> str:
        return "a large shuffle_buffer, a strict filter or a replay makes it slow"

    def num_steps(self, epoch: int, part: Slice) -> None:
        return None

    def is_endless(self, epoch: int) -> bool:
        return self._order.data.repeat

    def save(self, at: Position, part: Slice) -> state.State:
        if at.step and at != self._restored and not self.has_step(at, part):
            at = Position(at.epoch + 1, 0)
        rows = self._first_rows(at, part) if at.step else []  # The beginning needs no cursor.
        lanes = self._lanes_of(at.epoch, part)
        cursors = self._sync.windows(lanes, dict(enumerate(rows)), at.step)
        saved = state.save(at, self._run, part.rebatched, self._order.probes)
        saved["lanes"] = state.as_json([cursors[lane].saved() for lane in sorted(cursors)])
        if at.step:
            formats = [stream.cursor_format for _, stream in self._order.data.named_streams()]
            saved["format_version"] = max(saved["format_version"], *formats)
        return saved

    def restore(self, saved: Mapping[str, Any], at: Position, part: Slice) -> None:
        lanes = self._lanes_of(at.epoch, part)
        try:
            progress = self._progress_in(saved, at, part) if at.step else {}
        except (KeyError, TypeError, ValueError):
            message = f"The state lacks the cursors of {lanes.number} lanes."
            raise StateMismatchError(message) from None
        self._sync.add(lanes, progress)
        self._restored = at

    @cached_property
    def _run(self) -> state.Fingerprint:
        return self._order.describe_run(self._order.batch_size)

    def _progress_in(self, saved: Mapping[str, Any], at: Position, part: Slice) -> Progress:
        cursors = state.as_json(saved["lanes"])
        rows = self._first_rows(at, part)
        progress = {}
        for lane, (cursor, row) in enumerate(zip(cursors, rows, strict=True)):
            self._order.data.check_saved(cursor)
            progress[lane] = [LaneCursor.restored(cursor, row)]
        return progress

    def _request(self, at: Position, steps: int, own: np.ndarray) -> StreamRequest:
        """Returns the request for the reader that has these positions."""
        part = self._part
        lanes = self._lanes_of(at.epoch, part)
        first_rows = self._first_rows(at, part)
        positions = own
        if part.group > 1:  # A transform mixes neighbours, which may be another reader's.
            positions = np.intersect1d(part.groups_of(own), np.arange(part.batch_size))
        cursors = None
        if self._has_moved:
            read = np.unique(lanes_of(positions, part.batch_size, lanes.number)).tolist()
            cursors = self._sync.windows(lanes, {lane: first_rows[lane] for lane in read}, at.step)
        return StreamRequest(
            at=at,
            steps=steps,
            positions=positions,
            pads=part.last_batch == "pad",
            lanes=lanes,
            first_rows=first_rows,
            cursors=cursors,
            own=own if len(own) < len(positions) else None,
        )

    def _requests_for_fillers(
        self, at: Position, arrived: Collection[int]
    ) -> dict[int, StreamRequest]:
        """A reader without rows did not know that the step exists, so it has made no fillers."""
        empty = {}
        if self._part.last_batch == "pad":
            by_reader = enumerate(self._positions_by_reader)
            empty = {reader: own for reader, own in by_reader if reader not in arrived}
        elif not arrived:
            empty = {0: self._positions_by_reader[0][:1]}
        return {
            reader: StreamRequest(
                at=at,
                steps=1,
                positions=positions,
                pads=True,
                lanes=self._lanes_of(at.epoch, self._part),
                first_rows=self._first_rows(at, self._part),
                only_fillers=True,
            )
            for reader, positions in empty.items()
        }

    def _global_size(self, at: Position) -> int | None:
        """Counts the step's rows over all ranks, unless that would mean a wait for the others."""
        part = self._part
        if part.last_batch == "drop":
            return part.batch_size
        if self._has_peers:
            return None
        progress = self._sync.own.of(self._lanes_of(at.epoch, part))
        return progress.count(self._first_rows(at, part), self._first_rows(_after(at), part))

    def _check_the_end(self, at: Position) -> None:
        """Raises if the epoch had no step, and warns once if it has left rows out."""
        progress = self._sync.own.of(self._lanes_of(at.epoch, self._part))
        rows = dict(enumerate(self._first_rows(at, self._part)))
        leaves_rows = progress.has_rows(rows, every=False) is not False
        if not at.step:
            raise DataError(self._why_no_step(leaves_rows))
        if self._part.last_batch == "drop" and leaves_rows and not self._has_warned:
            self._has_warned = True
            warn(
                f'last_batch="drop" ends the stream after {at.step} steps, where its first '
                'lane runs out. The rest is left out; "partial" and "pad" deliver every row.'
            )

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

    def _as_begun(self, epoch: int, part: Slice) -> Rebatched:
        """An epoch keeps the lanes of the batch size with which it began."""
        if part.rebatched is not None and part.rebatched.epoch == epoch:
            return part.rebatched
        return Rebatched(epoch, part.batch_size, shifts=(0,) * self._order.lanes)

    def _lanes_of(self, epoch: int, part: Slice) -> Lanes:
        begun = self._as_begun(epoch, part)
        return Lanes(epoch, begun.batch_size, len(begun.shifts))

    def _first_rows(self, at: Position, part: Slice) -> list[int]:
        """Returns the number of each lane's first row in this step."""
        return self._as_begun(at.epoch, part).rows(at.step, part.batch_size)


def _after(at: Position) -> Position:
    return Position(at.epoch, at.step + 1)
