"""Says how a source's files and lanes have changed within an epoch, and what that means for a lane.

Files that were appended join at a pass that no lane had begun. When the batch grows, each lane
forks: its first child goes on as it was, and from a mark on all its children share its data.

    lane 0   a a a a | a a            The mark lies after all that the lane had read, so the
                     | b b            window that a state has saved stays the same.
                     | c c

A source is the whole stream, which has the name "", or one of those that it mixes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raydl.order.lane_layout import lane_widths
from raydl.streams.cursors import check_counts

BEYOND = 1 << 52  # It lies after every pass and place.


class Mark(NamedTuple):
    """The first thing that a lane has not read."""

    pass_number: int = 0
    place: int = BEYOND  # Among its stretches of files, or in the pass over an indexed source.
    block: int = 0


class Era(NamedTuple):
    """The passes before `stop` have only some of the files."""

    stop: int
    ranges: Sequence[Sequence[int]]

    @classmethod
    def of(cls, stop: int, files: np.ndarray) -> Era:
        runs = np.split(files, np.flatnonzero(np.diff(files) > 1) + 1)
        return cls(stop, tuple((int(run[0]), int(run[-1]) + 1) for run in runs))

    @property
    def files(self) -> np.ndarray:
        return np.concatenate([np.arange(start, stop) for start, stop in self.ranges])


class Growth(NamedTuple):
    """The lanes before they forked."""

    batch_size: int
    lanes: int
    marks: Sequence[Mark] = ()  # One for each, once they are known.


class History(NamedTuple):
    eras: tuple[Era, ...] = ()
    growths: tuple[Growth, ...] = ()

    @classmethod
    def of_json(cls, values: Sequence[Any]) -> History:
        """Raises a `ValueError` or `TypeError` unless the values have the right form."""
        eras = tuple(Era(stop, tuple(map(tuple, ranges))) for stop, ranges in values[0])
        growths = tuple(
            Growth(batch_size, lanes, [Mark(*mark) for mark in marks])
            for batch_size, lanes, marks in values[1]
        )
        for era in eras:
            for bounds in era.ranges:
                check_counts([era.stop, *bounds], 3)
        for batch_size, lanes, marks in growths:
            if not 0 < lanes <= batch_size or len(marks) not in (0, lanes):
                raise ValueError(values)
        return cls(eras, growths)

    @property
    def is_pending(self) -> bool:
        """Whether its latest change waits for a look at how far the lanes have read."""
        return any(era.stop == BEYOND for era in self.eras) or self._lacks_marks

    @property
    def _lacks_marks(self) -> bool:
        return bool(self.growths) and not self.growths[-1].marks

    def appended_to(self, earlier: np.ndarray) -> History:
        """`earlier` has the number that each of the former files has now."""
        renumbered = [Era.of(era.stop, earlier[era.files]) for era in self.eras]
        return self._replace(eras=(*renumbered, Era.of(BEYOND, earlier)))

    def grown_from(self, widths: Sequence[int]) -> History:
        return self._replace(growths=(*self.growths, Growth(sum(widths), len(widths))))

    def lanes_that_have_read(self, lanes: int) -> range:
        return range(0, lanes, lanes // self.growths[-1].lanes if self._lacks_marks else 1)

    def settled(self, reaches: Sequence[Reach]) -> History:
        """Takes in how far each of the `lanes_that_have_read` has got."""
        next_pass = max(reach.last_pass for reach in reaches) + 1
        eras = (era._replace(stop=next_pass) if era.stop == BEYOND else era for era in self.eras)
        growths = list(self.growths)
        if self._lacks_marks:
            growths[-1] = growths[-1]._replace(marks=[reach.mark for reach in reaches])
        return History(tuple(eras), tuple(growths))

    def descent_of(self, lane: Seat) -> tuple[Seat, Past]:
        """Returns the seat with which a lane was born, and what it needs to find its data."""
        born = lane
        is_heir = True
        forks: list[Fork] = []
        for growth in reversed(self.growths):
            children = len(lane.widths) // growth.lanes
            parent, child = divmod(lane.number, children)
            if growth.marks:
                forks.insert(0, Fork(child, children, growth.marks[parent], len(lane.widths)))
            lane = Seat(parent, lane_widths(growth.batch_size, growth.lanes))
            is_heir = is_heir and child == 0
            if is_heir:
                born = lane
        return born, Past(self.eras, lane if self.growths else None, tuple(forks))


class Seat(NamedTuple):
    number: int
    widths: tuple[int, ...]

    def after(self, passes: int) -> Seat:
        return self._replace(number=(self.number + passes) % len(self.widths))


class Fork(NamedTuple):
    child: int
    children: int
    mark: Mark
    lanes: int  # Of all families together.


@dataclass
class Reach:
    """A source's lane writes into this how far it has got."""

    mark: Mark = Mark()  # noqa: RUF009  It is a tuple.
    last_pass: int = 0  # Of the rows that it has handed on.


@dataclass(frozen=True)
class Past:
    """What a source's history means for one lane.

    Attributes:
        root: If lanes have forked, the first ancestor, to which the data is still dealt.
        passes_before: Those that a mix has made over the source before it opened this lane.
    """

    eras: tuple[Era, ...] = ()
    root: Seat | None = None
    forks: tuple[Fork, ...] = ()
    passes_before: int = 0
    reach: Reach | None = None

    @property
    def first_pass(self) -> int:
        return max((fork.mark.pass_number for fork in self.forks if fork.child), default=0)

    def era_of(self, own_pass: int) -> Era | None:
        """Returns `None` if the pass has all the files."""
        return next((era for era in self.eras if self.passes_before + own_pass < era.stop), None)

    def note_read(self, own_pass: int, place: int, block: int = 0) -> None:
        if self.reach:
            self.reach.mark = Mark(self.passes_before + own_pass, place, block)

    def note_handed_on(self, own_pass: int) -> None:
        if self.reach:
            self.reach.last_pass = self.passes_before + own_pass


def as_text(histories: Mapping[str, History]) -> str:
    """Text is quick to hash and to send."""
    eventful = {name: history for name, history in histories.items() if any(history)}
    return json.dumps(eventful, sort_keys=True) if eventful else ""


@lru_cache(8)
def of_text(text: str) -> Mapping[str, History]:
    return {name: History.of_json(values) for name, values in json.loads(text or "{}").items()}
