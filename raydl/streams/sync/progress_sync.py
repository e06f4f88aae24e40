"""Answers the two questions for which a rank of a stream may need the others.

A step exists if some lane has a row for it, which may be another rank's lane. And a saved state
holds the cursors of all lanes.
"""

import time
from collections.abc import Callable
from dataclasses import replace

from raydl.core import arguments, waiting
from raydl.order.base import Rank
from raydl.order.lane_layout import lanes_of
from raydl.streams.cursors import LaneCursor
from raydl.streams.sync.peers import Peers
from raydl.streams.sync.progress import Lanes, Progress, RowByLane, StreamProgress

# Between two questions, a rank pauses for a tenth of the time that it has waited, within these.
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.2


class ProgressSync:
    """Answers from the rank's own progress where it can, and otherwise waits for its peers."""

    def __init__(self, own: StreamProgress, rank: Rank, peers: Peers, timeout: float) -> None:
        self.own = own
        self._rank = rank
        self._peers = peers
        self._timeout = timeout

    def add(self, lanes: Lanes, progress: Progress) -> None:
        """Records what this rank has found out, and tells the others."""
        self.own.add(lanes, progress)
        if progress:
            self._peers.tell(lanes, progress)

    def has_rows(self, lanes: Lanes, rows: RowByLane, every: bool, step: int) -> bool:
        """Returns whether any lane has its row, or `every` lane does."""
        progress = self.own.of(lanes)
        answer = progress.has_rows(rows, every)
        if answer is not None:
            return answer

        def missing() -> RowByLane:
            if progress.has_rows(rows, every) is not None:
                return {}
            return progress.unknown_rows(rows)

        def ask() -> None:
            progress.merge_totals(self._peers.totals(lanes, missing()))

        self._ask_until_known(missing, ask, lanes, f"whether step {step} exists")
        return bool(progress.has_rows(rows, every))

    def windows(self, lanes: Lanes, rows: RowByLane, step: int) -> dict[int, LaneCursor]:
        """Returns the cursor of the window that holds each lane's row."""
        found = self.own.windows(lanes, rows)

        def missing() -> RowByLane:
            return {lane: row for lane, row in rows.items() if lane not in found}

        def ask() -> None:
            found.update(self._peers.windows(lanes, missing()))

        if missing():
            self._ask_until_known(missing, ask, lanes, f"where the stream stands at step {step}")
        return found

    def _ask_until_known(
        self,
        missing: Callable[[], RowByLane],
        ask: Callable[[], None],
        lanes: Lanes,
        question: str,
    ) -> None:
        ask()
        started = time.monotonic()

        def is_known(_seconds: float) -> bool:
            if missing():
                waited = time.monotonic() - started
                time.sleep(min(_SHORTEST_PAUSE + waited / 10, _LONGEST_PAUSE))
                ask()
            return not missing()

        def explain() -> str:
            ranks = arguments.listed(self._ranks_that_read(set(missing()), lanes))
            return (
                f"rank {self._rank.number} to hear from rank {ranks} {question}. The ranks of a "
                "stream must all be running, and iterate together."
            )

        waiting.until(is_known, self._timeout, explain)

    def _ranks_that_read(self, lane_numbers: set[int], lanes: Lanes) -> list[int]:
        own_part = self._rank.part
        batch_size = own_part.batch_size
        ranks = []
        for rank in range(self._rank.world_size):
            part = replace(own_part, number=rank * own_part.count // self._rank.world_size)
            its_lanes = lanes_of(part.positions(batch_size), batch_size, lanes.number)
            if lane_numbers.intersection(its_lanes.tolist()):
                ranks.append(rank)
        return ranks
