"""A prefetcher produces the batch at any position, and keeps its readers working on the next ones.

Everything under way can be thrown away and asked for again. That is how it seeks, how it recovers
from a dead reader, an error or Ctrl-C, and how it goes on after its readers have ended for lack of
work. All of that happens in the caller's thread. The transfer thread only joins, copies, pins and
normalizes the batches that have arrived, unless they are tiny.
"""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple, TypeVar, cast

from raydl.batching.targets import Target
from raydl.core import changes
from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.core.failure import Failure
from raydl.errors import RaydlError, StorageError, TooManyBadSamples
from raydl.order.base import Dispatcher, Request, Requests, StaleRequests
from raydl.order.position import Position
from raydl.order.slicing import Slice
from raydl.readers import idle_seconds
from raydl.runtime import idle
from raydl.runtime.crash_search import MOST_DEATHS, CrashSearch
from raydl.runtime.delivery import Delivery
from raydl.runtime.group_size import GroupSize
from raydl.runtime.link import CoordinatorLink
from raydl.runtime.metrics.counters import Metrics
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.plain_steps import PlainSteps
from raydl.runtime.pools.base import Call, CallLost, Pool
from raydl.runtime.pools.opening import open_pool
from raydl.runtime.raw_batch import RawBatch
from raydl.runtime.reader import Reply
from raydl.runtime.spec import ShardSpec

T = TypeVar("T")
_FEWEST_STEPS_A_SKIP = 8
_STEPS_A_LOOK = 8  # Looking for the coordinator's answer costs as much as a small step does.
_PLAIN_STEPS_A_LOOK = 32 * _STEPS_A_LOOK
# A smaller field is copied faster than two threads can hand the GIL back and forth.
_BYTES_FOR_A_THREAD = 1 << 16


class _SentGroup(NamedTuple):
    """Consecutive steps, and the calls that produce them."""

    requests: Requests
    calls: list[Call]


class _ArrivedGroup(NamedTuple):
    steps: deque[RawBatch] | PlainSteps  # Those that are not delivered yet.
    converting: Future[None] | None  # If the transfer thread has them.


class Prefetcher:
    """A group of steps is sent, then arrives, and is then delivered step by step."""

    def __init__(
        self,
        spec: ShardSpec,
        dispatcher: Dispatcher,
        link: CoordinatorLink | None,
        metrics: Metrics,
    ) -> None:
        self._spec = spec
        self._pipeline = spec.pipeline.for_shard(spec.micro_batching)
        self._dispatcher = dispatcher
        self._link = link
        self._metrics = metrics
        # The user's objects as the readers have them: as they were pickled, and then edited.
        self._snapshot = changes.Snapshot(spec.pipeline.user_objects())
        self._revision = spec.order.data.revision()
        self._edits: changes.Edits = {}
        if spec.readers.per_shard != 0:
            idle.make_room_in_a_notebook()
        self._use_pool(self._first_pool())
        self._buffers = BufferPool(IDLE_BUFFERS)
        self._transfer_thread = ThreadPoolExecutor(1, "raydl-transfer")
        # The arguments of `take` that the work under way is for.
        self._expected: tuple[Position, Slice, Target | None] | None = None
        self._sent: deque[_SentGroup] = deque()
        self._arrived: deque[_ArrivedGroup] = deque()
        self._is_within_group = False  # Whether the first of those has begun to be delivered.
        self._quiet_steps = 0  # The next so many of it are for `_take_quietly`.
        has_processes = self.pool.works_ahead or (link is not None and spec.order.has_indices)
        seconds = idle_seconds(spec.readers) if has_processes else math.inf
        self._idle_timer = idle.IdleTimer(seconds, self._end_idle_processes)

    def take(self, at: Position, part: Slice, target: Target, prefetch: int = 0) -> Delivery | None:
        """Returns the batch at a position, or `None` if its epoch has no such step.

        `prefetch` is the fewest batches to work ahead.
        """
        with self._idle_timer.lock:
            try:
                if self._quiet_steps and self._expected == (at, part, target):
                    try:
                        return self._take_quietly(part, target)
                    except StaleRequests:
                        self._discard_groups()
                return self._take(at, part, target, prefetch)
            finally:
                self._idle_timer.note_use()

    def skip(self, at: Position, part: Slice, steps: int) -> int:
        """Lets the readers of a stream pass over steps. Returns how many its epoch had."""
        with self._idle_timer.lock:
            try:
                return self._skip(at, part, stop=at.step + steps) - at.step
            finally:
                self._idle_timer.note_use()

    def pass_on_changes(self) -> bool:
        """Tells the readers what the user has changed. Returns False if that needs new readers."""
        order = self._spec.order
        if order.data.revision() != self._revision:
            return False
        snapshot = changes.Snapshot(self._pipeline.user_objects())
        changed = snapshot.changes_since(self._snapshot)
        if not changed:
            return True
        objects_in_source = len(order.data.user_objects())
        keeps_rows = not order.has_indices or order.data.traits.is_chunked
        if keeps_rows and any(number < objects_in_source for number, _ in changed):
            return False  # The lanes or chunks hold rows that are made already.
        if self.pool.works_ahead:  # Otherwise the reader has the user's very objects.
            edits = snapshot.as_edits(changed)
            if edits is None:
                return False
            self._edits = {**self._edits, **edits}
        self._snapshot = snapshot
        self._expected = None
        return True

    def start_over(self) -> None:
        """Makes the next `take` ask anew, even for the position that is expected."""
        self._expected = None

    def close(self) -> None:
        self._idle_timer.cancel()
        self._forget_groups()
        self._transfer_thread.shutdown()
        self.pool.close()

    def _first_pool(self) -> Pool:
        return open_pool(self._spec)

    def _use_pool(self, pool: Pool) -> None:
        self.pool = pool
        # Readers take turns with the groups. Where there are lanes, all work on each group.
        self._turns = 1 if pool.cuts else pool.count
        self._group_size = GroupSize(pool, self._spec.order.window_steps)

    def _note_arrival(self, stops: list[Position], replies: dict[int, Reply], waits: bool) -> None:
        """For a subclass. A group that `waits` for the transfer thread is unchanged until then."""

    def _note_filler(self, reader: int, reply: Reply) -> None:
        """For a subclass."""

    def _take_quietly(self, part: Slice, target: Target) -> Delivery | None:
        """Delivers a plain step before which nothing is to be sent or received."""
        self._expected = None
        self._quiet_steps -= 1
        delivery = self._deliver_plain(cast(PlainSteps, self._arrived[0].steps))
        if delivery:
            self._expected = (delivery.after, part, target)
        return delivery

    def _take(self, at: Position, part: Slice, target: Target, prefetch: int) -> Delivery | None:
        must_seek = self._expected not in ((at, part, target), (at, part, None))
        self._expected = None  # Until this succeeds, so that an error or Ctrl-C leads to a seek.
        delivery = self._persist(lambda: self._next(target, prefetch), at, part, must_seek)
        if delivery:
            self._expected = (delivery.after, part, target)
        return delivery

    def _skip(self, at: Position, part: Slice, stop: int) -> int:
        """Returns the step that it has reached."""
        is_under_way = self._expected is not None
        self._expected = None
        if is_under_way:
            self._discard_groups()
        unconfirmed: deque[Position] = deque()

        def has_step() -> bool:
            if not unconfirmed:
                unconfirmed.extend(self._send_skips(stop - at.step))
            try:
                return bool(unconfirmed and self._dispatcher.confirm(unconfirmed.popleft(), (), 0))
            except StaleRequests:
                unconfirmed.clear()
                raise

        must_seek = True
        while at.step < stop and self._persist(has_step, at, part, must_seek):
            at = Position(at.epoch, at.step + 1)
            must_seek = False
        if at.step == stop:  # The readers stand there, so any target can go on without a seek.
            self._expected = (at, part, None)
        return at.step

    def _send_skips(self, most: int) -> list[Position]:
        """Returns the steps that the readers have passed over."""
        steps = min(most, max(self._group_size.steps, _FEWEST_STEPS_A_SKIP))
        requests = self._dispatcher.requests(steps, needed=True)
        if requests is None:
            return []
        calls = [
            self._send(reader, self._dispatcher.without_rows(request))
            for reader, request in requests.by_reader.items()
        ]
        for call in calls:
            reply = self._receive(call, requests)
            if reply.error:
                raise reply.error
            for bad in reply.bad.values():
                self._metrics.add_bad_early(bad)
        return requests.stops[:-1]

    def _persist(self, work: Callable[[], T], at: Position, part: Slice, must_seek: bool) -> T:
        """Does the work of one step, and starts it again if its requests are stale or lost."""
        search: CrashSearch | None = None
        while True:
            self.pool.watched = search.watched if search else {}
            if must_seek:
                self._seek(at, part)
            try:
                return work()
            except StaleRequests:
                must_seek = True
                self._discard_groups()
            except CallLost as lost:
                must_seek = True
                if lost.dead:
                    search = search or CrashSearch()
                    self._note_deaths(lost, search, at)

    def _seek(self, at: Position, part: Slice) -> None:
        self._forget_groups()
        self.pool.forget_calls()
        self._dispatcher.seek(at, part, self.pool.count, self.pool.cuts)

    def _forget_groups(self) -> None:
        self._sent.clear()
        self._arrived.clear()
        self._quiet_steps = 0
        self._is_within_group = False

    def _discard_groups(self) -> None:
        """Takes from the work under way what the readers have found out, but not their rows."""
        for steps, _ in self._arrived:
            if not isinstance(steps, PlainSteps):
                self._metrics.add_bad_early([bad for step in steps for bad in step.bad])
        with suppress(CallLost):  # The next call finds that reader dead.
            for requests, calls in self._sent:
                for call in calls:
                    for bad in self._receive(call, requests).bad.values():
                        self._metrics.add_bad_early(bad)
        self._forget_groups()

    def _next(self, target: Target, prefetch: int) -> Delivery | None:
        if not self._arrived:
            if not self._sent and not self._send_group(needed=True):
                return None
            self._work_ahead(prefetch)
            self._receive_group(target)
        steps, converting = self._arrived[0]
        is_first_of_group = not self._is_within_group
        steps_left = len(steps) - 1
        self._is_within_group = steps_left > 0
        if not steps_left:
            self._arrived.popleft()
        if is_first_of_group or steps_left % _STEPS_A_LOOK == 0:
            self._work_ahead(prefetch)
        # Looking for replies costs as much as a small step does, so it is done twice a group.
        if steps_left in (0, self._group_size.steps // 2) and self._next_group_is_here():
            self._receive_group(target)
        if isinstance(steps, PlainSteps):
            self._quiet_steps = max(steps_left - 1, 0) % _PLAIN_STEPS_A_LOOK
            return self._deliver_plain(steps)
        if converting:
            converting.result()
        return self._deliver(steps.popleft(), target)

    def _send_group(self, needed: bool) -> bool:
        """Returns False if there is nothing to ask for. See `Dispatcher.requests` for `needed`."""
        requests = self._dispatcher.requests(self._group_size.steps, needed)
        if requests is None:
            return False
        calls = [self._send(reader, request) for reader, request in requests.by_reader.items()]
        self._sent.append(_SentGroup(requests, calls))
        return True

    def _send(self, reader: int, request: Request) -> Call:
        if self._edits:
            request = changes.Edited(request, self._edits)
        return self.pool.send(reader, request)

    def _work_ahead(self, prefetch: int) -> None:
        if not self.pool.works_ahead or self.pool.watched:
            return
        usual_groups = self._turns * self._spec.readers.prefetch
        requested_groups = math.ceil(prefetch / self._group_size.steps)
        groups = min(max(usual_groups, requested_groups), self._turns * self.pool.most_ahead)
        room = groups - self._groups_waiting()
        while len(self._sent) < room and self._send_group(needed=False):
            pass

    def _groups_waiting(self) -> int:
        """Counts the groups that have arrived, and of which nothing is delivered yet."""
        return len(self._arrived) - self._is_within_group

    def _next_group_is_here(self) -> bool:
        if not self._sent or self._groups_waiting():
            return False
        return all(map(self.pool.has_reply, self._sent[0].calls))

    def _receive_group(self, target: Target) -> None:
        requests, calls = self._sent.popleft()
        stops = requests.stops
        replies = {}
        for call in calls:
            reply = self._receive(call, requests)
            may_hide_steps = not reply.parts or not self.pool.works_ahead
            if len(stops) > 2 and may_hide_steps and _is_of_one_step(reply.error):
                self._group_size.go_singly_until(stops[-1])
                raise CallLost("the steps before an error come first")
            replies[call.reader] = reply
        plain = PlainSteps.if_possible(stops, replies, self._pipeline, target)
        self._group_size.adapt(reply, first_step=stops[0], is_plain=plain is not None)
        runs_user_code = self._pipeline.collation.runs_user_code
        waits = plain is None and self._uses_thread(target) and not runs_user_code
        self._note_arrival(stops, replies, waits)
        if plain:
            self._arrived.append(_ArrivedGroup(plain, converting=None))
            return

        batches = as_batches(stops, replies, is_in_pieces=bool(self.pool.cuts))
        converting = self._convert_ahead(batches, target)
        self._arrived.append(_ArrivedGroup(deque(batches), converting))

    def _receive(self, call: Call, requests: Requests) -> Reply:
        epoch, step = requests.stops[0]

        def describe() -> str:
            detail = self._dispatcher.describe(requests)
            return f"epoch {epoch}, step {step} of rank {self._spec.rank.number} ({detail})"

        reply = self.pool.receive(call, describe)
        self._metrics.add_reply(reply, self.pool)
        if reply.progress:
            self._dispatcher.note(epoch, reply.progress)
        return reply

    def _uses_thread(self, target: Target) -> bool:
        is_large = self._group_size.bytes_a_field > _BYTES_FOR_A_THREAD
        return self.pool.works_ahead and (target.uploads or is_large)

    def _convert_ahead(self, batches: list[RawBatch], target: Target) -> Future[None] | None:
        """Gives the batches to the transfer thread, if that is worth it."""
        if not self._uses_thread(target):
            return None
        pipeline = self._pipeline
        if pipeline.collation.runs_user_code:  # It is seeded through the global generators.
            for batch in batches:
                batch.join(pipeline, self._buffers)
        return self._transfer_thread.submit(_convert, batches, pipeline, target, self._buffers)

    def _deliver_plain(self, steps: PlainSteps) -> Delivery | None:
        at = steps.stops[steps.number]
        verdict = self._dispatcher.confirm(at, steps.readers, steps.planned_sizes[steps.number])
        return None if verdict is None else steps.deliver(verdict.global_size)

    def _deliver(self, raw: RawBatch, target: Target) -> Delivery | None:
        raw.raise_any_error()
        try:
            verdict = self._dispatcher.confirm(raw.at, raw.rows, raw.planned_size)
        except StaleRequests:
            self._metrics.add_bad_early(raw.bad)
            raise
        if verdict is None:
            return None
        for reader, request in verdict.fillers.items():
            requests = Requests([raw.at, raw.after], {reader: request})
            reply = self._receive(self._send(reader, request), requests)
            self._note_filler(reader, reply)
            raw.add(reader, reply, step=0, is_piece=bool(self.pool.cuts))
        raw.convert(self._pipeline, target, self._buffers)  # Unless that is done already.
        return raw.hand_over(verdict.global_size)

    def _note_deaths(self, lost: CallLost, search: CrashSearch, at: Position) -> None:
        """Counts the deaths, and raises an error once trying again makes no sense."""
        self._metrics.add_restarts(len(lost.dead))
        self._group_size.steps = 1
        for reader, last_report in lost.dead.items():
            search.note_death(reader, last_report)
        if search.culprit is not None:
            crash = RaydlError(
                "it ends its reader's process every time, by a crash or for lack of memory"
            )
            raise self._spec.order.data.error(search.culprit, Failure(crash)) from None
        if search.is_hopeless:
            raise RaydlError(
                f"Readers died {MOST_DEATHS} times at epoch {at.epoch}, step {at.step}, and no "
                f"one sample is to blame. They may lack memory. The last time: {lost}"
            ) from None

    def _end_idle_processes(self) -> None:
        """Frees what the next `take` can start again. The idle timer's thread calls this.

        The pool stays, so the new readers are like the old ones: they have the same device, and
        the user's objects as those were when the pass began.
        """
        order = self._spec.order
        would_replay_rows = self._expected and not order.has_indices and order.replays_to_seek()
        if would_replay_rows and self._spec.readers.idle_timeout is None:
            return  # Finding its place again could take as long as the epoch has so far.
        self._expected = None
        self._forget_groups()
        self._buffers = BufferPool(IDLE_BUFFERS)
        self.pool.stop_readers()
        self._metrics.note_start()
        # A stream's coordinator stays, because other ranks may still ask it about our lanes. So
        # does one whose successor would have to replay a sampler from epoch 0.
        if self._link and order.has_indices and not order.replays_to_seek():
            self._dispatcher.forget()
            self._link.close()


def as_batches(
    stops: list[Position], replies: dict[int, Reply], is_in_pieces: bool
) -> list[RawBatch]:
    batches = list(map(RawBatch, stops, stops[1:]))
    for reader, reply in replies.items():
        for step, batch in enumerate(batches):
            batch.add(reader, reply, step, is_piece=is_in_pieces)
    return batches


def _is_of_one_step(error: BaseException | None) -> bool:
    """An outage and a rate of bad samples are not, and reading again would only put them off."""
    return error is not None and type(error) not in (StorageError, TooManyBadSamples)


def _convert(
    batches: list[RawBatch], pipeline: Pipeline, target: Target, buffers: BufferPool
) -> None:
    for batch in batches:
        batch.convert(pipeline, target, buffers)
