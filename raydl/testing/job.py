"""Runs all ranks of a training job in lockstep in this process, and records what they get."""

import json
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

from raydl.batching.collation import Collation
from raydl.batching.targets import ToNumpy
from raydl.order.base import Rank
from raydl.order.position import Position
from raydl.readers import Readers
from raydl.runtime.consumer import Consumer
from raydl.runtime.delivery import Delivery
from raydl.runtime.spec import ShardSpec
from raydl.testing import values
from raydl.testing.copies import CopiesPool, Original

WHOLE_BATCH = -1  # As a position, for a batch that is recorded as its collation left it.


class Step(NamedTuple):
    """What the ranks got at one step."""

    at: Position
    rows: dict[int, values.Fields]  # The valid rows, by position in the global batch.
    states: list[str]  # What the ranks saved after the step, as JSON.


class RanksDisagree(Exception):
    """The ranks are not at the same step."""


class Job:
    """A loader as it is now. Each run, each rank and each reader gets a fresh copy of it.

    A rank's collation may depend on its slice, as padding does. So where the user has chosen one,
    a job either records the samples before it or, with `collates`, the batches after it.
    """

    def __init__(self, spec: ShardSpec, collates: bool = False) -> None:
        collation = spec.pipeline.collation
        self.has_own_collation = collation.is_chosen
        self._collates = collates
        spec = Original(spec).copy_with_classes()
        if self.has_own_collation and not collates:
            spec.pipeline.collation = Collation(function=list)
            spec.pipeline.collation.as_returned = collation.as_returned
        _ = spec.order.probes.digests  # Once, and not in every copy.
        self.spec = Original(spec)

    def run(self, steps: int, state: str | None, world: int = 1, readers: int = 1) -> list[Step]:
        """Returns the next steps, across epochs, from a state or else from the start."""
        with ExitStack() as stack:
            ranks = [
                stack.enter_context(closing(self._consumer(number, world, readers)))
                for number in range(world)
            ]
            if state is not None:
                for rank in ranks:
                    rank.load_state_dict(json.loads(state), strict=True, rebatch=False)
            savers = ranks
            if not ranks[0].spec.order.has_indices:
                # With no others to ask, a stream's rank reads all lanes to save a state. So only
                # one rank saves, and runs of other lengths choose another.
                savers = [ranks[steps % world]]
            taken: list[Step] = []
            while len(taken) < steps:
                one_pass = self._one_pass(ranks, savers, steps - len(taken))
                if not one_pass:
                    break
                taken += one_pass
            return taken

    def _consumer(self, number: int, world: int, readers: int) -> Consumer:
        spec = self.spec.copy_with_classes()
        part = replace(spec.rank.part, number=number, count=world)
        # A world of 0 matches no process group, so the caller's real ranks hear nothing of this.
        rank = Rank(number, world_size=0, part=part)
        settings = Readers(per_shard=readers, device="cpu", timeout=spec.readers.timeout)
        return Consumer(
            ShardSpec(spec.pipeline, settings, rank, name="check", pool_factory=CopiesPool)
        )

    def _one_pass(
        self, ranks: list[Consumer], savers: list[Consumer], most_steps: int
    ) -> list[Step]:
        passes = [rank.one_pass(ToNumpy(), self._record) for rank in ranks]
        taken: list[Step] = []
        while len(taken) < most_steps:
            slices = [next(each, None) for each in passes]
            delivered = [each for each in slices if each is not None]
            if not delivered:
                break
            at = delivered[0].at
            if len(delivered) < len(ranks) or any(each.at != at for each in delivered):
                raise RanksDisagree(f"only some ranks have epoch {at.epoch}, step {at.step}")
            rows = {position: row for each in delivered for position, row in each.rows.items()}
            taken.append(Step(at, rows, [json.dumps(rank.state_dict()) for rank in savers]))
        return taken

    def _record(self, delivery: Delivery) -> Step:
        """Returns one rank's part of a step."""
        batch = delivery.batch
        rows = delivery.rows
        if self._collates:
            return Step(rows.at(0), {WHOLE_BATCH: values.record(batch)}, [])
        recorded = {}
        first = rows.first()
        for row in rows.valid.nonzero()[0].tolist():
            sample = batch[row] if self.has_own_collation else values.row_of(batch, row)
            attributes = {"batch.indices": rows.indices[row], "batch.first": first[row]}
            recorded[int(rows.positions[row])] = values.record(sample) | values.record(attributes)
        return Step(rows.at(0), recorded, [])
