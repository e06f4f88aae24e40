"""The heart of a shard and of `iter(loader)`: it keeps the position, and runs the passes.

A consumer is plain data until its first batch. Only then does it start a prefetcher, and with that
the readers, in whichever process it has been sent to.
"""

import copy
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
from raydl.batching import filler_labels
from raydl.batching.targets import Target
from raydl.core import arguments, epoch_calls, own_generators
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, RaydlError, warn
from raydl.order.position import PassTracker, Position
from raydl.order.slicing import Rebatched, Slice
from raydl.runtime import agreement, devices, micro_batching
from raydl.runtime.delivery import Delivery
from raydl.runtime.devices import Choice
from raydl.runtime.link import link_for
from raydl.runtime.metrics import report
from raydl.runtime.metrics.counters import Figures, Metrics
from raydl.runtime.metrics.prometheus import Export
from raydl.runtime.prefetcher import Prefetcher
from raydl.runtime.replicas.opening import prefetcher_for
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
    valid_in_step: int  # This rank's valid rows, in all micro-batches of the step.


class Loaded(NamedTuple):
    """A state that fits the run, as it is after any remix."""

    state: Mapping[str, Any]
    rebatch: bool


class Consumer(MapsByPath):
    """Delivers one rank's batches."""

    def __init__(self, spec: ShardSpec, dataset: object = None) -> None:
        self.spec = spec
        self.dataset = dataset  # It travels in one pickle with the spec, so they stay one.
        self.tracker = PassTracker()
        self.link = link_for(spec)
        self.on_fresh_start: Callable[[Consumer], None] | None = None
        self.latest = Delivered(np.empty(0, bool), None, 0)
        self.loaded: Loaded | None = None  # It decides what the steps from there on hold.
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
        self._epoch_of_objects: int | None = None  # As their `set_epoch` was told.
        self._warned_topics: set[str] = set()
        self._counted: tuple[object, int] = (None, 0)  # An epoch, and its micro-batches.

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

    def num_batches(self, drop_last: bool = False) -> int:
        """Returns how many batches a whole pass yields, which may be micro-batches."""
        steps = self.num_steps(drop_last)
        micro = self.spec.micro_batching
        if micro is None:
            return steps
        epoch = self.tracker.epoch
        part = self._part(drop_last)
        question = (micro, epoch, steps, part)
        if self._counted[0] != question:  # It may mean planning the whole epoch.
            short_steps = [] if micro.is_fixed else self._dispatcher.short_steps(epoch, part)
            self._counted = (question, micro.count_in_epoch(steps, short_steps))
        return self._counted[1]

    @property
    def batch_size(self) -> int:
        """The rows in a full batch or micro-batch."""
        micro = self.spec.micro_batching
        return micro.largest if micro else self.spec.rank.part.size

    @property
    def batches_in_a_full_step(self) -> int:
        micro = self.spec.micro_batching
        return micro.in_a_full_step if micro else 1

    def fill_short_steps(self) -> None:
        """Gives every step equally many micro-batches, for a trainer that counts them."""
        micro = self.spec.micro_batching
        if micro and not micro.is_fixed:
            self._close_prefetcher()
            self.spec = replace(self.spec, micro_batching=replace(micro, is_fixed=True))

    def is_endless(self, epoch: int) -> bool:
        return self._dispatcher.is_endless(epoch)

    def has_ended_its_epoch(self) -> bool:
        """Returns whether the latest batch was the last. A stream may have to ask other ranks."""
        if self.tracker.is_within_step:
            return False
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

    def load_state_dict(
        self, saved: Mapping[str, object], strict: bool, rebatch: bool, remix: bool = False
    ) -> None:
        if arguments.flag("remix", remix):
            saved = self.spec.order.remixed(saved)
        if arguments.flag("rebatch", rebatch):
            saved = self.spec.order.regrown(saved)
        at, rebatched = self.spec.order.locate(saved, strict, rebatch)
        part = replace(self._latest_part, rebatched=rebatched)
        self._dispatcher.restore(saved, at, part)
        self._latest_part = part
        self._rebatched = rebatched
        self.tracker.restore(at)
        # A refused state is not kept, and the caller may go on to change theirs.
        self.loaded = Loaded(copy.deepcopy(saved) if at.step else self.state_dict(), rebatch)
        if self._prefetcher:
            self._prefetcher.start_over()

    def skip(self, steps: int, drop_last: bool | None = None) -> None:
        """Moves on by steps. Unless told, it drops short batches if the latest pass did."""
        steps = arguments.integer("The number of steps to skip", steps)
        if self.tracker.is_within_step:
            raise ArgumentError(
                "skip() moves by whole steps, but this one has further micro-batches. Call it "
                "after a batch with ends_step."
            )
        if steps and self.on_fresh_start and self.tracker.is_untouched:
            self.on_fresh_start(self)
        while steps:
            at = self.tracker.upcoming
            skipped = self.skip_in_epoch(steps, drop_last)
            if not skipped and not at.step:
                raise DataError(f"Epoch {at.epoch} has no step to skip.")
            steps -= skipped

    def skip_in_epoch(self, steps: int, drop_last: bool | None = None) -> int:
        """Stops at the start of the next epoch. Returns how many steps it has skipped."""
        at = self.tracker.upcoming
        if drop_last is None:
            drop_last = self._latest_part.last_batch == "drop"
        part = self._part(drop_last)
        self._note_start(at, part)
        if self.spec.order.has_indices:
            total = self._dispatcher.num_steps(at.epoch, part)
            skipped = steps if total is None else min(steps, max(total - at.step, 0))
            after = Position(at.epoch, at.step + skipped)
            has_ended = total is not None and after.step >= total
        else:
            if not at.step or at.epoch != self._epoch_of_objects:
                self._dispatcher.begin_pass(at, has_changed=self._update_user_objects(at.epoch))
            skipped = self._running_prefetcher().skip(at, part, steps)
            after = Position(at.epoch, at.step + skipped)
            has_ended = skipped < steps or not self._dispatcher.has_step(after, part)
        self.tracker.skip_to(Position(at.epoch + 1, 0) if has_ended else after)
        return skipped

    def restore_epoch_of_objects(self) -> None:
        """Undoes what another consumer in this process has told the user's objects."""
        if self._epoch_of_objects is not None:
            user_objects = self.spec.pipeline.user_objects()
            epoch_calls.set_epoch(user_objects, self._epoch_of_objects, self.spec.order.seed)

    def one_pass(
        self, target: Target, finish: Finish[T], drop_last: bool = False, prefetch: int = 0
    ) -> Iterator[T]:
        """Returns the batches of the next epoch, or the rest of one that a state has chosen."""
        choice = devices.choose(self.spec, target.device)  # Raises now, not at the first batch.
        return self._pass(target, finish, choice, drop_last, prefetch)

    def batch_at(self, at: Position, target: Target) -> Any:
        """Returns a step's first batch, or `None` if there is no such step. It moves nothing."""
        if self._prefetcher is None:
            self._use_device(devices.choose(self.spec, target.device))
            self._update_user_objects(at.epoch)
        delivery = self._running_prefetcher().take(at, self.spec.rank.part, target)
        if delivery is None:
            return None
        return delivery.batch[0] if self.spec.micro_batching else delivery.batch

    def first_batch(self, target: Target) -> Any:
        """Looks at the run's first batch, whatever state is loaded or pass is under way."""
        try:
            with self._dispatcher.keeping_its_place():
                return self.batch_at(Position(0, 0), target)
        finally:
            if self._prefetcher:
                self._prefetcher.start_over()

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
        is_cut = self.spec.micro_batching is not None
        waiting: list[Delivery] = []  # The step's further micro-batches, with the next one last.
        while at.epoch == epoch:
            if self.tracker.passes != this_pass:
                raise RaydlError(
                    "This pass is over: a newer one began, or a state was loaded. For two passes "
                    "at once, take a loader.iterator() for each."
                )
            asked_at = time.perf_counter()
            away = 0.0 if yielded_at is None else asked_at - yielded_at
            if not waiting:
                prefetcher = self._prefetcher
                if prefetcher is None or yielded_at is None or away > _SECONDS_OF_NO_CHANGE:
                    prefetcher = self._running_prefetcher()
                delivery = prefetcher.take(at, part, target, prefetch)
                del prefetcher  # Or a paused generator would keep its readers.
                if delivery is None:
                    self.tracker.position = Position(epoch + 1, 0)
                    self._export_metrics()
                    return
                valid_in_step = int(np.count_nonzero(delivery.valid))
                valid_rows = valid_in_step
                if is_cut:
                    waiting = micro_batching.deliveries_of(delivery)[::-1]
            if waiting:
                delivery = waiting.pop()
                valid_rows = int(np.count_nonzero(delivery.valid))
            assert delivery
            self._note_delivery(delivery, part, valid_rows, valid_in_step)
            self._latest_position = at
            arrived_at = time.perf_counter()
            ready = [finish(delivery)]  # In a list, so that a paused generator does not hold it.
            yielded_at = time.perf_counter()
            transfer = delivery.transfer_seconds + (yielded_at - arrived_at)
            self._metrics.add_batch(valid_rows, away, yielded_at - asked_at, transfer)
            at = delivery.after
            del delivery
            self.tracker.position = at
            if is_cut:
                self.tracker.is_within_step = bool(waiting)
            if at.epoch != epoch or yielded_at > self._export.due_at:
                self._export_metrics()
            yield ready.pop()
            if self.tracker.has_skipped and self.tracker.passes == this_pass:
                at = self.tracker.go_on(epoch)

    def _begin_pass(self, choice: Choice, drop_last: bool) -> tuple[Position, Slice]:
        """Returns where the pass begins, and this rank's part of its batches."""
        self._use_device(choice)
        self._agreement.require(self.spec)
        if self.on_fresh_start and self.tracker.is_untouched:
            self.on_fresh_start(self)
        at = self.tracker.begin_pass(self.is_endless)
        has_changed = self._update_user_objects(at.epoch)
        self._dispatcher.begin_pass(at, has_changed)
        part = self._part(drop_last)
        self._note_start(at, part)
        return at, part

    def _note_start(self, at: Position, part: Slice) -> None:
        self._latest_part = part
        self._rebatched = part.rebatched
        loaded = self.loaded
        if loaded and at == (loaded.state["epoch"], 0) and loaded.state["step"]:
            self.loaded = Loaded(self.state_dict(), rebatch=False)  # Its epoch starts again.

    def _part(self, drop_last: bool) -> Slice:
        part = self.spec.rank.part
        if self._rebatched and self.tracker.position.step:
            part = replace(part, rebatched=self._rebatched)
        if drop_last:
            part = replace(part, last_batch="drop")
        return part

    def _update_user_objects(self, epoch: int) -> bool:
        """Returns whether they have changed so that the readers' rows are of no use."""
        self._epoch_of_objects = epoch
        user_objects = self.spec.pipeline.user_objects()
        epoch_calls.set_epoch(user_objects, epoch, self.spec.order.seed)
        self.spec.order.data.refresh()
        own_generators.look_again()
        if self._prefetcher and not self._prefetcher.pass_on_changes():
            self._close_prefetcher()
            return True
        return False

    def _note_delivery(
        self, delivery: Delivery, part: Slice, valid_rows: int, valid_in_step: int
    ) -> None:
        """Counts a batch and settles its `global_size`."""
        valid = delivery.valid
        pipeline = self.spec.pipeline
        if delivery.bad:
            self._metrics.add_bad(delivery.bad)
        if pipeline.order.data.mixed and (drawn := delivery.rows.drawn) is not None:
            self._metrics.add_drawn(drawn[valid])
        if self._widening:
            self._widening.see(delivery.fields, delivery.rows_by_reader[0].indices)
        global_size = delivery.global_size
        order = pipeline.order
        if pipeline.max_error_rate is not None or order.has_uncounted_fillers:
            global_size = valid_in_step if part.count == 1 else None  # Other ranks may have some.
        elif len(order.excluded) and order.has_indices:
            global_size = delivery.rows.valid_on_all_ranks()
        self.latest = Delivered(valid, global_size, valid_in_step)
        if not pipeline.collation.function or self._is_micro_batch(delivery.batch):
            # Not as an attribute, since a namedtuple may have a field of that name.
            vars(delivery.batch)["global_size"] = global_size
        if not valid_rows and part.last_batch == "partial":
            self._warn_of_filler(delivery)

    def _is_micro_batch(self, batch: object) -> bool:
        return self.spec.micro_batching is not None and isinstance(batch, Batch | TupleBatch)

    def _warn_of_filler(self, delivery: Delivery) -> None:
        order = self.spec.order
        is_of_sequences = delivery.rows.began is not None
        # A sampler with a budget has warned of fillers already, and "drop" would not avoid them.
        has_budget = order.has_indices and order.sampling().schedule.has_budget
        are_masked = self.masks_fillers or self.spec.pipeline.collation.into_one_row
        may_be_substitutes = delivery.bad or (
            self.spec.micro_batching and self.spec.pipeline.max_error_rate is not None
        )
        if are_masked or may_be_substitutes or is_of_sequences or has_budget or len(order.excluded):
            return
        whom = f"rank {self.spec.rank.number}"
        if self.spec.micro_batching:
            if filler_labels.has_token_labels(delivery.fields):  # They are -100.
                return
            whom = f"a micro-batch of {whom}"
        self.warn_once(
            "filler",
            f"Step {delivery.rows.steps[0]} leaves no sample for {whom}, which gets a filler. "
            'Mask it with batch.valid, or set last_batch="drop".',
        )

    def _export_metrics(self) -> None:
        self._export.send(self._metrics.counts, self.spec.name, self.spec.rank.number)

    def _position_after(self, batch: object) -> Position:
        epoch, step = _position_of(batch)
        if self.spec.micro_batching and not _ends_step(batch):
            return Position(epoch, step)
        has_plan = self.spec.order.has_indices  # A stream finds its end when it saves.
        if has_plan and step + 1 == self._dispatcher.num_steps(epoch, self._latest_part):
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
                prefetcher = prefetcher_for(self.spec, self._dispatcher, self.link, self._metrics)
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


def _ends_step(batch: Any) -> bool:
    try:
        return bool(batch.ends_step if hasattr(batch, "ends_step") else batch["ends_step"][0])
    except (LookupError, TypeError):
        raise ArgumentTypeError(
            'With micro-batches, after= also needs meta=["ends_step"].'
        ) from None
