"""The ways in which a rank of a stream hears from the others about their lanes."""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from raydl.core import process_group
from raydl.core.randomness import key
from raydl.order.base import Link, Rank
from raydl.order.probes import Probes
from raydl.streams.lanes import Lanes
from raydl.streams.sync.board import Board
from raydl.streams.sync.progress import (
    Progress,
    RowByLane,
    StreamProgress,
    Totals,
    Windows,
    pack_rows,
    settle_all,
)

T = TypeVar("T")

_boards_opened: Counter[tuple[str, int]] = Counter()  # By run and slice.


class Peers(Protocol):
    """The other ranks. They answer with what they know now, which may not cover all `rows`."""

    def can_answer(self) -> bool: ...

    def are_expected(self) -> bool:
        """Returns whether the job is known to have a rank for every slice."""

    def tell(self, lanes: Lanes, progress: Progress) -> None: ...

    def totals(self, lanes: Lanes, rows: RowByLane) -> Totals: ...

    def windows(self, lanes: Lanes, rows: RowByLane, missing: Sequence[int]) -> Windows:
        """All ranks that save a state ask about the same `rows`, and so share one answer."""


class CoordinatedPeers:
    """The shards of a split, whose coordinator holds a `Hub` for all of them."""

    def __init__(self, link: Link, own: StreamProgress) -> None:
        self._link = link
        link.keep_informed(own.as_messages)

    def can_answer(self) -> bool:
        return True

    def are_expected(self) -> bool:
        return True

    def tell(self, lanes: Lanes, progress: Progress) -> None:
        self._link.ask("add", lanes, progress)

    def totals(self, lanes: Lanes, rows: RowByLane) -> Totals:
        return np.frombuffer(self._link.ask("totals", lanes).get(), np.int64)

    def windows(self, lanes: Lanes, rows: RowByLane, missing: Sequence[int]) -> Windows:
        pickled, _ = self._link.ask("windows", lanes, pack_rows(rows)).get()
        return pickle.loads(pickled)


class GroupPeers:
    """Ranks that each built their own loader. They talk through a `Board`, if torch has a store.

    They may be only some of the job's processes, and several such groups may have the same loader.
    Those share one board, since all that it holds is true for each.
    """

    def __init__(self, rank: Rank, own: StreamProgress, run: str, probes: Probes) -> None:
        self._rank = rank
        self._own = own
        self._run = run
        self._probes = probes
        self._board: Board | None = None
        self._has_lost_the_store = False
        self._are_expected = False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_board": None, "_has_lost_the_store": False, "_are_expected": False}

    def can_answer(self) -> bool:
        if self._board is None and not self._has_lost_the_store:
            self._open_board()
        return self._board is not None

    def are_expected(self) -> bool:
        if not self._are_expected:
            self._are_expected = self._with_board(Board.has_all_slices, otherwise=False)
        return self._are_expected and self._board is not None

    def tell(self, lanes: Lanes, progress: Progress) -> None:
        self._with_board(lambda board: board.post(lanes, progress), otherwise=None)

    def totals(self, lanes: Lanes, rows: RowByLane) -> Totals:
        def ask(board: Board) -> Totals:
            return board.totals(lanes, is_enough=lambda totals: settle_all(totals, rows))

        return self._with_board(ask, otherwise=np.zeros(0, np.int64))

    def windows(self, lanes: Lanes, rows: RowByLane, missing: Sequence[int]) -> Windows:
        return self._with_board(lambda board: board.windows(lanes, rows, missing), otherwise={})

    def _open_board(self) -> None:
        rank = self._rank
        store = process_group.store_for(rank.world_size)
        if store is None:
            return
        from torch.distributed import PrefixStore

        self._are_expected = process_group.member() == (rank.number, rank.world_size)
        name = f"{self._run} in {rank.part.count}"
        if not self._are_expected:  # No `Agreement` has checked that the groups are alike.
            name += str(self._probes.digests)
        # Loaders with one fingerprint may still differ in `preprocess`. Ranks open them in order.
        _boards_opened[name, rank.part.number] += 1
        prefix = f"{key(name):x}/{_boards_opened[name, rank.part.number]}"
        self._board = Board(PrefixStore(prefix, store), rank.part)
        for _, lanes, progress in self._own.as_messages():  # From before there was a store.
            if progress:
                self.tell(lanes, progress)

    def _with_board(self, use: Callable[[Board], T], otherwise: T) -> T:
        try:
            if self.can_answer() and self._board:
                return use(self._board)
        except RuntimeError:  # The store has ended with the rank that held it.
            self._board = None
            self._has_lost_the_store = True
        return otherwise
