"""What the ranks of a stream tell each other: where their lanes stand, and where they end."""

import time
from collections.abc import Callable
from dataclasses import replace

from raydl.core import arguments, waiting
from raydl.order.base import Rank
from raydl.order.lane_layout import lanes_of
from raydl.streams.cursors import LaneCursor
from raydl.streams.sync.peers import Peers
from raydl.streams.sync.progress import Lanes, Progress, StreamProgress


class ProgressSync:
    """A rank answers from its own progress where it can, and otherwise asks its peers."""

    def __init__(self, own: StreamProgress, rank: Rank, peers: Peers, timeout: float) -> None:
        self.own, self._rank, self._peers, self._timeout = own, rank, peers, timeout

    def add(self, lanes: Lanes, progress: Progress) -> None:
        self.own.add(lanes, progress)
        if progress:
            self._peers.tell(lanes, progress)

    def has_rows(self, lanes: Lanes, rows: dict[int, int], every: bool, step: int) -> bool:
        progress = self.own.of(lanes)

        def awaited() -> list[int]:
            answer = progress.has_rows(rows, every)
            return answer if isinstance(answer, list) else []

        def ask(numbers: list[int]) -> None:
            progress.merge_totals(self._peers.totals(lanes, {n: rows[n] for n in numbers}))

        self._wait(awaited, ask, lanes, f"whether step {step} exists")
        return bool(progress.has_rows(rows, every))

    def windows(self, lanes: Lanes, rows: dict[int, int], step: int) -> dict[int, LaneCursor]:
        found = self.own.windows(lanes, rows)
        self._wait(
            lambda: [lane for lane in rows if lane not in found],
            lambda numbers: found.update(self._peers.windows(lanes, {n: rows[n] for n in numbers})),
            lanes,
            f"where the stream stands at step {step}",
        )
        return found

    def _wait(
        self,
        awaited: Callable[[], list[int]],
        ask: Callable[[list[int]], None],
        lanes: Lanes,
        question: str,
    ) -> None:
        if not awaited():
            return
        ask(awaited())
        started = time.monotonic()

        def is_known(_: float) -> bool:
            if awaited():
                time.sleep(min(0.001 + (time.monotonic() - started) / 10, 0.2))
                ask(awaited())
            return not awaited()

        waiting.until(is_known, self._timeout, lambda: self._explain(awaited(), lanes, question))

    def _explain(self, awaited: list[int], lanes: Lanes, question: str) -> str:
        own, world = self._rank.part, self._rank.world_size
        parts = (replace(own, number=rank * own.count // world) for rank in range(world))
        held = (
            lanes_of(part.positions(own.batch_size), own.batch_size, lanes.number) for part in parts
        )
        ranks = [rank for rank, theirs in enumerate(held) if set(theirs.tolist()) & set(awaited)]
        return (
            f"rank {self._rank.number} to hear from rank {arguments.listed(ranks)} "
            f"{question}. The ranks of a stream must all be running, and iterate together."
        )
