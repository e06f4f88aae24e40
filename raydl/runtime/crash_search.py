"""Finds the sample that ends a reader's process, by running the step again.

A watched reader counts the samples that it begins, and reports the count to a process that
outlives it. Reports thin out as the count grows, so a million samples cost a few hundred. After a
crash the next run begins its dense reports at the last one that arrived. That is bisection, but
each run narrows the range at least 32 times.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_DENSE_BITS = 6  # The first 2**6 samples are all reported.
_DEATHS_BEFORE_WATCHING = 2  # One death is more likely a lost node, or a kill.
MOST_DEATHS = 12


class Report(NamedTuple):
    """Says how far a watched reader has got within its call."""

    begun: int  # The samples that it had begun before this one.
    sample: int | None  # This one's index, unless the next report is more than one sample away.


class Marker:
    """Counts samples in the reader, and reports. Those before `start` are known to be harmless."""

    def __init__(self, start: int, report: Callable[[Report], None]) -> None:
        self._start = start
        self._report = report
        self._count = 0
        self._due = start  # The count at which the next report is sent.

    def __call__(self, sample: int | None, left: int) -> int:
        """Notes that work on `sample` begins. Returns how many of the `left` may go together."""
        if self._count == self._due:
            distance = self._count - self._start
            stride = 1 << max(distance.bit_length() - _DENSE_BITS, 0)
            self._report(Report(self._count, sample if stride == 1 else None))
            self._due += stride
        together = min(left, self._due - self._count)
        self._count += together
        return together


class CrashSearch:
    """Counts the deaths at one step by reader, so that a lost node is one event."""

    def __init__(self) -> None:
        self.watched: dict[int, int] = {}  # By reader, where its `Marker` starts.
        self.culprit: int | None = None  # The index of the sample, once it is found.
        self._deaths: Counter[int] = Counter()
        self._suspects: dict[int, int | None] = {}  # By reader, the sample of its latest crash.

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
            self._suspects[reader] = last.sample
            self.watched[reader] = last.begun
