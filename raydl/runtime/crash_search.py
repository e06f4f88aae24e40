"""Finds the sample that ends a reader's process, by running the step again.

A watched reader counts the samples that it begins, and reports the count to an actor that outlives
it. Reports thin out as the count grows, so a million samples cost a few hundred. After a crash the
next run begins its dense reports at the last one that arrived. That is bisection, but each run
narrows the range at least 32 times.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_DENSE_BITS = 6  # The first 2**6 samples are all reported.
_DEATHS_BEFORE_WATCHING = 2  # One death is more likely a lost node, or a kill.
MOST_DEATHS = 12


class Report(NamedTuple):
    begun: int
    sample: int | None  # Unless the next report is more than one sample away.


class Marker:
    """In the reader. Samples before `start` are known to be harmless."""

    def __init__(self, start: int, report: Callable[[Report], None]) -> None:
        self._start, self._report = start, report
        self._count, self._due = 0, start

    def __call__(self, sample: int | None, left: int) -> int:
        """Work on `sample` begins. Returns how many of the `left` samples may go together."""
        if self._count == self._due:
            stride = 1 << max((self._count - self._start).bit_length() - _DENSE_BITS, 0)
            self._report(Report(self._count, sample if stride == 1 else None))
            self._due += stride
        together = min(left, self._due - self._count)
        self._count += together
        return together


class CrashSearch:
    """The deaths at one step. Each reader has its own count, so a lost node is one event."""

    def __init__(self) -> None:
        self.watched: dict[int, int] = {}  # By reader, where its `Marker` starts.
        self.culprit: int | None = None
        self._deaths: Counter[int] = Counter()
        self._suspects: dict[int, int | None] = {}

    @property
    def is_hopeless(self) -> bool:
        return max(self._deaths.values()) >= MOST_DEATHS

    def note_death(self, reader: int, last: Report | None) -> None:
        self._deaths[reader] += 1
        if self._deaths[reader] >= _DEATHS_BEFORE_WATCHING:
            self.watched.setdefault(reader, 0)
        if last:
            # One crash at a sample may be chance.
            if last.sample is not None and last.sample == self._suspects.get(reader):
                self.culprit = last.sample
            self._suspects[reader], self.watched[reader] = last.sample, last.begun
