"""A finished batch on its way from the prefetcher to the caller."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.batch import Attributes
from raydl.core.bad_samples import BadSample
from raydl.core.randomness import key
from raydl.core.tree import Tree
from raydl.order.position import Position
from raydl.order.step_rows import StepRows


@dataclass(slots=True)
class Delivery:
    """A batch, with what is known about it.

    Attributes:
        batch: Whatever the target or the user's `collate` function has made.
        fields: The columns that the batch was made from, for the first of `rows_by_reader`.
        valid: False for each filler. The caller has another copy.
        rows_by_reader: The rows of the steps that have travelled with this one.
        number: Which of those steps it is.
        after: Where the run goes on.
    """

    batch: Any
    fields: Tree
    valid: np.ndarray
    rows_by_reader: Sequence[StepRows]
    number: int
    after: Position
    global_size: int | None
    bad: Sequence[BadSample]
    transfer_seconds: float

    @property
    def rows(self) -> StepRows:
        """This step's rows. Few need them, and a small batch costs little more than they do."""
        return rows_of_step(self.rows_by_reader, self.number)


def rows_of_step(rows_by_reader: Sequence[StepRows], number: int) -> StepRows:
    return StepRows.merge([rows.cut(number, number + 1) for rows in rows_by_reader])


def attributes_of(step: StepRows, seed: int, has_indices: bool) -> Attributes:
    """Returns the attributes of one step's batch, given the loader's seed."""
    position = step.at(0)
    return Attributes(
        indices=step.indices.copy() if has_indices else None,
        valid=step.valid.copy(),
        first=step.first(),
        global_size=step.valid_on_all_ranks(),
        epoch=position.epoch,
        step=position.step,
        seed=key("batch", seed, *position) >> 32,
        ends_step=True,
    )
