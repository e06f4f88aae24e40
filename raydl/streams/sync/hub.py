"""What a stream's coordinator holds, and what its relays do.

All shards ask much the same, so an answer about windows is kept as the bytes that are sent.
"""

import pickle
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from raydl.order.base import Link
from raydl.streams.lanes import Lanes
from raydl.streams.sync.progress import Progress, StreamProgress, Windows, unpack_rows

Report = tuple[Lanes, Progress]

_ANSWERS_KEPT = 8
INTERVAL = 0.04  # Seconds between a relay's calls.
_SECONDS_OF_INTEREST = 1.0  # A relay keeps totals fresh for so long after a shard has asked.


@dataclass
class _Answer:
    found: Windows = field(default_factory=dict)
    pickled: bytes = pickle.dumps({})
    is_complete: bool = False
    asked_at: float = -_SECONDS_OF_INTEREST


class _Answers:
    """Keeps the answers to the latest questions about windows."""

    def __init__(self) -> None:
        self._by_question: dict[tuple[Lanes, bytes], _Answer] = {}

    def to(self, lanes: Lanes, rows: bytes) -> _Answer:
        answer = self._by_question.pop((lanes, rows), None) or _Answer()
        self._by_question[lanes, rows] = answer
        if len(self._by_question) > _ANSWERS_KEPT:
            del self._by_question[next(iter(self._by_question))]
        return answer


class _Server(ABC):
    """What shards and relays call."""

    def __repr__(self) -> str:
        return "the other ranks' lanes"

    @abstractmethod
    def add(self, lanes: Lanes, progress: Progress) -> None: ...

    @abstractmethod
    def totals(self, lanes: Lanes) -> bytes: ...

    def exchange(self, reports: Sequence[Report], wanted: Sequence[Lanes]) -> list[bytes]:
        """Takes a relay's reports, and returns the totals that it wants."""
        for report in reports:
            self.add(*report)
        return list(map(self.totals, wanted))


class Hub(_Server):
    """Holds the progress of all ranks."""

    def __init__(self) -> None:
        self._progress = StreamProgress()
        self._answers = _Answers()

    def add(self, lanes: Lanes, progress: Progress) -> None:
        self._progress.add(lanes, progress)

    def totals(self, lanes: Lanes) -> bytes:
        return self._progress.of(lanes).totals.tobytes()

    def windows(self, lanes: Lanes, rows: bytes) -> tuple[bytes, bool]:
        """Returns pickled `Windows` for `pack_rows(...)`, and whether all rows have one."""
        answer = self._answers.to(lanes, rows)
        if not answer.is_complete:
            asked = unpack_rows(rows).items()
            missing = {lane: row for lane, row in asked if lane not in answer.found}
            if news := self._progress.windows(lanes, missing):
                answer.found |= news
                answer.pickled = pickle.dumps(answer.found)
            answer.is_complete = len(news) == len(missing)
        return answer.pickled, answer.is_complete


class HubRelay(_Server):
    """Answers some shards or relays as the `Hub` would, and calls that at a fixed rate for them.

    Its totals are therefore a little behind, which only makes them lower bounds of less use.
    """

    def __init__(self, hub: Link) -> None:
        self._hub = hub
        self._told = StreamProgress()  # For a new hub.
        self._unsent: deque[Report] = deque()
        self._totals: dict[Lanes, bytes] = {}
        self._asked_at: dict[Lanes, float] = {}
        self._answers = _Answers()

    def start(self) -> None:
        """Called in the actor."""
        self._hub.keep_informed(self._told.as_messages)
        threading.Thread(target=self._run, name="raydl-relay", daemon=True).start()

    def add(self, lanes: Lanes, progress: Progress) -> None:
        # Where ranks outnumber the lanes, neighbours report the same.
        if news := self._told.of(lanes).unknown_of(progress):
            self._told.add(lanes, news)
            self._unsent.append((lanes, news))

    def totals(self, lanes: Lanes) -> bytes:
        self._asked_at[lanes] = time.monotonic()
        return self._totals.get(lanes, b"")

    def windows(self, lanes: Lanes, rows: bytes) -> tuple[bytes, bool]:
        answer = self._answers.to(lanes, rows)
        if not answer.is_complete and time.monotonic() > answer.asked_at + INTERVAL:
            answer.pickled, answer.is_complete = self._hub.ask("windows", lanes, rows).get()
            answer.asked_at = time.monotonic()
        return answer.pickled, answer.is_complete

    def _call_the_hub(self) -> None:
        """Passes on what the shards have told, and fetches what they ask for."""
        since = time.monotonic() - _SECONDS_OF_INTEREST
        wanted = [lanes for lanes, at in self._asked_at.copy().items() if at > since]
        reports = list(self._unsent.copy())
        if reports or wanted:
            totals = self._hub.ask("exchange", reports, wanted).get()
            self._totals = dict(zip(wanted, totals, strict=True))
            for _ in reports:
                self._unsent.popleft()

    def _run(self) -> None:
        while True:
            due = time.monotonic() + INTERVAL
            try:
                self._call_the_hub()
            except Exception:  # It is tried again. A shard that waits for too long says so.
                due += _SECONDS_OF_INTEREST
            time.sleep(max(due - time.monotonic(), 0))
