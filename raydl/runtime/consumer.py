"""The heart of a shard and of `iter(loader)`: passes over the batches, and the position."""

import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from raydl.batch import Batch, TupleBatch
from raydl.batching.targets import Target
from raydl.core import arguments, epoch_calls, own_generators
from raydl.errors import ArgumentTypeError, RaydlError, warn
from raydl.order.position import PassTracker, Position
from raydl.order.slicing import Rebatched, Slice
from raydl.runtime import abandoned, agreement, devices
from raydl.runtime.devices import Choice
from raydl.runtime.link import CoordinatorLink
from raydl.runtime.metrics import report
from raydl.runtime.metrics.counters import Metrics
from raydl.runtime.metrics.prometheus import Export
from raydl.runtime.prefetcher import Delivery, Prefetcher
from raydl.runtime.session import Session, ray_session
from raydl.runtime.spec import ShardSpec
from raydl.runtime.widening import Widening
from raydl.storage.pickling import MapsByPath

T = TypeVar("T")
Finish = Callable[[Delivery], T]  # What the caller's own thread makes of each batch.
as_it_is: Finish[Any] = attrgetter("batch")


class Delivered(NamedTuple):
    """What a trainer must know of a batch. After a `collate` function it has no attributes."""

    valid: np.ndarray
    global_size: int | None


class Consumer(MapsByPath):
    def __init__(self, spec: ShardSpec, dataset: object = None) -> None:
        self.spec = spec
        self.dataset = dataset  # It travels in one pickle with the spec, so they stay one.
        self.tracker = PassTracker()
        self.link = link_for(spec)
        self.on_fresh_start: Callable[[Consumer], None] | None = None
        self.latest = Delivered(np.empty(0, bool), None)
        self.masks_fillers = False  # Whether a trainer's glue sees to them.
        self._has_compared_ranks = False
        self._dispatcher = spec.order.dispatcher(spec.rank, self.link, spec.readers.timeout)
        self._latest_part, self._last_batch = spec.rank.part, Position(0, 0)
        self._rebatched: Rebatched | None = None  # Until a pass begins at the start of an epoch.
        self._prefetcher: Prefetcher | None = None
        self._session: Session | None = None  # Of the Ray that the prefetcher depends on.
        self._process = 0  # The ID of the one in which the prefetcher's threads run.
        self._metrics = Metrics(spec.order.data.mixed)
        self._export = Export()
        data = spec.order.data
        is_changed = spec.pipeline.chain.transforms or spec.pipeline.collation.runs_user_code
        known = () if is_changed else data.traits.integer_fields
        self._widening = Widening(data, known) if data.traits.untyped_values else None
        self._choice: Choice | None = None
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_prefetcher": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        with suppress(AttributeError):  # A dataset that refers to its loader is not complete yet.
            epoch_calls.notice_own_calls(self.spec.pipeline.user_objects())

    def num_steps(self, drop_last: bool = False) -> int:
        steps = self._dispatcher.num_steps(self.tracker.epoch, self._part(drop_last))
        if steps is None:  # A TypeError is what list() and tqdm take for "no length".
            raise ArgumentTypeError(self.spec.order.why_no_length)
        return steps

    def is_endless(self, epoch: int) -> bool:
        return self._dispatcher.is_endless(epoch)

    def has_ended_its_epoch(self) -> bool:
        """Whether the latest batch was the last. A stream may have to ask the other ranks."""
        at = self.tracker.position
        return not (at.step and self._dispatcher.has_step(at, self._latest_part))

    def set_epoch(self, epoch: int) -> None:
        self.tracker.set_epoch(arguments.integer("epoch", epoch), self.is_endless)

    def epoch_setter(self) -> SimpleNamespace:
        """Lightning restores no loader at an epoch's end, but calls `sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def state_dict(self, after: object = None) -> dict[str, Any]:
        at = self.tracker.position if after is None else self._after(after)
        return dict(self._dispatcher.save(at, self._latest_part))

    def state_before_last_batch(self) -> dict[str, Any]:
        """For a trainer that has fetched one batch ahead."""
        return dict(self._dispatcher.save(self._last_batch, self._latest_part))

    def take_back_last_batch(self) -> None:
        """The next pass begins with it."""
        self.load_state_dict(self.state_before_last_batch(), strict=True, rebatch=False)

    def load_state_dict(self, saved: Mapping[str, object], strict: bool, rebatch: bool) -> None:
        at, rebatched = self.spec.order.locate(saved, strict, arguments.flag("rebatch", rebatch))
        part = replace(self._latest_part, rebatched=rebatched)
        self._dispatcher.restore(saved, at, part)
        self._latest_part, self._rebatched = part, rebatched
        self.tracker.restore(at)

    def one_pass(
        self, target: Target, finish: Finish[T], drop_last: bool = False, prefetch: int = 0
    ) -> Iterator[T]:
        choice = devices.choose(self.spec, target.device)  # Raises now, not at the first batch.
        return self._pass(target, finish, choice, drop_last, prefetch)

    def _pass(
        self, target: Target, finish: Finish[T], choice: Choice, drop_last: bool, prefetch: int
    ) -> Iterator[T]:
        self._use(choice)
        if not self._has_compared_ranks:
            self._has_compared_ranks = True
            agreement.require_the_same_loader(self.spec)
        if self.on_fresh_start and self.tracker.is_untouched:
            self.on_fresh_start(self)
        at, target = self.tracker.begin_pass(self.is_endless), target.in_this_thread()
        self._update_user_objects(at.epoch)
        part = self._latest_part = self._part(drop_last)
        self._rebatched = part.rebatched
        this_pass, epoch, delivered = self.tracker.passes, at.epoch, 0.0
        while at.epoch == epoch:
            if self.tracker.passes != this_pass:
                raise RaydlError(
                    "This pass is over: a newer one began, or a state was loaded. For two passes "
                    "at once, take a loader.iterator() for each."
                )
            started = time.perf_counter()
            delivery = self._live_prefetcher().take(at, part, target, prefetch)
            if delivery is None:
                self.tracker.position = Position(epoch + 1, 0)
                self._publish(now=True)
                return
            valid, arrived = self._take_note(delivery, part), time.perf_counter()
            self._last_batch = at
            # In a list, so that a paused generator does not hold the batch.
            ready, at, transfer = [finish(delivery)], delivery.after, delivery.transfer_seconds
            del delivery
            away, delivered = started - (delivered or started), time.perf_counter()
            transfer += delivered - arrived
            self._metrics.add_batch(valid, away, delivered - started, transfer)
            self.tracker.position = at
            self._publish(now=at.epoch != epoch)
            yield ready.pop()

    def batch_at(self, at: Position, target: Target) -> Any:
        """`None` if there is no such step. The position does not move."""
        if self._prefetcher is None:
            self._use(devices.choose(self.spec, target.device))
            self._update_user_objects(at.epoch)
        delivery = self._live_prefetcher().take(at, self.spec.rank.part, target)
        return None if delivery is None else delivery.batch

    def stats(self) -> str:
        return report.report(self.metrics(), self.spec)

    def metrics(self) -> dict[str, Any]:
        figures = self._metrics.as_dict()
        choice = self._choice
        fell_back = choice and choice.gpu and figures["device"] == "cpu"
        figures["device_reason"] = (
            "the GPU failed its test" if fell_back else choice and choice.reason
        )
        advice = report.advice(figures, self.spec, bool(choice and choice.gpu_may_help))
        return {**figures, "advice": advice}

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def close(self) -> None:
        self._close_prefetcher()
        self._dispatcher.forget()
        if self.link:
            self.link.close()

    def _update_user_objects(self, epoch: int) -> None:
        user_objects = self.spec.pipeline.user_objects()
        epoch_calls.set_epoch(user_objects, epoch, self.spec.order.seed)
        self.spec.order.data.refresh()
        own_generators.look_again()
        if self._prefetcher and not self._prefetcher.catch_up():
            self._close_prefetcher()

    def _take_note(self, delivery: Delivery, part: Slice) -> int:
        """Settles the batch's `global_size`, and returns how many of its rows are valid."""
        self._metrics.add_bad(delivery.bad)
        if delivery.rows.drawn is not None:
            self._metrics.add_drawn(delivery.rows.drawn[delivery.rows.valid])
        if self._widening:
            self._widening.see(delivery.columns.fields, delivery.rows.indices)
        valid, size = int(np.count_nonzero(delivery.rows.valid)), delivery.global_size
        pipeline = self.spec.pipeline
        if pipeline.max_error_rate is not None:  # Other ranks may have bad ones.
            size = valid if part.count == 1 else None
        self.latest = Delivered(delivery.rows.valid, size)
        if not pipeline.collation.function:
            vars(delivery.batch)["global_size"] = size  # A namedtuple may have such a field.
        is_explained = (
            valid or self.masks_fillers or delivery.bad or delivery.rows.began is not None
        )
        if part.last_batch == "partial" and not (is_explained or self._has_budget()):
            self.warn_once(
                "filler",
                f"Step {delivery.rows.steps[0]} leaves no sample for rank {self.spec.rank.number}, "
                'which gets a filler. Mask it with batch.valid, or set last_batch="drop".',
            )
        return valid

    def _has_budget(self) -> bool:
        """Such a sampler has warned of fillers already, and "drop" would not avoid them."""
        return self.spec.order.has_indices and self.spec.order.sampling().schedule.has_budget

    def _publish(self, now: bool) -> None:
        self._export.send(self._metrics.counts, self.spec.name, self.spec.rank.number, now)

    def _after(self, batch: Any) -> Position:
        try:
            own = isinstance(batch, Batch | TupleBatch) and "step" in vars(batch)
            fields = vars(batch) if own else {n: batch[n][0] for n in Position._fields}
            epoch, step = (int(fields[name]) for name in Position._fields)
        except (LookupError, TypeError):
            raise ArgumentTypeError(
                'after= needs a raydl.Batch, or a batch with the fields of meta=["epoch", "step"].'
            ) from None
        is_last = step + 1 == self._dispatcher.num_steps(epoch, self._latest_part)
        return Position(epoch + 1, 0) if is_last else Position(epoch, step + 1)

    def _live_prefetcher(self) -> Prefetcher:
        if self._process != os.getpid():  # A fork has none of the prefetcher's threads.
            self._process = os.getpid()
            self._prefetcher = None
        if self._prefetcher and self._session and self._session != ray_session():
            self.close()  # Its actors have ended with their Ray.
        if self._prefetcher is None:
            abandoned.close_abandoned()  # Their readers would compete with the new ones.
            self._prefetcher = self._start_prefetcher()
            pool = self._prefetcher.pool
            self._session = ray_session() if self.link or pool.works_ahead else None
            self._metrics.note_readers(pool)
            if pool.fallback:
                self.warn_once("fallback", pool.fallback)
        if self._session or self._prefetcher.pool.works_ahead:
            abandoned.note_use(self)
        return self._prefetcher

    def _start_prefetcher(self) -> Prefetcher:
        try:
            with ExitStack() as undo:
                prefetcher = Prefetcher(self.spec, self._dispatcher, self._metrics)
                undo.callback(prefetcher.close)
                if self.link and not (self.spec.order.has_indices and prefetcher.pool.works_ahead):
                    self.link.connect()
                undo.pop_all()
        except KeyboardInterrupt as interrupt:
            # A pool that is half started lives only in these frames, and ends with them.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        return prefetcher

    def _use(self, choice: Choice) -> None:
        self._choice = choice
        if choice.gpu != self.spec.gpu:
            self._close_prefetcher()
            self.spec = replace(self.spec, gpu=choice.gpu)

    def _close_prefetcher(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.close()

    def _part(self, drop_last: bool) -> Slice:
        part = self.spec.rank.part
        if self._rebatched and self.tracker.position.step:
            part = replace(part, rebatched=self._rebatched)
        return replace(part, last_batch="drop") if drop_last else part


def link_for(spec: ShardSpec) -> CoordinatorLink | None:
    if spec.coordinator is None:
        return None
    return CoordinatorLink(spec.coordinator, spec.order.shared_state, spec.readers.timeout)
