"""Follows a stream's stored rows through its stages, for `exclude=` and `Loader.origins`.

Usually a row's ID only has to name a place for an error message. These two need it to be exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raydl.core.failure import Failure
from raydl.data.origins import NO_IDS, are_among


@dataclass(frozen=True, eq=False)
class Lineage:
    """Says whose lineage a lane must keep track of.

    Attributes:
        excluded: The IDs, in ascending order, of rows that must not reach a batch. They still go
            through all stages, since the order and the random values of the others depend on them.
        traces: Whether a row that is made of several gets a `Several` as its ID.
    """

    excluded: np.ndarray = field(default_factory=lambda: NO_IDS)
    traces: bool = False

    def excludes(self, ids: np.ndarray) -> np.ndarray:
        return are_among(ids, self.excluded)

    def concerns(self, ids: np.ndarray) -> bool:
        return self.traces or bool(len(self.excluded) and self.excludes(ids).any())

    def reported(self, failures: list[tuple[int, Failure]]) -> list[tuple[int, Failure]]:
        """Leaves out the bad rows that are excluded anyway."""
        if not failures:
            return failures
        are_excluded = self.excludes(np.array([row_id for row_id, _ in failures], np.int64))
        return list(itertools.compress(failures, ~are_excluded))

    def between(self, first_id: int, stop_id: int) -> Lineage:
        """Returns that of one source of a mix, which counts its IDs from 0."""
        start, stop = np.searchsorted(self.excluded, [first_id, stop_id])
        return replace(self, excluded=self.excluded[start:stop] - first_id)


UNUSED = Lineage()


class Several(int):
    """The ID of a row that is made of any number of stored ones.

    As a number it is the ID that the row has anyway, so all stages pass it on as they are.
    """

    members: tuple[int, ...]

    def __new__(cls, row_id: int, members: Iterable[int]) -> Several:
        several = super().__new__(cls, row_id)
        several.members = tuple(each for member in members for each in members_of(member))
        return several

    def __add__(self, shift: int) -> Several:
        return Several(int(self) + shift, (member + shift for member in self.members))


def members_of(row_id: int) -> Sequence[int]:
    return row_id.members if isinstance(row_id, Several) else (int(row_id),)
