"""The ways in which a rank of a stream learns about the lanes that it does not read."""

from collections.abc import Callable
from typing import Protocol

from raydl.order.base import Link, Rank
from raydl.storage.context import ReadContext
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import LaneCursor
from raydl.streams.lane_reader import LaneReader
from raydl.streams.sync.board import Board, group_store
from raydl.streams.sync.progress import Lanes, Progress, RowByLane, StreamProgress, Totals


class Peers(Protocol):
    """The other ranks. They answer with what they know now, which may not cover all `rows`."""

    def tell(self, lanes: Lanes, progress: Progress) -> None: ...

    def totals(self, lanes: Lanes, rows: RowByLane) -> Totals: ...

    def windows(self, lanes: Lanes, rows: RowByLane) -> dict[int, LaneCursor]: ...


class CoordinatedPeers:
    """The shards of a split, whose coordinator holds a `StreamProgress` for all of them."""

    def __init__(self, link: Link, own: StreamProgress) -> None:
        self._link = link
        link.keep_informed(own.as_messages)

    def tell(self, lanes: Lanes, progress: Progress) -> None:
        self._link.ask("add", lanes, progress)

    def totals(self, lanes: Lanes, rows: RowByLane) -> Totals:
        return self._link.ask("totals", lanes).get()

    def windows(self, lanes: Lanes, rows: RowByLane) -> dict[int, LaneCursor]:
        return self._link.ask("windows", lanes, rows).get()


class SeparatePeers:
    """Ranks that each built their own loader.

    They talk through a `Board` if torch's process group is made of just these ranks. Otherwise a
    rank finds its answers by reading the other lanes itself.
    """

    def __init__(
        self, data: StreamData, seed: int, rank: Rank, own: StreamProgress, run: str | None
    ) -> None:
        """`run` names the loader on all ranks. It is `None` if they have nothing to tell."""
        self._data = data
        self._seed = seed
        self._rank = rank
        self._own = own
        self._run = run
        self._board: Board | None = None
        self._has_looked_for_a_board = False
        self._open_lanes: dict[tuple[Lanes, int], LaneReader] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_board": None, "_has_looked_for_a_board": False, "_open_lanes": {}}

    def tell(self, lanes: Lanes, progress: Progress) -> None:
        self._with_board(lambda board: board.post(lanes, progress))

    def totals(self, lanes: Lanes, rows: RowByLane) -> Totals:
        self._learn(lanes, rows)
        return self._own.totals(lanes)

    def windows(self, lanes: Lanes, rows: RowByLane) -> dict[int, LaneCursor]:
        self._learn(lanes, rows)
        return self._own.windows(lanes, rows)

    def _learn(self, lanes: Lanes, rows: RowByLane) -> None:
        if self._with_board(lambda board: board.collect(into=self._own)):
            return
        for number, row in rows.items():
            self._read_up_to(lanes, number, row)

    def _with_board(self, use: Callable[[Board], None]) -> bool:
        """Returns False if there is no board to use."""
        if self._run and not self._has_looked_for_a_board:
            self._has_looked_for_a_board = True
            if (store := group_store(self._rank)) is not None:
                self._board = Board(store, self._rank, self._run)
        try:
            if self._board:
                use(self._board)
        except RuntimeError:  # The store has ended with the rank that held it.
            self._board = None
        return self._board is not None

    def _read_up_to(self, lanes: Lanes, number: int, row: int) -> None:
        # It is taken out while in use, since a lane cannot go on after an error or Ctrl-C.
        lane = self._open_lanes.pop((lanes, number), None)
        self._close_lanes_of_other_epochs(lanes)
        cursor = self._own.of(lanes).cursor_before(number, row)
        if lane is None or lane.cursor.start != cursor.start:
            lane = self._open(lanes, number, cursor)
        lane.reach(row)
        self._own.add(lanes, {number: lane.take_progress()})
        self._open_lanes[lanes, number] = lane

    def _close_lanes_of_other_epochs(self, lanes: Lanes) -> None:
        for its_lanes, number in list(self._open_lanes):
            if its_lanes != lanes:
                del self._open_lanes[its_lanes, number]

    def _open(self, lanes: Lanes, number: int, cursor: LaneCursor) -> LaneReader:
        spec = LaneSpec(
            number=number,
            widths=lanes.widths,
            seed=self._seed,
            epoch=lanes.epoch,
            context=ReadContext(),
            on_scan=lambda *_: None,  # Bad rows are reported by the rank whose lane they are in.
        )
        return LaneReader(self._data.open(spec, cursor), cursor)
