"""The heart of a shard and of `iter(loader)`: it keeps the position, and runs the passes.

A consumer is plain data until its first batch. Only then does it start a prefetcher, and with that
the readers, in whichever process it has been sent to.
"""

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

from raydl.batch import Batch, TupleBatch, attributes_in
from raydl.batching.targets import Target
from raydl.core import arguments, epoch_calls, own_generators
from raydl.errors import ArgumentTypeError, RaydlError, warn
from raydl.order.position import PassTracker, Position
from raydl.order.slicing import Rebatched, Slice
from raydl.runtime import agreement, devices
from raydl.runtime.delivery import Delivery
from raydl.runtime.devices import Choice
from raydl.runtime.link import CoordinatorLink
from raydl.runtime.metrics import report
from raydl.runtime.metrics.counters import Figures, Metrics
from raydl.runtime.metrics.prometheus import Export
from raydl.runtime.prefetcher import Prefetcher
from raydl.runtime.session import Session, ray_session
from raydl.runtime.spec import ShardSpec
from raydl.runtime.widening import Widening
from raydl.storage.pickling import MapsByPath

T = TypeVar("T")
Finish = Callable[[Delivery], T]  # What the caller's own thread makes of each batch.
as_it_is: Finish[Any] = attrgetter("batch")
# A process neither forks nor restarts Ray this quickly, and asking costs as much as a small batch.
_SECONDS_OF_NO_CHANGE = 1e-4


class Delivered(NamedTuple):
    """What a trainer must know of a batch. After a `collate` function it has no attributes."""

    valid: np.ndarray
    global_size: int | None


class Consumer(MapsByPath):
    """Delivers one rank's batches."""

    def __init__(self, spec: ShardSpec, dataset: object = None) -> None:
        self.spec = spec
        self.dataset = dataset  # It travels in one pickle with the spec, so they stay one.
        self.tracker = PassTracker()
        self.link = link_for(spec)
        self.on_fresh_start: Callable[[Consumer], None] | None = None
        self.latest = Delivered(np.empty(0, bool), None)
        self.masks_fillers = False  # Whether a trainer's glue sees to them.
        self._agreement = agreement.Agreement(spec)
        self._dispatcher = spec.order.dispatcher(spec.rank, self.link, spec.readers.timeout)
        self._latest_part = spec.rank.part
        self._latest_position = Position(0, 0)  # Of the batch that was delivered last.
        self._rebatched: Rebatched | None = None  # Until a pass begins at the start of an epoch.
        self._prefetcher: Prefetcher | None = None
        self._prefetcher_pid = 0  # Of the process in which its threads run.
        self._prefetcher_session: Session | None = None  # Of the Ray that it depends on.
        self._device_choice: Choice | None = None
        self._metrics = Metrics(spec.order.data.mixed)
        self._export = Export()
        self._widening = _widening_for(spec)
        self._warned_topics: set[str] = set()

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
        """Returns whether the latest batch was the last. A stream may have to ask other ranks."""
        at = self.tracker.position
        return at.step == 0 or not self._dispatcher.has_step(at, self._latest_part)

    def set_epoch(self, epoch: int) -> None:
        self.tracker.set_epoch(arguments.integer("epoch", epoch), self.is_endless)

    def epoch_setter(self) -> SimpleNamespace:
        """Returns a stand-in for a sampler. Lightning sets the epoch through `loader.sampler`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def state_dict(self, after: object = None) -> dict[str, Any]:
        at = self.tracker.position if after is None else self._position_after(after)
        return dict(self._dispatcher.save(at, self._latest_part))

    def state_before_last_batch(self) -> dict[str, Any]:
        """Returns the state for a trainer that has fetched one batch ahead."""
        return dict(self._dispatcher.save(self._latest_position, self._latest_part))

    def take_back_last_batch(self) -> None:
        """Makes the next pass begin with the batch that was delivered last."""
        self.load_state_dict(self.state_before_last_batch(), strict=True, rebatch=False)

    def load_state_dict(self, saved: Mapping[str, object], strict: bool, rebatch: bool) -> None:
        at, rebatched = self.spec.order.locate(saved, strict, arguments.flag("rebatch", rebatch))
        part = replace(self._latest_part, rebatched=rebatched)
        self._dispatcher.restore(saved, at, part)
        self._latest_part = part
        self._rebatched = rebatched
        self.tracker.restore(at)

    def one_pass(
        self, target: Target, finish: Finish[T], drop_last: bool = False, prefetch: int = 0
    ) -> Iterator[T]:
        """Returns the batches of the next epoch, or the rest of one that a state has chosen."""
        choice = devices.choose(self.spec, target.device)  # Raises now, not at the first batch.
        return self._pass(target, finish, choice, drop_last, prefetch)

    def batch_at(self, at: Position, target: Target) -> Any:
        """Returns a batch without moving the position, or `None` if there is no such step."""
        if self._prefetcher is None:
            self._use_device(devices.choose(self.spec, target.device))
            self._update_user_objects(at.epoch)
        delivery = self._running_prefetcher().take(at, self.spec.rank.part, target)
        return None if delivery is None else delivery.batch

    def stats(self) -> str:
        return report.report(self.metrics(), self.spec)

    def metrics(self) -> Figures:
        figures = self._metrics.as_dict()
        choice = self._device_choice
        if choice is None:
            figures["device_reason"] = None
        elif choice.gpu and figures["device"] == "cpu":
            figures["device_reason"] = "the GPU failed its test"
        else:
            figures["device_reason"] = choice.reason
        gpu_may_help = choice is not None and choice.gpu_may_help
        figures["advice"] = report.advice(figures, self.spec, gpu_may_help)
        return figures

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_topics:
            self._warned_topics.add(topic)
            warn(message)

    def close(self) -> None:
        """Ends the readers and leaves the coordinator. The next batch starts them again."""
        self._close_prefetcher()
        self._dispatcher.forget()
        if self.link:
            self.link.close()

    def _pass(
        self, target: Target, finish: Finish[T], choice: Choice, drop_last: bool, prefetch: int
    ) -> Iterator[T]:
        at, part = self._begin_pass(choice, drop_last)
        target = target.in_this_thread()
        this_pass = self.tracker.passes
        epoch = at.epoch
        yielded_at = None
        while at.epoch == epoch:
            if self.tracker.passes != this_pass:
                raise RaydlError(
                    "This pass is over: a newer one began, or a state was loaded. For two passes "
                    "at once, take a loader.iterator() for each."
                )
            asked_at = time.perf_counter()
            away = 0.0 if yielded_at is None else asked_at - yielded_at
            prefetcher = self._prefetcher
            if prefetcher is None or yielded_at is None or away > _SECONDS_OF_NO_CHANGE:
                prefetcher = self._running_prefetcher()
            delivery = prefetcher.take(at, part, target, prefetch)
            del prefetcher  # Or a paused generator would keep its readers.
            if delivery is None:
                self.tracker.position = Position(epoch + 1, 0)
                self._export_metrics()
                return
            valid_rows = self._note_delivery(delivery, part)
            self._latest_position = at
            arrived_at = time.perf_counter()
            ready = [finish(delivery)]  # In a list, so that a paused generator does not hold it.
            yielded_at = time.perf_counter()
            transfer = delivery.transfer_seconds + (yielded_at - arrived_at)
            self._metrics.add_batch(valid_rows, away, yielded_at - asked_at, transfer)
            at = delivery.after
            del delivery
            self.tracker.position = at
            if at.epoch != epoch or yielded_at > self._export.due_at:
                self._export_metrics()
            yield ready.pop()

    def _begin_pass(self, choice: Choice, drop_last: bool) -> tuple[Position, Slice]:
        """Returns where the pass begins, and this rank's part of its batches."""
        self._use_device(choice)
        self._agreement.require(self.spec)
        if self.on_fresh_start and self.tracker.is_untouched:
            self.on_fresh_start(self)
        at = self.tracker.begin_pass(self.is_endless)
        self._update_user_objects(at.epoch)
        part = self._part(drop_last)
        self._latest_part = part
        self._rebatched = part.rebatched
        return at, part

    def _part(self, drop_last: bool) -> Slice:
        part = self.spec.rank.part
        if self._rebatched and self.tracker.position.step:
            part = replace(part, rebatched=self._rebatched)
        if drop_last:
            part = replace(part, last_batch="drop")
        return part

    def _update_user_objects(self, epoch: int) -> None:
        user_objects = self.spec.pipeline.user_objects()
        epoch_calls.set_epoch(user_objects, epoch, self.spec.order.seed)
        self.spec.order.data.refresh()
        own_generators.look_again()
        if self._prefetcher and not self._prefetcher.pass_on_changes():
            self._close_prefetcher()

    def _note_delivery(self, delivery: Delivery, part: Slice) -> int:
        """Counts a batch and settles its `global_size`. Returns how many of its rows are valid."""
        valid = delivery.valid
        pipeline = self.spec.pipeline
        if delivery.bad:
            self._metrics.add_bad(delivery.bad)
        if pipeline.order.data.mixed and (drawn := delivery.rows.drawn) is not None:
            self._metrics.add_drawn(drawn[valid])
        if self._widening:
            self._widening.see(delivery.fields, delivery.rows_by_reader[0].indices)
        valid_rows = int(np.count_nonzero(valid))
        global_size = delivery.global_size
        if pipeline.max_error_rate is not None:  # Other ranks may have replaced bad samples.
            global_size = valid_rows if part.count == 1 else None
        self.latest = Delivered(valid, global_size)
        if not pipeline.collation.function:
            # Not as an attribute, since a namedtuple may have a field of that name.
            vars(delivery.batch)["global_size"] = global_size
        if not valid_rows and part.last_batch == "partial":
            self._warn_of_filler(delivery)
        return valid_rows

    def _warn_of_filler(self, delivery: Delivery) -> None:
        order = self.spec.order
        is_of_sequences = delivery.rows.began is not None
        # A sampler with a budget has warned of fillers already, and "drop" would not avoid them.
        has_budget = order.has_indices and order.sampling().schedule.has_budget
        if self.masks_fillers or delivery.bad or is_of_sequences or has_budget:
            return
        self.warn_once(
            "filler",
            f"Step {delivery.rows.steps[0]} leaves no sample for rank {self.spec.rank.number}, "
            'which gets a filler. Mask it with batch.valid, or set last_batch="drop".',
        )

    def _export_metrics(self) -> None:
        self._export.send(self._metrics.counts, self.spec.name, self.spec.rank.number)

    def _position_after(self, batch: object) -> Position:
        epoch, step = _position_of(batch)
        if step + 1 == self._dispatcher.num_steps(epoch, self._latest_part):
            return Position(epoch + 1, 0)
        return Position(epoch, step + 1)

    def _use_device(self, choice: Choice) -> None:
        self._device_choice = choice
        if choice.gpu != self.spec.gpu:
            self._close_prefetcher()
            self.spec = replace(self.spec, gpu=choice.gpu)

    def _running_prefetcher(self) -> Prefetcher:
        if self._prefetcher_pid != os.getpid():  # A fork has none of the prefetcher's threads.
            self._prefetcher = None
        session = self._prefetcher_session
        if self._prefetcher and session and session != ray_session():
            self.close()  # Its actors have ended with their Ray.
        if self._prefetcher is None:
            self._prefetcher_pid = os.getpid()
            self._prefetcher = self._start_prefetcher()
            pool = self._prefetcher.pool
            may_have_actors = self.link or pool.works_ahead
            self._prefetcher_session = ray_session() if may_have_actors else None
            self._metrics.note_readers(pool)
            if pool.fallback:
                self.warn_once("fallback", pool.fallback)
        return self._prefetcher

    def _start_prefetcher(self) -> Prefetcher:
        try:
            with ExitStack() as undo:
                prefetcher = Prefetcher(self.spec, self._dispatcher, self.link, self._metrics)
                undo.callback(prefetcher.close)
                # A coordinator that starts beside the readers would delay the first batch.
                connects_later = self.spec.order.has_indices and prefetcher.pool.works_ahead
                if self.link and not connects_later:
                    self.link.connect()
                undo.pop_all()
        except KeyboardInterrupt as interrupt:
            # A pool that is half started lives only in these frames, and ends with them.
            traceback.clear_frames(interrupt.__traceback__)
            raise
        return prefetcher

    def _close_prefetcher(self) -> None:
        prefetcher = self._prefetcher
        self._prefetcher = None
        if prefetcher and self._prefetcher_pid == os.getpid():
            prefetcher.close()


def link_for(spec: ShardSpec) -> CoordinatorLink | None:
    if spec.coordinator is None:
        return None
    return CoordinatorLink(spec.coordinator, spec.order.shared_state, spec.readers.timeout)


def _widening_for(spec: ShardSpec) -> Widening | None:
    data = spec.order.data
    if not data.traits.untyped_values:
        return None
    may_change_types = spec.pipeline.chain.transforms or spec.pipeline.collation.runs_user_code
    return Widening(data, () if may_change_types else data.traits.integer_fields)


def _position_of(batch: Any) -> Position:
    try:
        if isinstance(batch, Batch | TupleBatch) and "step" in (own := attributes_in(batch)):
            return Position(int(own["epoch"]), int(own["step"]))
        return Position(int(batch["epoch"][0]), int(batch["step"][0]))
    except (LookupError, TypeError):
        raise ArgumentTypeError(
            'after= needs a raydl.Batch, or a batch with the fields of meta=["epoch", "step"].'
        ) from None
