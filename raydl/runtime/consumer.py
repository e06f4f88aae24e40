"""The heart of a shard and of `iter(loader)`: passes over a feed, and the position between them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

from raydl.batch import Batch, TupleBatch
from raydl.batching.arrival import Arrival
from raydl.core import arguments
from raydl.core.tree import Tree
from raydl.errors import ArgumentTypeError, RaydlError, warn
from raydl.order import state
from raydl.order.plan import Position, known_length
from raydl.order.position import Cursor
from raydl.order.slicing import Slice
from raydl.runtime import devices
from raydl.runtime.metrics import report
from raydl.runtime.metrics.counters import Metrics
from raydl.runtime.metrics.prometheus import Export
from raydl.runtime.planned_feed import PlannedFeed
from raydl.runtime.pools.base import ray_session
from raydl.runtime.prefetcher import Delivery, Feed
from raydl.runtime.spec import ShardSpec

T = TypeVar("T")
Convert = Callable[[Tree, dict[str, Any]], T]


class Consumer:
    def __init__(self, spec: ShardSpec) -> None:
        self.spec = spec
        self.cursor = Cursor()
        self.arrival = Arrival()
        self.figures = Metrics()
        self.on_fresh_start: str | None = None  # A warning, if the run should not start from zero.
        self._latest_part = spec.part
        self._feed: Feed | None = None
        self._export = Export()
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feed": None}

    def num_steps(self, drop_last: bool = False) -> int:
        return known_length(self._steps_in(self.cursor.epoch, self._part(drop_last)))

    def is_endless(self, epoch: int) -> bool:
        return self._steps_in(epoch, self.spec.part) is None

    def set_epoch(self, epoch: int) -> None:
        self.cursor.set_epoch(arguments.integer("epoch", epoch), self.is_endless)

    def epoch_setter(self) -> SimpleNamespace:
        """Lightning restores no loader at an epoch's end, but calls `sampler.set_epoch`."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def state_dict(self, after: Any = None) -> dict[str, Any]:
        return state.save(self.cursor.position if after is None else self._after(after), self._run)

    def load_state_dict(self, saved: Any, strict: bool = True) -> None:
        self.cursor.restore(state.load(saved, self._run, strict))

    def one_pass(
        self, convert: Convert[T], device: Any, drop_last: bool = False, prefetch: int = 0
    ) -> Iterator[T]:
        """`device` is where `convert` puts the batches."""
        gpu = devices.reader_gpu(self.spec, device)  # Raises now, and not at the first batch.
        return self._pass(convert, gpu, drop_last, prefetch)

    def _pass(
        self, convert: Convert[T], gpu: str | None, drop_last: bool, prefetch: int
    ) -> Iterator[T]:
        self._use_gpu(gpu)
        if self.on_fresh_start and self.cursor.is_untouched:
            warn(self.on_fresh_start)
        part = self._latest_part = self._part(drop_last)
        at = self.cursor.begin_pass(self.is_endless)
        this_pass, epoch, delivered = self.cursor.passes, at.epoch, 0.0
        while at.epoch == epoch:
            if self.cursor.passes != this_pass:
                raise RaydlError(
                    "This pass is over: a newer one began, or a state was loaded. For two passes "
                    "at once, take a loader.iterator() for each."
                )
            started = time.perf_counter()
            delivery = self._take(at, part, prefetch)
            if delivery is None:
                self.cursor.position = Position(epoch + 1, 0)
                self._publish(now=True)
                return
            ticket = delivery.ticket
            attributes, valid = self._take_note(delivery, part)
            arrived = time.perf_counter()
            # In a list, so that a paused generator holds neither the batch nor its raw form.
            ready = [convert(delivery.fields, attributes)]
            del delivery
            away, delivered = started - (delivered or started), time.perf_counter()
            self.figures.add_batch(valid, away, arrived - started, delivered - arrived)
            at = self.cursor.position = ticket.after
            self._publish(now=at.epoch != epoch)
            yield ready.pop()

    def peek(self, convert: Convert[T]) -> T | None:
        """The run's first batch. The position does not move."""
        if self._feed is None:
            self._use_gpu(devices.reader_gpu(self.spec, "cpu"))
        delivery = self._live_feed().take(Position(0, 0), self.spec.part)
        if delivery is None:
            return None
        return convert(delivery.fields, self.spec.pipeline.attributes(delivery.ticket))

    def stats(self) -> str:
        return report.report(self.metrics(), self.spec)

    def metrics(self) -> dict[str, Any]:
        figures = self.figures.metrics()
        return {**figures, "advice": report.advice(figures, self.spec)}

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def close(self) -> None:
        self._close_feed()

    def _take_note(self, delivery: Delivery, part: Slice) -> tuple[dict[str, Any], int]:
        """The batch's attributes, and how many of its rows are valid."""
        attributes = self.spec.pipeline.attributes(delivery.ticket)
        self.figures.add_bad(delivery.bad)
        valid = int(np.count_nonzero(attributes["valid"]))
        if self.spec.pipeline.max_error_rate is not None:  # Other ranks may have bad ones.
            attributes["global_size"] = valid if part.count == 1 else None
        if part.last_batch == "partial" and not valid and not delivery.bad:
            self._warn_of_filler(delivery.ticket.at)
        return attributes, valid

    def _publish(self, now: bool) -> None:
        self._export.send(self.figures.counts, self.spec.name, self.spec.rank, now)

    def _take(self, at: Position, part: Slice, prefetch: int) -> Delivery | None:
        feed = self._live_feed()
        try:
            return feed.take(at, part, prefetch)
        finally:
            if feed.counts:
                self.figures.counts.update(feed.counts)
                feed.counts.clear()

    @cached_property
    def _run(self) -> dict[str, Any]:
        return state.describe_run(self.spec)

    def _after(self, batch: Any) -> Position:
        try:
            own = isinstance(batch, Batch | TupleBatch) and "step" in vars(batch)
            fields = vars(batch) if own else {n: batch[n][0] for n in Position._fields}
            epoch, step = (int(fields[name]) for name in Position._fields)
        except (LookupError, TypeError):
            raise ArgumentTypeError(
                'after= needs a raydl.Batch, or a batch with the fields of meta=["epoch", "step"].'
            ) from None
        is_last = step + 1 == self._steps_in(epoch, self._latest_part)
        return Position(epoch + 1, 0) if is_last else Position(epoch, step + 1)

    def _steps_in(self, epoch: int, part: Slice) -> int | None:
        order = self.spec.order
        if order.sampler._replays and self.spec.coordinator and ray_session():
            return cast(PlannedFeed, self._live_feed()).tickets.num_steps(epoch, part)
        return order.num_steps(epoch, part.last_batch == "drop")

    def _live_feed(self) -> Feed:
        if self._feed is None or not self._feed.is_alive():
            self.close()
            self._feed = self._open_feed()
            self.figures.note_readers(self._feed.pool)
            if self._feed.pool.fallback:
                self.warn_once("fallback", self._feed.pool.fallback)
        return self._feed

    def _use_gpu(self, gpu: str | None) -> None:
        if gpu != self.spec.gpu:
            self._close_feed()
            self.spec = replace(self.spec, gpu=gpu)

    def _close_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()

    def _open_feed(self) -> Feed:
        return PlannedFeed(self.spec)

    def _part(self, drop_last: bool) -> Slice:
        part = self.spec.part
        return replace(part, last_batch="drop") if drop_last else part

    def _warn_of_filler(self, at: Position) -> None:
        self.warn_once(
            "filler",
            f"Step {at.step} leaves no sample for rank {self.spec.rank}, which "
            'gets a filler. Mask it with batch.valid, or set last_batch="drop".',
        )
