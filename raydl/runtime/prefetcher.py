"""A prefetcher produces the batch at any position, and keeps its readers working on the next ones.

Everything under way can be thrown away and asked for again. That is how it seeks, and how it
recovers from a dead reader, an error or Ctrl-C. All of that happens in the caller's thread. Another
thread only joins, copies, pins and normalizes the batches that have arrived, unless they are tiny.
"""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from raydl.batching.targets import Target
from raydl.core import changes, tree
from raydl.core.bad_samples import BadSample
from raydl.core.buffers import IDLE_BUFFERS, BufferPool
from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.failure import Failure
from raydl.core.tree import Tree
from raydl.errors import RaydlError, StorageError, TooManyBadSamples
from raydl.order.base import Dispatcher, Request, Requests
from raydl.order.position import Position
from raydl.order.slicing import Slice
from raydl.order.step_rows import StepRows
from raydl.runtime.crash_search import MOST_DEATHS, CrashSearch
from raydl.runtime.metrics.counters import Metrics
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.pools.base import Call, CallLost
from raydl.runtime.pools.opening import open_pool
from raydl.runtime.raw_batch import RawBatch
from raydl.runtime.reader import Reply
from raydl.runtime.spec import ShardSpec

# An actor call costs about a millisecond, so cheap steps travel together, up to these limits.
_SECONDS_A_CALL = 0.05  # For each reader that has a piece of the steps.
_MOST_SECONDS_A_CALL = 0.25  # Plain columns get this many, since picking them has more fixed costs.
_BYTES_A_CALL = 24 << 20
_STEPS_A_CALL = 128
_STEPS_IN_ANY_WINDOW = 16  # So many may travel together, however small the shuffle's window.
_STEPS_A_LOOK = 8  # Looking for the coordinator's answer costs as much as a small step does.
# A smaller field is copied faster than two threads can hand the GIL back and forth.
_BYTES_FOR_A_THREAD = 1 << 16


class Delivery(NamedTuple):
    batch: Any
    columns: Columns
    rows: StepRows
    after: Position  # Where the run goes on.
    global_size: int | None
    bad: Sequence[BadSample]
    transfer_seconds: float


class _Sent(NamedTuple):
    """Consecutive steps, and the calls that produce them."""

    requests: Requests
    calls: list[Call]


class _Arrived(NamedTuple):
    batches: deque[RawBatch]
    converting: Future[None] | None


class Prefetcher:
    def __init__(self, spec: ShardSpec, dispatcher: Dispatcher, metrics: Metrics) -> None:
        self._known = changes.Snapshot(spec.pipeline.user_objects())  # As the readers have them.
        self._revision = spec.order.data.revision()
        self._edits: changes.Edits = {}
        self.pool = open_pool(spec)
        self._spec, self._dispatcher, self._metrics = spec, dispatcher, metrics
        # Readers take turns with groups of steps. Where there are lanes, all work on each group.
        self._turns = 1 if self.pool.cuts else self.pool.count
        self._buffers = BufferPool(IDLE_BUFFERS)
        self._thread = ThreadPoolExecutor(1, "raydl-transfer")
        self._expected: tuple[Position, Slice, Target] | None = None
        self._sent: deque[_Sent] = deque()
        self._arrived: deque[_Arrived] = deque()
        self._is_within_group = False  # Whether the first of those has begun to be delivered.
        self._steps_a_call, self._bytes_a_field = 1, 0.0
        self._most_steps, self._singly_until = _STEPS_A_CALL, Position(0, 0)
        if (window := spec.order.window_steps) and not self.pool.works_ahead:
            # A group holds all its chunks at once, here in the caller's memory.
            self._most_steps = min(max(window // 2, _STEPS_IN_ANY_WINDOW), _STEPS_A_CALL)

    def take(self, at: Position, part: Slice, target: Target, prefetch: int = 0) -> Delivery | None:
        """The batch at a position, or `None` if its epoch has no such step."""
        expected, self._expected = self._expected, None
        search: CrashSearch | None = None
        while True:
            self.pool.watched = search.watched if search else {}
            if expected != (at, part, target):
                self._forget()
                self.pool.forget_calls()
                self._dispatcher.seek(at, part, self.pool.count, self.pool.cuts)
            try:
                delivery = self._next(target, prefetch)
                break
            except CallLost as lost:
                expected = None
                if lost.dead:
                    self._metrics.counts["restarts"] += len(lost.dead)
                    self._steps_a_call, search = 1, search or CrashSearch()
                    for reader, last_report in lost.dead.items():
                        search.note_death(reader, last_report)
                    self._give_up_if_hopeless(search, at, str(lost))
        if delivery:
            self._expected = (delivery.after, part, target)
        return delivery

    def catch_up(self) -> bool:
        """Passes on what the user has changed. Returns False if that needs new readers."""
        order = self._spec.order
        if order.data.revision() != self._revision:
            return False
        now = changes.Snapshot(self._spec.pipeline.user_objects())
        changed = now.changes_since(self._known)
        if not changed:
            return True
        in_source = len(order.data.user_objects())
        if not order.has_indices and any(number < in_source for number, _ in changed):
            return False  # Their lanes hold rows that are made already.
        if self.pool.works_ahead:  # Otherwise the reader has the user's very objects.
            if (edits := now.as_edits(changed)) is None:
                return False
            self._edits = {**self._edits, **edits}
        self._known = now
        self._expected = None
        return True

    def close(self) -> None:
        self._forget()
        self._thread.shutdown()
        self.pool.close()

    def _forget(self) -> None:
        self._sent.clear()
        self._arrived.clear()
        self._is_within_group = False

    def _next(self, target: Target, prefetch: int) -> Delivery | None:
        if not self._arrived:
            if not (self._sent or self._send(needed=True)):
                return None
            self._work_ahead(prefetch)
            self._receive(target)
        batches, converting = self._arrived[0]
        is_first = not self._is_within_group
        raw, self._is_within_group = batches.popleft(), bool(batches)
        if not batches:
            self._arrived.popleft()
        if is_first or len(batches) % _STEPS_A_LOOK == 0:
            self._work_ahead(prefetch)
        # Looking costs as much as a small step does, so it is done twice a group.
        if len(batches) in (0, self._steps_a_call // 2) and self._next_group_is_here():
            self._receive(target)
        if converting:
            converting.result()
        return self._deliver(raw, target)

    def _send(self, needed: bool) -> bool:
        requests = self._dispatcher.requests(self._steps_a_call, needed)
        if requests:
            calls = [self._call(*each) for each in requests.by_reader.items()]
            self._sent.append(_Sent(requests, calls))
        return requests is not None

    def _call(self, reader: int, request: Request) -> Call:
        if self._edits:
            request = changes.Edited(request, self._edits)
        return self.pool.send(reader, request)

    def _groups_waiting(self) -> int:
        """Those that have arrived, and of which nothing is delivered yet."""
        return len(self._arrived) - self._is_within_group

    def _work_ahead(self, prefetch: int) -> None:
        if not self.pool.works_ahead or self.pool.watched:
            return
        wanted = max(self._turns * self._spec.readers.prefetch, -(-prefetch // self._steps_a_call))
        room = min(wanted, self._turns * self.pool.most_ahead) - self._groups_waiting()
        while len(self._sent) < room and self._send(needed=False):
            pass

    def _next_group_is_here(self) -> bool:
        if not self._sent or self._groups_waiting():
            return False
        return all(map(self.pool.has_reply, self._sent[0].calls))

    def _receive(self, target: Target) -> None:
        requests, calls = self._sent.popleft()
        batches = list(map(RawBatch, requests.stops, requests.stops[1:]))
        for call in calls:
            reply = self._reply(call, requests)
            if len(batches) > 1 and not self.pool.works_ahead and _is_of_one_step(reply.error):
                self._steps_a_call, self._singly_until = 1, requests.stops[-1]
                raise CallLost("the steps before an error come first")
            for step, batch in enumerate(batches):
                batch.add(call.reader, reply, step, bool(self.pool.cuts))
        converting, pipeline = None, self._spec.pipeline
        # In this process only plain columns are read in groups, and not where one has failed.
        if self.pool.works_ahead or not (reply.is_cut or requests.stops[0] < self._singly_until):
            self._adapt(reply)
        else:
            self._steps_a_call = 1
        if self.pool.works_ahead and (target.uploads or self._bytes_a_field > _BYTES_FOR_A_THREAD):
            if pipeline.collation.runs_user_code:  # It is seeded through the global generators.
                for batch in batches:
                    batch.join(pipeline, self._buffers)
            converting = self._thread.submit(_convert, batches, pipeline, target, self._buffers)
        self._arrived.append(_Arrived(deque(batches), converting))

    def _reply(self, call: Call, requests: Requests) -> Reply:
        epoch, step = requests.stops[0]

        def awaited() -> str:
            detail = self._dispatcher.describe(requests)
            return f"epoch {epoch}, step {step} of rank {self._spec.rank.number} ({detail})"

        reply = self.pool.receive(call, awaited)
        self._metrics.add_reply(reply, self.pool)
        if reply.progress:
            self._dispatcher.note(epoch, reply.progress)
        return reply

    def _deliver(self, raw: RawBatch, target: Target) -> Delivery | None:
        raw.raise_any_error()
        verdict = self._dispatcher.confirm(raw.at, raw.rows)
        if verdict is None:
            return None
        for reader, request in verdict.fillers.items():
            requests = Requests([raw.at, raw.after], {reader: request})
            reply = self._reply(self._call(reader, request), requests)
            raw.add(reader, reply, 0, bool(self.pool.cuts))
        raw.convert(self._spec.pipeline, target, self._buffers)  # Unless that is done already.
        return Delivery(*raw.hand_over(), raw.after, verdict.global_size, raw.bad, raw.seconds)

    def _adapt(self, reply: Reply) -> None:
        if reply.rows is None or not reply.parts:
            return
        steps = len(reply.rows.steps)
        seconds_a_step = max(reply.seconds / steps, 1e-6)
        fields = reply.parts[0].fields
        bytes_a_step = _size(fields) / (1 if reply.is_cut else steps)
        self._bytes_a_field = bytes_a_step / max(len(list(tree.leaves(fields))), 1)
        pieces = max(len(self.pool.cuts) - 1, 1) if reply.is_cut else math.inf
        seconds = min(_SECONDS_A_CALL * pieces, _MOST_SECONDS_A_CALL)
        affordable = min(seconds / seconds_a_step, _BYTES_A_CALL / bytes_a_step)
        # By halves and doubles, since one call may have paid for the chunks of many.
        near = min(max(affordable, self._steps_a_call / 2), 2 * self._steps_a_call)
        self._steps_a_call = int(max(min(near, self._most_steps), 1))

    def _give_up_if_hopeless(self, search: CrashSearch, at: Position, reason: str) -> None:
        if search.culprit is not None:
            crash = RaydlError(
                "it ends its reader's process every time, by a crash or for lack of memory"
            )
            raise self._spec.order.data.error(search.culprit, Failure(crash)) from None
        if search.is_hopeless:
            raise RaydlError(
                f"Readers died {MOST_DEATHS} times at epoch {at.epoch}, step {at.step}, and no "
                f"one sample is to blame. They may lack memory. The last time: {reason}"
            ) from None


def _is_of_one_step(error: BaseException | None) -> bool:
    """An outage and a rate of bad samples are not, and reading again would only put them off."""
    return error is not None and type(error) not in (StorageError, TooManyBadSamples)


def _convert(batches: list[RawBatch], pipeline: Pipeline, target: Target, pool: BufferPool) -> None:
    for batch in batches:
        batch.convert(pipeline, target, pool)


def _size(fields: Tree) -> int:
    """Roughly the bytes."""
    total = 1
    for _, leaf in tree.leaves(fields):
        if isinstance(leaf, PerSample):
            total += len(leaf) and len(leaf) * _size(leaf.values[0])
        elif isinstance(leaf, Jagged):
            total += leaf.values.nbytes
        else:
            total += len(leaf) if isinstance(leaf, bytes | str) else getattr(leaf, "nbytes", 8)
    return total
