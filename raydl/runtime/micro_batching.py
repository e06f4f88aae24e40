"""Decides into how many micro-batches a step is cut, and delivers them one by one.

Only collation and delivery know of them. Everything before that, and every state, deals in steps.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from raydl.batching.micro_batches import Span, spans
from raydl.order.base import Order
from raydl.order.slicing import Slice
from raydl.order.step_rows import StepRows
from raydl.runtime.delivery import Delivery


@dataclass(frozen=True)
class MicroBatching:
    """Says how many micro-batches each step has. No rank needs to ask another.

    A step of 7 rows and one of 3, on 2 ranks, with at most 2 rows in each; a dot is a filler:

        [0 1] [2 3]   [7 8]      is_fixed:  [0 1] [2 3]   [7] [8]
        [4 5] [6]     [9]                   [4 5] [6]     [9] [.]

    Attributes:
        size: The most rows in a micro-batch.
        is_fixed: Whether short steps have as many as full ones. Trainers count on that.
        has_budget: Whether steps are short because their rows are long. Those are cut as finely
            as they can be without fillers, or they would need more memory on fewer ranks.
    """

    size: int
    part: Slice
    has_indices: bool
    is_fixed: bool
    has_budget: bool

    @classmethod
    def of(cls, size: int, order: Order, part: Slice) -> MicroBatching:
        has_indices = order.has_indices
        knows_other_ranks = has_indices or part.count == 1
        return cls(
            size=size,
            part=part,
            has_indices=has_indices,
            is_fixed=part.last_batch == "pad" or not knows_other_ranks,
            has_budget=has_indices and order.sampling().schedule.has_budget,
        )

    @property
    def in_a_full_step(self) -> int:
        return self._needed_for(self.part.batch_size)

    @property
    def largest(self) -> int:
        """The most rows that one of this rank's has in a full step."""
        return -(-self.part.size // self.in_a_full_step)

    def count(self, step: StepRows) -> int:
        """Returns how many a step has, given this rank's rows of it."""
        if step.began is not None:  # Sequences keep all their positions, even idle ones.
            return self.in_a_full_step
        return self._count(step.global_sizes[0] if self.has_indices else len(step.valid))

    def count_in_epoch(self, steps: int, short_steps: list[int]) -> int:
        """Returns how many an epoch of so many steps has, given the rows of the short ones."""
        full_steps = steps - len(short_steps)
        return full_steps * self.in_a_full_step + sum(map(self._count, short_steps))

    def _count(self, global_rows: int) -> int:
        if self.is_fixed:
            return self.in_a_full_step
        needed = self._needed_for(global_rows)
        if not self.has_budget:
            return needed
        fewest_rows = global_rows // self.part.count
        return max(needed, min(fewest_rows, self.in_a_full_step))

    def _needed_for(self, global_rows: int) -> int:
        most_rows = -(-global_rows // self.part.count)
        return max(-(-most_rows // self.size), 1)


def rows_in(span: Span, step: StepRows) -> StepRows:
    """Returns the rows of one micro-batch."""
    own = step.with_arrays(lambda array: array[span.rows])
    return replace(own, counts=[len(own.valid)], valid=span.valid_in(step.valid))


def deliveries_of(step: Delivery) -> list[Delivery]:
    """Returns one for each micro-batch of a step. Only the last moves the position on."""
    rows = step.rows
    parts = []
    for number, span in enumerate(spans(len(rows.valid), len(step.batch))):
        own = rows_in(span, rows)
        part = Delivery(
            batch=step.batch[number],
            fields=step.fields.fields[number],
            valid=own.valid,
            rows_by_reader=[own],
            number=0,
            after=step.after if span.ends_step else rows.at(0),
            global_size=step.global_size,
            bad=step.bad if number == 0 else (),
            transfer_seconds=step.transfer_seconds if number == 0 else 0,
        )
        parts.append(part)
    return parts
