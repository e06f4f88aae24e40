"""A finished batch on its way from the prefetcher to the caller."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.core.bad_samples import BadSample
from raydl.core.tree import Tree
from raydl.order.position import Position
from raydl.order.step_rows import StepRows


@dataclass(slots=True)
class Delivery:
    """A batch, with what is known about it.

    Attributes:
        batch: Whatever the target or the user's `collate` function has made.
        fields: The same values before they became the caller's.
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
        """This step's rows. Cutting them out costs a fifth of a small batch, and few need them."""
        cuts = [rows.cut(self.number, self.number + 1) for rows in self.rows_by_reader]
        return StepRows.merge(cuts)
