"""The prefetcher of a rank that has replicas on its node.

The first of them to want a batch starts readers, and puts their replies on a `Shelf`. The others
make their batches from those. Sharing only saves work: a replica that does not get a step in time
starts readers of its own, which give the same bytes, and ends them once it is back in step.
"""

from __future__ import annotations

import pickle
import uuid
import weakref
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

from ray import cloudpickle

from raydl.batching.targets import Target
from raydl.core.randomness import key as hashed
from raydl.order.base import Dispatcher, Progress, Request, Requests
from raydl.order.position import Position
from raydl.order.slicing import Slice
from raydl.runtime import agreement
from raydl.runtime.delivery import Delivery
from raydl.runtime.link import CoordinatorLink
from raydl.runtime.metrics.counters import Metrics
from raydl.runtime.pools.base import FROM_A_REPLICA, Call, Describe, Pool
from raydl.runtime.pools.opening import open_pool
from raydl.runtime.prefetcher import Prefetcher, as_batches
from raydl.runtime.raw_batch import RawBatch
from raydl.runtime.reader import Reply
from raydl.runtime.replicas import likeness, shelf
from raydl.runtime.replicas.shelf import Found, KeeperLost, Key, Shelf, Visitor
from raydl.runtime.spec import ShardSpec

_FEWEST_STEPS_ALONE = 16  # It doubles each time, so that a replica that keeps lagging stays alone.
_SECONDS_FOR_THE_NEXT_GROUP = 0.05  # The keeper receives it as it delivers the step before.


class _Group(NamedTuple):
    """An entry of the shelf."""

    stops: list[Position]
    replies: dict[int, Reply]
    is_in_pieces: bool
    bytes_a_field: float


class _Confirmed(NamedTuple):
    """The note of a finite stream's step. Until then, its rows may turn out to be wrong."""

    global_size: int | None  # `None` if the epoch has no such step.
    fillers: dict[int, bytes]  # A pickled reply, by reader.
    progress: list[Progress]  # Since the step before.


class _Held(NamedTuple):
    """A group from the shelf, of which some steps are still to be delivered."""

    serial: str
    run: int
    target: Target
    group: _Group
    batches: dict[Position, RawBatch]
    converting: Future[None] | None


class _NotShared(Exception):
    """This replica must read the step itself."""


class _NoReaders(Pool):
    count = 0
    works_ahead = True
    transport = FROM_A_REPLICA

    def __init__(self, spec: ShardSpec) -> None:
        super().__init__()
        self.config = spec.reader_config(threads=0, phase="whole")

    def send(self, reader: int, request: Request) -> Call:
        raise NotImplementedError

    def receive(self, call: Call, describe: Describe) -> Reply:
        raise NotImplementedError

    def close(self) -> None:
        pass


class ReplicaPrefetcher(Prefetcher):
    def __init__(
        self,
        spec: ShardSpec,
        dispatcher: Dispatcher,
        link: CoordinatorLink | None,
        metrics: Metrics,
    ) -> None:
        self._likeness = likeness.digest_of(spec)
        job = ""
        if not spec.may_start_ray:  # Its name is only a number, which other jobs have too.
            _, job = agreement.first_answer(spec, "job", uuid.uuid4().hex)
        part = spec.rank.part
        self._name = f"{hashed(job, spec.shared_as, part.number, part.count, self._likeness):x}"
        self._needs_notes = not spec.order.knows_global_size
        self._side: Shelf | Visitor | None = None
        self._key = Key(0, Position(0, 0))  # Of the latest step.
        # As the keeper:
        self._fillers: dict[int, bytes] = {}
        self._progress: list[Progress] = []
        # As a visitor:
        self._held: _Held | None = None
        self._upcoming: Future[_Held | None] | None = None
        self._followed = ""  # The serial of the latest group that the dispatcher knows of.
        self._steps_alone = _FEWEST_STEPS_ALONE
        self._steps_until_a_look = 0  # If above 0, it reads for itself.
        super().__init__(spec, dispatcher, link, metrics)

    def take(self, at: Position, part: Slice, target: Target, prefetch: int = 0) -> Delivery | None:
        with self._idle_timer.lock:
            key = Key(hashed(self._likeness, repr((part, self._dispatcher.history(at)))), at)
            try:
                with suppress(_NotShared):
                    return self._take_from_the_shelf(key, target)
                return self._read(key, part, target, prefetch)
            finally:
                self._key = key
                self._idle_timer.note_use()

    def skip(self, at: Position, part: Slice, steps: int) -> int:
        """Each replica's own readers pass over the steps, since those leave nothing to share."""
        with self._idle_timer.lock:
            self._forget_held()
            self._start_readers()
            return super().skip(at, part, steps)

    def pass_on_changes(self) -> bool:
        before = self._snapshot
        can_go_on = super().pass_on_changes()
        if self._snapshot is not before:
            self._likeness = likeness.digest_of(self._spec)
        return can_go_on

    def close(self) -> None:
        super().close()
        self._leave()

    def _first_pool(self) -> Pool:
        return _NoReaders(self._spec)

    def _join(self) -> None:
        self._side = shelf.join(self._name, self._spec.readers.timeout)
        self._steps_until_a_look = 0 if self._side else self._steps_alone
        if self._side:
            weakref.finalize(self, self._side.close).atexit = False

    def _leave(self) -> None:
        self._forget_held()
        if self._side:
            self._side.close()
        self._side = None

    # As the keeper, or alone.

    def _read(self, key: Key, part: Slice, target: Target, prefetch: int) -> Delivery | None:
        if key.run != self._key.run:
            self._progress = []
        self._key = key
        if not isinstance(self._side, Shelf):
            self._start_readers()
            return super().take(key.at, part, target, prefetch)
        with self._side.making(key):
            self._start_readers()
            self._fillers = {}
            delivery = super().take(key.at, part, target, prefetch)
            if self._needs_notes:
                if delivery is None:
                    self._side.put(key.run, [key.at], _Group([key.at], {}, False, 0))
                size = delivery.global_size if delivery else None
                self._side.attach(key, _Confirmed(size, self._fillers, self._progress))
                self._progress = []
            return delivery

    def _start_readers(self) -> None:
        if isinstance(self.pool, _NoReaders):
            self._use_pool(open_pool(self._spec))
            self._metrics.note_readers(self.pool)

    def _receive(self, call: Call, requests: Requests) -> Reply:
        reply = super()._receive(call, requests)
        if reply.progress and self._needs_notes and isinstance(self._side, Shelf):
            self._progress.append(reply.progress)
        return reply

    def _note_arrival(self, stops: list[Position], replies: dict[int, Reply], waits: bool) -> None:
        if not isinstance(self._side, Shelf) or any(reply.error for reply in replies.values()):
            return
        group = _Group(stops, replies, bool(self.pool.cuts), self._group_size.bytes_a_field)
        if waits:
            self._transfer_thread.submit(self._side.put, self._key.run, stops[:-1], group)
        else:
            self._side.put(self._key.run, stops[:-1], group)

    def _note_filler(self, reader: int, reply: Reply) -> None:
        if reply.error is None:
            self._fillers[reader] = cloudpickle.dumps(reply)

    # As a visitor.

    def _take_from_the_shelf(self, key: Key, target: Target) -> Delivery | None:
        """Raises `_NotShared` if this is the keeper, or if the keeper does not have the step."""
        if self._steps_until_a_look > 1:
            self._steps_until_a_look -= 1
            raise _NotShared
        for _ in range(2):  # If the keeper has died, another replica may have taken its place.
            if self._side is None:
                self._join()
            if not isinstance(self._side, Visitor):
                raise _NotShared
            try:
                if self._steps_until_a_look and not self._side.look_for(self._key):
                    break
                return self._visit(self._side, key, target)
            except KeeperLost:
                self._leave()
            except _NotShared:
                break
        self._forget_held()
        self._steps_until_a_look = self._steps_alone
        self._steps_alone *= 2
        raise _NotShared

    def _visit(self, visitor: Visitor, key: Key, target: Target) -> Delivery | None:
        held = self._held_for(key, target)
        confirmed = None
        if held is None or self._needs_notes:
            found = visitor.wait_for(key, self._needs_notes, held.serial if held else None)
            if found is None:
                raise _NotShared
            confirmed = found.note
            if found.value is not None:
                held = self._hold(found, key, target)
        assert held
        self._held = held
        self._end_own_readers()

        if confirmed:
            self._dispatcher.follow(key.at, confirmed.progress)
            if confirmed.global_size is None:
                return None
        elif held.serial != self._followed:
            self._followed = held.serial
            progress = [reply.progress for reply in held.group.replies.values() if reply.progress]
            self._dispatcher.follow(key.at, progress)
        if held.converting:
            held.converting.result()
        raw = held.batches.pop(key.at)
        for reader, reply in confirmed.fillers.items() if confirmed else ():
            raw.add(reader, pickle.loads(reply), step=0, is_piece=held.group.is_in_pieces)
        raw.convert(self._pipeline, target, self._buffers)  # Unless that is done already.
        if not held.batches and not self._needs_notes:
            next_key = key._replace(at=raw.after)
            self._upcoming = self._transfer_thread.submit(self._fetch, visitor, next_key, target)
        return raw.hand_over(confirmed.global_size if confirmed else raw.planned_size)

    def _held_for(self, key: Key, target: Target) -> _Held | None:
        if self._upcoming:
            self._held = self._upcoming.result()
            self._upcoming = None
        held = self._held
        if held and (held.run, held.target) == (key.run, target) and key.at in held.batches:
            return held
        return None

    def _hold(self, found: Found, key: Key, target: Target) -> _Held:
        held = _held_of(found, key, target)
        self._group_size.bytes_a_field = held.group.bytes_a_field
        return held._replace(converting=self._convert_ahead(list(held.batches.values()), target))

    def _fetch(self, visitor: Visitor, key: Key, target: Target) -> _Held | None:
        """Runs in the transfer thread, while the loop trains on the step before."""
        found = visitor.look_for(key, _SECONDS_FOR_THE_NEXT_GROUP)
        if found is None:
            return None
        held = _held_of(found, key, target)
        if not self._pipeline.collation.runs_user_code and self._uses_thread(target):
            for batch in held.batches.values():
                batch.convert(self._pipeline, target, self._buffers)
        return held

    def _forget_held(self) -> None:
        if self._upcoming:
            with suppress(KeeperLost):
                self._upcoming.result()
        self._upcoming = None
        self._held = None

    def _end_own_readers(self) -> None:
        self._steps_until_a_look = 0
        if not isinstance(self.pool, _NoReaders):
            self._expected = None
            self._forget_groups()
            self.pool.close()
            self._use_pool(_NoReaders(self._spec))
            self._metrics.note_readers(self.pool)

    def _end_idle_processes(self) -> None:
        super()._end_idle_processes()
        self._forget_held()
        if isinstance(self._side, Shelf) and self._expected is None:
            self._side.clear()


def _held_of(found: Found, key: Key, target: Target) -> _Held:
    """Takes the group's steps from the one that was asked for on."""
    group = found.value
    batches = as_batches(group.stops, group.replies, group.is_in_pieces)
    by_position = {batch.at: batch for batch in batches if batch.at >= key.at}
    return _Held(found.serial, key.run, target, group, by_position, converting=None)
