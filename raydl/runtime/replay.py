"""Answers questions about a run by going to one of its steps again, in this process."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raydl.batching.collation import Collation
from raydl.batching.targets import ToNumpy
from raydl.data.origins import UNNAMED, Origin
from raydl.errors import ArgumentError, OutOfRangeError
from raydl.order import state
from raydl.order.base import Order
from raydl.order.planner import Planner
from raydl.order.position import Position
from raydl.order.step_rows import StepRows
from raydl.readers import Readers
from raydl.runtime.consumer import Consumer, Loaded
from raydl.runtime.delivery import Delivery
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.spec import ShardSpec
from raydl.storage import handles
from raydl.streams.lineage import members_of
from raydl.streams.order import StreamOrder
from raydl.transforms.base import Transform
from raydl.transforms.internal.chain import Chain


def in_this_process(spec: ShardSpec, more_steps: Sequence[Transform] = ()) -> ShardSpec:
    """Returns a spec whose batches are lists of samples. It needs no Ray, and no DALI."""
    pipeline = replace(
        spec.pipeline,
        chain=Chain([*spec.pipeline.chain.transforms, *more_steps]),
        collation=Collation(function=list),
        meta=(),
        usual_fields=frozenset(),
    )
    readers = Readers(per_shard=0, device="cpu", timeout=spec.readers.timeout)
    return ShardSpec(pipeline, readers, spec.rank, use_dali=False)


class Replay:
    """Stands at one step of a run, of which `spec` has the whole global batches.

    Args:
        start: A state that the user has given, which must not lie after the step.
        loaded: Otherwise, the one from which the loader itself goes on.
    """

    def __init__(
        self, spec: ShardSpec, at: Position, start: Loaded | None, loaded: Loaded | None
    ) -> None:
        self._spec = spec
        self._at = at
        self.has_indices = spec.order.has_indices
        with _consumer(self._untransformed(traces=False), start or loaded) as consumer:
            stood = consumer.tracker.position
            if start and stood > at:
                raise ArgumentError(
                    f"The state is of epoch {stood.epoch}, step {stood.step}, which lies after "
                    f"epoch {at.epoch}, step {at.step}. Give an earlier one, or none."
                )
            if loaded and stood > at:
                _require_a_regular_run(loaded, stood, spec.order)
            if stood.epoch != at.epoch or stood > at:
                consumer.tracker.restore(Position(at.epoch, 0))
            if steps := at.step - consumer.tracker.position.step:
                consumer.skip_in_epoch(steps)
            if consumer.tracker.position != at:
                raise self._no_such_step()
            self._state = Loaded(consumer.state_dict(), rebatch=False)

    def origins(self) -> list[list[Origin]]:
        order = self._spec.order
        if order.has_indices:
            rows = next(planned(self._spec, self._at, self._state), None)
            if rows is None:
                raise self._no_such_step()
            rows = rows.cut(0, 1)
        else:
            rows = self._delivery(self._untransformed(traces=True)).rows
        by_row = [
            members_of(row_id) if is_valid else ()
            for row_id, is_valid in zip(rows.indices.tolist(), rows.valid.tolist(), strict=True)
        ]
        ids = sorted({each for members in by_row for each in members})
        origins = [
            origin._replace(source=0) if origin.source == UNNAMED else origin
            for origin in order.data.origins_of(np.array(ids, np.int64))
        ]
        origin_of = dict(zip(ids, origins, strict=True))
        return [[origin_of[each] for each in members] for members in by_row]

    def samples(self, more_steps: Sequence[Transform] = ()) -> Delivery:
        """Returns the step's transformed samples, which are not collated."""
        return self._delivery(in_this_process(self._spec, more_steps))

    def _delivery(self, spec: ShardSpec) -> Delivery:
        with _consumer(spec, self._state) as consumer:
            for delivery in consumer.one_pass(ToNumpy(), lambda delivery: delivery):
                return delivery
        raise self._no_such_step()

    def _untransformed(self, traces: bool) -> ShardSpec:
        """Bad rows raise nothing here. They move no other row, or the run would have stopped."""
        order = self._spec.order
        if traces and isinstance(order, StreamOrder):
            order = copy.copy(order)
            order.traces = True
        pipeline = Pipeline(order, Chain(()), Collation(), meta=(), max_error_rate=1)
        return in_this_process(replace(self._spec, pipeline=pipeline))

    def _no_such_step(self) -> OutOfRangeError:
        return OutOfRangeError(f"Epoch {self._at.epoch} has no step {self._at.step}.")


def planned(spec: ShardSpec, start: Position, loaded: Loaded | None) -> Iterator[StepRows]:
    """Yields the rows of indexed data up to the epoch's end, many steps at a time."""
    part = spec.rank.part
    if loaded:
        stood, rebatched = spec.order.locate(loaded.state, strict=True, rebatch=loaded.rebatch)
        if rebatched and stood.epoch == start.epoch:
            part = replace(part, rebatched=rebatched)
            start = max(start, stood)  # The steps before had another size.
    planner = Planner(spec.order.sampling())
    at = start
    while at.epoch == start.epoch and len((rows := planner.plan(at, part)).sizes):
        yield rows.rows(part)
        at = rows.after


def find(
    spec: ShardSpec, indices: np.ndarray, epoch: int, steps: int | None, loaded: Loaded | None
) -> list[tuple[int, int]]:
    """Returns each step and position at which one of these samples occurs."""
    if steps is None and spec.order.sampling().num_steps(epoch, drop=False) is None:
        raise ArgumentError("The sampler is endless. Say with steps= how far to search.")
    found: list[tuple[int, int]] = []
    for rows in planned(spec, Position(epoch, 0), loaded):
        is_it = np.isin(rows.indices, indices) & rows.valid
        step_of_row = np.repeat(rows.steps, rows.counts)
        found += zip(step_of_row[is_it].tolist(), rows.positions[is_it].tolist(), strict=True)
        if steps is not None and rows.steps[-1] + 1 >= steps:
            break
    return [(step, position) for step, position in found if steps is None or step < steps]


@contextlib.contextmanager
def _consumer(spec: ShardSpec, start: Loaded | None) -> Iterator[Consumer]:
    unopened = handles.left_unopened(spec.pipeline.user_objects())
    with unopened, contextlib.closing(Consumer(spec)) as consumer:
        if start:
            consumer.load_state_dict(start.state, strict=True, rebatch=start.rebatch)
        yield consumer


def _require_a_regular_run(loaded: Loaded, stood: Position, order: Order) -> None:
    """Refuses to go back before a state, if this loader would have got there by other steps."""
    saved = loaded.state
    sizes = {order.batch_size, state.batch_size_of(saved)}
    if begun := state.rebatched_of(saved):
        sizes.add(begun.batch_size)
    may_lose_lanes = isinstance(order, StreamOrder) and not order.data.repeat
    had_short_batches = may_lose_lanes and saved["order_version"] == 1 and stood.step > 0
    if "remix" in saved or len(sizes) > 1 or had_short_batches:
        raise ArgumentError(
            f"This loader goes on from epoch {stood.epoch}, step {stood.step} of a run that began "
            "with another mix, batch size or release. For an earlier step, build the loader as it "
            "was then, and give state= a state from before that step."
        )
