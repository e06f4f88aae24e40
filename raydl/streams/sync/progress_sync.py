"""Answers the two questions for which a rank of a stream may need the others.

Who fills a step depends on whether any lane ends in it, which may be another rank's lane. And a
saved state holds the cursors of all lanes.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import Enum, auto

from raydl.core import arguments, waiting
from raydl.errors import RaydlError, warn
from raydl.order.base import Rank
from raydl.order.lane_layout import lanes_of
from raydl.streams.lanes import Lanes
from raydl.streams.sync.peers import Peers
from raydl.streams.sync.progress import Progress, RowByLane, StreamProgress, Windows
from raydl.streams.sync.scout import Scout

# Between two questions, a rank pauses for a tenth of the time that it has waited, within these.
_SHORTEST_PAUSE = 0.001
_SHORTEST_PAUSE_IN_A_CROWD = 0.01
_LONGEST_PAUSE = 0.2
# After so long, it reads the missing lanes itself. The other ranks may not be iterating at all.
_PATIENCE = 5.0
_PATIENCE_IN_A_CROWD = 60.0  # Some of many ranks are always late, and reading for them costs more.
_DELAY_IN_A_CROWD = 0.5  # News takes up to so long to reach all.
_CROWD = 64  # Ranks.

# For ranks that cannot hear each other; see `Scout.work`.
_FEW_SLICES = 8
_WORK_OF_A_CHEAP_STATE = 32 << 20
_WORK_WITHOUT_A_WARNING = 256 << 20
_HOW_TO_CONNECT = (
    "Call torch.distributed.init_process_group() first (gloo will do), and build the loader on all "
    "ranks. Or take the shards from loader.streaming_split(n), which uses Ray."
)


class _Wait(Enum):
    """For how long a rank waits for its peers before it reads a lane itself."""

    BRIEFLY = auto()  # No reader has been asked for the rows.
    A_WHILE = auto()
    FOR_GOOD = auto()


class ProgressSync:
    """Answers from the rank's own progress where it can, then from its peers, and then by reading.

    Its methods take `is_being_read`, which is false if no reader has been asked for the rows.
    """

    def __init__(
        self, own: StreamProgress, rank: Rank, peers: Peers | None, scout: Scout, timeout: float
    ) -> None:
        self.own = own
        self._rank = rank
        self._peers = peers
        self._scout = scout
        self._timeout = timeout
        self._are_peers_silent = False  # Whether the scout has ended the latest wait for them.
        self._is_in_a_crowd = rank.world_size > _CROWD
        self._work_before_saving: int | None = None  # While a state is being saved.
        self._has_warned = False

    def add(self, lanes: Lanes, progress: Progress) -> None:
        """Records what this rank has found out, and tells the others."""
        self.own.add(lanes, progress)
        if progress and self._peers:
            self._peers.tell(lanes, progress)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Within this, it is an error to read much for many ranks that cannot be heard."""
        self._work_before_saving = self._scout.work
        try:
            yield
        finally:
            self._work_before_saving = None

    def learn_rows(
        self,
        lanes: Lanes,
        missing: Callable[[], RowByLane],
        step: int,
        *,
        is_being_read: bool = True,
    ) -> None:
        """Finds out whether the `missing` rows exist, until that returns none."""

        def ask(peers: Peers, rows: RowByLane) -> None:
            self.own.of(lanes).merge_totals(peers.totals(lanes, rows))

        wait = _Wait.A_WHILE if is_being_read else _Wait.BRIEFLY
        self._until_known(missing, ask, lanes, wait, f"which rows step {step} has")

    def windows(
        self,
        lanes: Lanes,
        rows: RowByLane,
        step: int,
        *,
        may_scout: bool,
        is_being_read: bool = True,
    ) -> Windows:
        """Returns the cursor of the window that holds each lane's row.

        Unless it `may_scout`, it waits for its peers for as long as it has any.
        """
        found: Windows = {}

        def missing() -> RowByLane:
            wanted = {lane: row for lane, row in rows.items() if lane not in found}
            found.update(self.own.windows(lanes, wanted))
            return {lane: row for lane, row in wanted.items() if lane not in found}

        def ask(peers: Peers, wanted: RowByLane) -> None:
            found.update(peers.windows(lanes, rows, list(wanted)) | found)

        wait = _Wait.FOR_GOOD
        if may_scout:
            wait = _Wait.A_WHILE if is_being_read else _Wait.BRIEFLY
        self._until_known(missing, ask, lanes, wait, f"where the stream stands at step {step}")
        return found

    def _until_known(
        self,
        missing: Callable[[], RowByLane],
        ask: Callable[[Peers, RowByLane], None],
        lanes: Lanes,
        wait: _Wait,
        question: str,
    ) -> None:
        rows = missing()
        if not rows:
            return
        started = time.monotonic()
        patience = self._patience(wait)
        shortest_pause = _SHORTEST_PAUSE_IN_A_CROWD if self._is_in_a_crowd else _SHORTEST_PAUSE

        def is_known(_seconds: float) -> bool:
            nonlocal rows
            peers = self._peers if self._peers and self._peers.can_answer() else None
            if peers:
                ask(peers, rows)
                rows = missing()
            if not rows:
                self._are_peers_silent = False
                return True
            waited = time.monotonic() - started
            if peers and (waited < patience or (wait is _Wait.FOR_GOOD and peers.are_expected())):
                time.sleep(min(shortest_pause + waited / 10, _LONGEST_PAUSE))
                return False
            self._are_peers_silent |= wait is not _Wait.BRIEFLY
            self._read_towards(lanes, *next(iter(rows.items())), peers)
            rows = missing()
            return not rows

        def explain() -> str:
            ranks = arguments.listed(self._ranks_that_read(set(missing()), lanes))
            return (
                f"rank {self._rank.number} to hear from rank {ranks} {question}. The ranks of a "
                "stream must all be running, and iterate together."
            )

        waiting.until(is_known, self._timeout, explain)

    def _patience(self, wait: _Wait) -> float:
        if self._are_peers_silent:
            return 0
        if wait is _Wait.BRIEFLY:
            return _DELAY_IN_A_CROWD if self._is_in_a_crowd else 0
        return _PATIENCE_IN_A_CROWD if self._is_in_a_crowd else _PATIENCE

    def _read_towards(self, lanes: Lanes, lane: int, row: int, peers: Peers | None) -> None:
        """Starts from the latest window that anyone knows."""
        progress = self.own.of(lanes)
        if peers and (known_rows := int(progress.known_rows(lane + 1)[lane])):
            latest = peers.windows(lanes, {lane: min(known_rows - 1, row)}, [lane])
            progress.add({lane: list(latest.values())})
        is_of_a_job = self._peers and self._rank.world_size > 1
        if is_of_a_job and not (peers and peers.are_expected()):
            self._object_to_much_reading()
        self._scout.read_towards(lanes, lane, row)

    def _object_to_much_reading(self) -> None:
        work = self._scout.work
        slices = self._rank.part.count
        deaf = f"Rank {self._rank.number} cannot hear from the stream's other {slices - 1} ranks"
        before = self._work_before_saving
        if before is not None and slices > _FEW_SLICES and work - before > _WORK_OF_A_CHEAP_STATE:
            self._scout.close()
            raise RaydlError(
                f"{deaf}, so it would have to read all their data to save a state. "
                + _HOW_TO_CONNECT
            )
        if work > _WORK_WITHOUT_A_WARNING and not self._has_warned:
            self._has_warned = True
            warn(f"{deaf}, so it reads their data too, which is slow. {_HOW_TO_CONNECT}")

    def _ranks_that_read(self, lane_numbers: set[int], lanes: Lanes) -> list[int]:
        own_part = self._rank.part
        batch_size = own_part.batch_size
        seats = {lane % lanes.number for lane in lane_numbers}
        ranks = []
        for number, rank in enumerate(self._rank.data_parallel_group):
            part = replace(own_part, number=number)
            its_seats = lanes_of(part.positions(batch_size), batch_size, lanes.number)
            if seats.intersection(its_seats.tolist()):
                ranks.append(rank)
        return ranks
