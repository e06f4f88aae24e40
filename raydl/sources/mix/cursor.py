"""The cursor of a lane of a mix, and how to move it past some rows without reading them.

In a saved state it is a list for each source, and then a dict if the lane was remixed or is in a
later round.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydl.core import bitmask
from raydl.sources.mix.weights import LaneSchedule, Stage
from raydl.streams.cursors import Cursor, check_counts
from raydl.streams.mixing import Delivered, Ranges


class InputCursor(NamedTuple):
    """Where one source stands in a lane. The rows after its `position` are counted from 0.

    Attributes:
        position: Its pass, followed by its `InnerLane` position. It is empty at the beginning.
        seed: It tells this source's random order from that of the others.
        delivered: A mask of the rows to skip, since they came before the mix was changed.
        cuts: For each row that has come in part, the tokens that are gone. There is a list for each
            remix, which counts the tokens that the ones before it have left.
    """

    position: Sequence[Any]
    seed: int
    delivered: np.ndarray = bitmask.EMPTY
    cuts: dict[int, list[Ranges]] = {}  # noqa: RUF012  It is never changed.

    def extras(self) -> list[Any]:
        return [self.seed, bitmask.to_text(self.delivered), sorted(self.cuts.items())]

    @classmethod
    def restored(cls, position: Sequence[Any], extras: Sequence[Any]) -> InputCursor:
        seed, delivered, cuts = extras
        check_counts([seed], 1)
        return cls(position, seed, bitmask.from_text(delivered), dict(cuts))

    def after(self, are_delivered: np.ndarray, cuts: dict[int, Ranges]) -> InputCursor:
        """Marks some of the next rows that it would give. The arguments count only those."""
        mask = np.append(self.delivered, np.zeros(len(are_delivered), bool))
        rows = np.flatnonzero(~mask)[: len(are_delivered)]
        mask[rows] = are_delivered
        all_cuts = {row: own for row, own in self.cuts.items() if not mask[row : row + 1].any()}
        for number, ranges in cuts.items():
            row = int(rows[number])
            all_cuts[row] = [*all_cuts.get(row, []), ranges]
        return self._replace(delivered=bitmask.trimmed(mask), cuts=all_cuts)


class Quota(NamedTuple):
    """What a lane draws in a round after the first. The lists have a value for each source."""

    start: int  # The lane's first row of the round.
    rows: list[int]
    drawn_before: list[int]  # In the rounds between the first and this one.

    @property
    def stop(self) -> int:
        return self.start + sum(self.rows)


class MixCursor(NamedTuple):
    inputs: list[InputCursor]
    quota: Quota | None = None

    @classmethod
    def restored(cls, saved: Cursor, seeds: Sequence[int]) -> MixCursor:
        """`seeds` are those that the sources have unless the cursor states others."""
        positions = list(saved) or [()] * len(seeds)
        if not isinstance(positions[-1], dict):
            return cls([InputCursor(*pair) for pair in zip(positions, seeds, strict=True)])
        extras = positions.pop()
        pairs = zip(positions, extras["inputs"], strict=True)
        quota = extras["quota"] and Quota(*extras["quota"])
        return cls([InputCursor.restored(*pair) for pair in pairs], quota)

    def saved(self, seeds: Sequence[int]) -> Cursor:
        positions = [each.position for each in self.inputs]
        has_extras = any(
            each.seed != seed or len(each.delivered) or each.cuts
            for each, seed in zip(self.inputs, seeds, strict=True)
        )
        if not (has_extras or self.quota):
            return tuple(positions)
        inputs = [each.extras() for each in self.inputs]
        return (*positions, {"inputs": inputs, "quota": self.quota and list(self.quota)})

    def schedule(self, stages: Sequence[Stage], lane: int, widths: Sequence[int]) -> LaneSchedule:
        if self.quota:
            return LaneSchedule([Stage(0, list(self.quota.rows))], lane, len(widths))
        return LaneSchedule.of_mix(stages, lane, widths)

    def inputs_after(self, delivered: Delivered, schedule: LaneSchedule) -> list[InputCursor]:
        """Returns where each source stands, if this is the cursor of `delivered.window`."""
        start = delivered.window.start
        count = max([len(delivered.mask), *(row - start + 1 for row in delivered.parts)])
        mask = np.append(delivered.mask, np.zeros(count - len(delivered.mask), bool))
        moved = []
        for cursor, places in zip(self.inputs, schedule.places(start, count), strict=True):
            cuts = {
                int(np.searchsorted(places, row - start)): ranges
                for row, ranges in delivered.parts.items()
                if row - start in places
            }
            moved.append(cursor.after(mask[places], cuts))
        return moved
