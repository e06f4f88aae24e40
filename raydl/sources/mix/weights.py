"""The weights of a mix, which may change at stated rows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.sources.mix.shares import Shares

WeightsArgument = Sequence[float] | Mapping[str, float]


class Stage(NamedTuple):
    start: int  # The rows that come before it.
    weights: list[float]  # Of each source.


def stages_of(
    weights: WeightsArgument | None, then: Mapping[int, WeightsArgument] | None, names: list[str]
) -> list[Stage]:
    """Checks the arguments of `Mix`."""
    stages = [Stage(0, _shares_of([1] * len(names) if weights is None else weights, names))]
    if then is None:
        return stages
    if not isinstance(then, Mapping):
        raise ArgumentTypeError(f"then must map numbers of rows to weights, not {then!r}.")
    later = {arguments.integer("A key of then", start, 1): each for start, each in then.items()}
    return stages + [Stage(start, _shares_of(later[start], names)) for start in sorted(later)]


def stage_at(stages: Sequence[Stage], row: int) -> int:
    return bisect.bisect_right(stages, row, key=lambda stage: stage.start) - 1


def part_of(rows: int, lane: int, widths: Sequence[int]) -> int:
    """Returns how many of a mix's first rows are a lane's."""
    steps, positions = divmod(rows, sum(widths))
    return steps * widths[lane] + min(max(positions - sum(widths[:lane]), 0), widths[lane])


class LaneSchedule:
    """Says which source each row of one lane comes from. Its stages count the lane's own rows."""

    def __init__(self, stages: Sequence[Stage], lane: int, lanes: int) -> None:
        self._stages = stages
        self._shares = [Shares(stage.weights, lane, lanes) for stage in stages]

    @classmethod
    def of_mix(cls, stages: Sequence[Stage], lane: int, widths: Sequence[int]) -> LaneSchedule:
        """Begins each stage when the lane has had its part of the rows before it."""
        own = [Stage(part_of(start, lane, widths), weights) for start, weights in stages]
        return cls(own, lane, len(widths))

    def places(self, start: int, count: int) -> list[np.ndarray]:
        """Returns for each source which of the `count` rows from `start` on are its own."""
        number = stage_at(self._stages, start)
        is_last = number + 1 == len(self._stages)
        in_stage = count if is_last else min(self._stages[number + 1].start - start, count)
        found = self._shares[number].places(start, in_stage)
        if in_stage == count:
            return found
        later = self.places(start + in_stage, count - in_stage)
        return [np.append(own, more + in_stage) for own, more in zip(found, later, strict=True)]

    def cut_at_stages(self, rows: range) -> list[range]:
        starts = {stage.start for stage in self._stages if stage.start in rows}
        bounds = sorted({rows.start, *starts, rows.stop})
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def is_still_used(self, source: int, row: int) -> bool:
        stages = self._stages[stage_at(self._stages, row) :]
        return any(stage.weights[source] for stage in stages)


def _shares_of(weights: WeightsArgument, names: list[str]) -> list[float]:
    if isinstance(weights, Mapping):
        given = _by_name(weights, names)
    else:
        given = arguments.vector("weights", weights).tolist()
    numbers = [float(arguments.number("A weight", weight, 0, 1e300)) for weight in given]
    if len(numbers) != len(names):
        raise ArgumentError(f"There are {len(numbers)} weights for {len(names)} sources.")
    if not any(numbers):
        raise ArgumentError("No weight is above 0; one must be.")
    # They are rounded so that [7, 3] is the same run as [0.7, 0.3].
    return [float(f"{number / sum(numbers):.12g}") for number in numbers]


def _by_name(weights: Mapping[str, float], names: list[str]) -> list[float]:
    if unknown := [name for name in weights if name not in names]:
        raise ArgumentError(
            f"There is a weight for {unknown[0]!r}, but the sources are {arguments.listed(names)}."
        )
    if lacking := [name for name in names if name not in weights]:
        raise ArgumentError(f"There is no weight for {lacking[0]!r}. State 0 to leave it out.")
    return [weights[name] for name in names]
