"""Lets ranks that have no coordinator post their progress in the store of torch's process group."""

from __future__ import annotations

import json
import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

from raydl.order.base import Rank
from raydl.streams.cursors import LaneCursor
from raydl.streams.sync.progress import Lanes, Progress, StreamProgress

if TYPE_CHECKING:
    from torch.distributed import Store

_REPORTS_KEPT = 512  # Of each rank. A report covers a call, of up to 128 steps.
_boards_opened: Counter[str] = Counter()  # By run.


class Board:
    """Keeps each rank's latest reports in a ring of keys, and their number in one more key.

    Its methods raise `RuntimeError` once the store has ended with the rank that held it.
    """

    def __init__(self, store: Store, rank: Rank, run: str) -> None:
        from torch.distributed import PrefixStore

        # Loaders with one fingerprint may still differ in `preprocess`. Ranks open them in order.
        _boards_opened[run] += 1
        self._store = PrefixStore(f"raydl/{run}/{_boards_opened[run]}", store)
        self._rank = rank.number
        self._reports_seen = [0] * rank.world_size  # By rank.

    def post(self, lanes: Lanes, progress: Progress) -> None:
        number = self._reports_seen[self._rank]
        report = json.dumps([lanes, list(progress.items())])
        self._store.set(_key_of_report(self._rank, number), report)
        self._reports_seen[self._rank] = number + 1
        self._store.set(str(self._rank), str(number + 1))

    def collect(self, into: StreamProgress) -> None:
        """Adds what the other ranks have posted since the last time."""
        for rank, seen in enumerate(self._reports_seen):
            if rank == self._rank:
                continue
            posted = self._store.add(str(rank), 0)  # Unlike `get`, this waits for no missing key.
            numbers = range(max(seen, posted - _REPORTS_KEPT), posted)
            if numbers:
                keys = [_key_of_report(rank, number) for number in numbers]
                for report in self._store.multi_get(keys):
                    into.add(*_parse(report))
            self._reports_seen[rank] = posted


def group_store(rank: Rank) -> Store | None:
    """Returns the store of torch's process group if that is made of just these ranks."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    if (dist.get_rank(), dist.get_world_size()) != (rank.number, rank.world_size):
        return None
    # Older torch has no public way to it.
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001


def _key_of_report(rank: int, number: int) -> str:
    return f"{rank}/{number % _REPORTS_KEPT}"


def _parse(report: bytes) -> tuple[Lanes, Progress]:
    lanes, by_lane = json.loads(report)
    progress = {lane: list(map(_parse_cursor, cursors)) for lane, cursors in by_lane}
    return Lanes(*lanes), progress


def _parse_cursor(values: list[Any]) -> LaneCursor:
    cursor = LaneCursor(*values)
    if cursor.first is None:
        return cursor
    return cursor._replace(first=tuple(cursor.first))  # JSON has made a list of it.
