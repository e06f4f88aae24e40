"""What the ranks of a stream tell each other: where their lanes stand, and where they end."""

import time
from collections.abc import Callable
from dataclasses import replace

from raydl.core import arguments, waiting
from raydl.errors import RaydlError
from raydl.order.base import Link, Rank
from raydl.order.lanes import lanes_of
from raydl.order.position import Position
from raydl.order.progress import Progress, StreamProgress
from raydl.order.stages.base import Windows


class ProgressSync:
    """A rank answers from its own progress where it can, and otherwise asks the coordinator."""

    def __init__(self, own: StreamProgress, rank: Rank, link: Link | None, timeout: float) -> None:
        self._own, self._rank, self._link, self._timeout = own, rank, link, timeout
        if link:
            link.keep_informed(own.as_messages)

    def add(self, epoch: int, progress: Progress) -> None:
        self._own.add(epoch, progress)
        if progress and self._link:
            self._link.ask("add", epoch, progress)

    def has_step(self, at: Position, whole: bool) -> bool:
        progress = self._own.of(at.epoch)

        def lanes_awaited(link: Link | None) -> list[int]:
            if link:
                progress.merge_totals(*link.ask("totals", at.epoch).get())
            answer = progress.has_step(at.step, whole)
            return answer if isinstance(answer, list) else []

        self._wait(lanes_awaited, f"whether step {at.step} exists")
        return bool(progress.has_step(at.step, whole))

    def leaves_rows(self, at: Position) -> bool:
        return self._own.of(at.epoch).has_step(at.step, whole=False) is not False

    def rows_at(self, at: Position) -> int | None:
        """Over all ranks, unless that would mean a wait for the others."""
        return None if self._link else self._own.of(at.epoch).rows_at(at.step)

    def windows(self, at: Position, lanes: list[int]) -> dict[int, Windows]:
        found = self._own.windows(at, lanes)

        def lanes_awaited(link: Link | None) -> list[int]:
            if link:
                found.update(link.ask("windows", at, [n for n in lanes if n not in found]).get())
            return [lane for lane in lanes if lane not in found]

        self._wait(lanes_awaited, f"where the stream stands at step {at.step}")
        return found

    def _wait(self, lanes_awaited: Callable[[Link | None], list[int]], question: str) -> None:
        if not lanes_awaited(None):
            return
        if not self._link:
            raise RaydlError(f"This shard no longer knows {question}.")
        started, lanes = time.monotonic(), lanes_awaited(self._link)

        def is_known(_: float) -> bool:
            nonlocal lanes
            if lanes:
                time.sleep(min(0.001 + (time.monotonic() - started) / 10, 0.2))
                lanes = lanes_awaited(self._link)
            return not lanes

        waiting.until(is_known, self._timeout, lambda: self._explain(lanes, question))

    def _explain(self, lanes: list[int], question: str) -> str:
        own, world = self._rank.part, self._rank.world_size
        parts = (replace(own, number=rank * own.count // world) for rank in range(world))
        held = (
            lanes_of(part.positions(own.batch_size), own.batch_size, own.lanes) for part in parts
        )
        ranks = [rank for rank, theirs in enumerate(held) if set(theirs.tolist()) & set(lanes)]
        return (
            f"rank {self._rank.number} to hear from rank {arguments.listed(ranks)} "
            f"{question}. The ranks of a stream must all be running, and iterate together."
        )
