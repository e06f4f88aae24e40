"""How a rank of a stream learns about the lanes that it does not read."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from raydl.order.base import Link, Rank
from raydl.storage.context import ReadContext
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import LaneCursor
from raydl.streams.lane_reader import LaneReader
from raydl.streams.sync.progress import Lanes, Progress, StreamProgress, Totals

_REPORTS_KEPT = 512  # Of each rank, in torch's store. A report covers a call, of up to 128 steps.
_OPENED: Counter[str] = Counter()


class Peers(Protocol):
    """`rows` has the row in question of each lane that the rank is waiting to hear of."""

    def tell(self, lanes: Lanes, progress: Progress) -> None: ...

    def totals(self, lanes: Lanes, rows: dict[int, int]) -> Totals: ...

    def windows(self, lanes: Lanes, rows: dict[int, int]) -> dict[int, LaneCursor]: ...


class CoordinatedPeers:
    """The shards of a split, which share a coordinator."""

    def __init__(self, link: Link, own: StreamProgress) -> None:
        self._link = link
        link.keep_informed(own.as_messages)

    def tell(self, lanes: Lanes, progress: Progress) -> None:
        self._link.ask("add", lanes, progress)

    def totals(self, lanes: Lanes, rows: dict[int, int]) -> Totals:
        return self._link.ask("totals", lanes).get()

    def windows(self, lanes: Lanes, rows: dict[int, int]) -> dict[int, LaneCursor]:
        return self._link.ask("windows", lanes, rows).get()


class SeparatePeers:
    """Ranks that each built their own loader.

    They talk through the store of torch's process group, if that is made of just these ranks.
    Otherwise a rank finds its answers by reading the other lanes itself.
    """

    def __init__(
        self, data: StreamData, seed: int, rank: Rank, own: StreamProgress, run: str | None
    ) -> None:
        """`run` names the loader on all ranks, unless they have nothing to tell each other."""
        self._data, self._seed, self._rank, self._own, self._run = data, seed, rank, own, run
        self._board: _Board | None = None
        self._has_looked = False
        self._reading: dict[tuple[Lanes, int], LaneReader] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_board": None, "_has_looked": False, "_reading": {}}

    def tell(self, lanes: Lanes, progress: Progress) -> None:
        self._through_board(lambda board: board.post(lanes, progress))

    def totals(self, lanes: Lanes, rows: dict[int, int]) -> Totals:
        self._learn(lanes, rows)
        return self._own.totals(lanes)

    def windows(self, lanes: Lanes, rows: dict[int, int]) -> dict[int, LaneCursor]:
        self._learn(lanes, rows)
        return self._own.windows(lanes, rows)

    def _learn(self, lanes: Lanes, rows: dict[int, int]) -> None:
        if not self._through_board(lambda board: board.collect(self._own)):
            for number, row in rows.items():
                self._read_up_to(lanes, number, row)

    def _through_board(self, use: Callable[[_Board], None]) -> bool:
        if self._run and not self._has_looked:
            self._has_looked, self._board = True, _Board.find(self._rank, self._run)
        try:
            if self._board:
                use(self._board)
        except RuntimeError:  # The store has ended with the rank that held it.
            self._board = None
        return self._board is not None

    def _read_up_to(self, lanes: Lanes, number: int, row: int) -> None:
        # Taken out while in use: after an error or Ctrl-C, a lane cannot go on.
        lane = self._reading.pop((lanes, number), None)
        self._reading = {name: each for name, each in self._reading.items() if name[0] == lanes}
        at = self._own.of(lanes).window_before(number, row)
        if lane is None or lane.cursor.start != at.start:
            # Bad rows are reported by the rank whose lane they are in.
            spec = LaneSpec(
                number, lanes.widths, self._seed, lanes.epoch, ReadContext(), lambda *_: None
            )
            lane = LaneReader(self._data.open(spec, at), at)
        lane.reach(row)
        self._own.add(lanes, {number: lane.take_progress()})
        self._reading[lanes, number] = lane


class _Board:
    """Each rank's latest reports, in a ring of keys."""

    def __init__(self, store: Any, rank: Rank) -> None:
        self._store, self._rank = store, rank.number
        self._seen = [0] * rank.world_size

    @classmethod
    def find(cls, rank: Rank, run: str) -> _Board | None:
        if (store := group_store(rank)) is None:
            return None
        # Loaders with one fingerprint may still differ in `preprocess`. Ranks open them in order.
        _OPENED[run] += 1
        prefix = f"raydl/{run}/{_OPENED[run]}"
        return cls(sys.modules["torch.distributed"].PrefixStore(prefix, store), rank)

    def post(self, lanes: Lanes, progress: Progress) -> None:
        count = self._seen[self._rank]
        self._store.set(self._key(self._rank, count), json.dumps([lanes, list(progress.items())]))
        self._seen[self._rank] = count + 1
        self._store.set(str(self._rank), str(count + 1))

    def collect(self, own: StreamProgress) -> None:
        for rank, seen in enumerate(self._seen):
            count = seen if rank == self._rank else self._store.add(str(rank), 0)
            keys = [self._key(rank, n) for n in range(max(seen, count - _REPORTS_KEPT), count)]
            for text in self._store.multi_get(keys) if keys else ():
                lanes, progress = json.loads(text)
                own.add(Lanes(*lanes), {n: list(map(_windows, each)) for n, each in progress})
            self._seen[rank] = count

    def _key(self, rank: int, number: int) -> str:
        return f"{rank}/{number % _REPORTS_KEPT}"


def group_store(rank: Rank) -> Any:
    """Returns the store of torch's process group if that is made of just these ranks."""
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    if (dist.get_rank(), dist.get_world_size()) != (rank.number, rank.world_size):
        return None
    # Older torch has no public way to it.
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001


def _windows(values: list[Any]) -> LaneCursor:
    start, length, size, first, are_last = values
    return LaneCursor(start, length, size, None if first is None else tuple(first), are_last)
