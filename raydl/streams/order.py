"""The order of a stream. Its steps are not planned, but found by reading its lanes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import NoReturn

import numpy as np

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.errors import ArgumentError, ArgumentTypeError, StateMismatchError, warn
from raydl.order import state
from raydl.order.base import Dispatcher, Link, Order, Rank, RowReader
from raydl.order.lane_layout import MOST_LANES_OF_A_STREAM, USUAL_LANES
from raydl.order.position import Position
from raydl.order.slicing import Rebatched, Slice
from raydl.storage.context import ReadContext
from raydl.streams import probes, remixing, saving
from raydl.streams.base import StreamData
from raydl.streams.dispatcher import StreamDispatcher
from raydl.streams.epoch import Checkpoint
from raydl.streams.lineage import Lineage
from raydl.streams.row_reader import StreamRowReader
from raydl.streams.sync.hub import Hub, HubRelay

# Lanes that have forked need a row each, so the batch cannot shrink again. Few are not worth that.
_FEWEST_LANES_GROWN_TO = 32


class StreamOrder(Order):
    has_indices = False
    why_no_length = (
        "A stream has no len(): its length is found only by reading it. Only a Pack of an indexed "
        "source has one, unless counting its rows would take too long."
    )
    latest_version = state.STREAM_ORDER_VERSION
    data: StreamData
    traces = False  # See `Lineage`.

    def __init__(self, data: StreamData, batch_size: int, seed: int) -> None:
        self.data = data
        self.batch_size = batch_size
        self.seed = seed
        self.version = self.latest_version
        self._default_lanes: dict[tuple[int, int], int] = {}  # By version and batch size.
        if self.lanes > batch_size:
            raise ArgumentError(f"{self.lanes} lanes cannot share a batch of {batch_size}.")
        data.check_lanes(self.lanes)
        data.unify_types()
        self.knows_global_size = data.repeat
        self.shuffles = data.shuffles
        self.probes = probes.of_stream(data)

    @property
    def lanes(self) -> int:  # type: ignore[override]
        return self._lanes_for(self.batch_size)

    def of_version(self, version: object) -> StreamOrder:
        """Returns the order of a run that goes on from a state with this `order_version`."""
        order = copy.copy(self)
        order.version = 1 if version == 1 else self.latest_version
        return order

    def locate(
        self, saved: state.SavedState, strict: bool, rebatch: bool
    ) -> tuple[Position, Rebatched | None]:
        state.position_of(saved)  # Refuses what is no state.
        return Order.locate(self.of_version(saved.get("order_version")), saved, strict, rebatch)

    def describe_run(self, batch_size: int) -> state.Fingerprint:
        lanes = f"StreamLanes(lanes={self._lanes_for(batch_size)})"
        return state.describe_run(self.data, 0, lanes, self.seed, batch_size)

    def exclude(self, ids: np.ndarray) -> None:
        super().exclude(ids)
        self.has_uncounted_fillers = bool(len(self.data.unpacked(self.excluded)))
        self.knows_global_size &= not self.has_uncounted_fillers

    def remixed(self, saved: state.SavedState) -> state.SavedState:
        batch_size = state.batch_size_of(saved)
        run = self.of_version(saved.get("order_version")).describe_run(batch_size)
        return remixing.remixed(saved, self.data, run)

    def regrown(self, saved: state.SavedState) -> state.SavedState:
        if self.lanes < _FEWEST_LANES_GROWN_TO or state.batch_size_of(saved) >= self.batch_size:
            return saved
        try:
            at, _ = self.locate(saved, strict=True, rebatch=True)
        except StateMismatchError:
            return saved  # Loading it will tell why.
        if not at.step:
            return saved
        old = self.of_version(saved["order_version"]).checkpoint_in(saved, at)
        children, rest = divmod(self.lanes, old.lanes.number)
        if children < 2 or rest or not remixing.can_grow(self.data, old):
            return saved
        run = self.describe_run(self.batch_size)
        return remixing.grown(saved, self.data, run, old, self.lanes)

    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        return Rebatched(epoch, batch_size, shifts=(0,) * self._lanes_for(batch_size))

    def why_no_rebatch(self, begun: Rebatched) -> str | None:
        lanes = len(begun.shifts)
        if lanes > self.batch_size:
            return f"each of its {lanes} lanes needs a row of the batch"
        return None

    def checkpoint_in(self, saved: state.SavedState, at: Position) -> Checkpoint:
        """Reads the lanes of a state that `locate` has found to go on at this position."""
        checkpoint = saving.checkpoint_in(saved, saving.lanes_in(saved, at))
        begun = state.rebatched_of(saved) or self.as_begun(at.epoch, state.batch_size_of(saved))
        saving.check_cursors(checkpoint, self.data, count=len(begun.shifts))
        return checkpoint._replace(step=at.step)

    def check_world(self, count: int, slicing: str) -> None:
        if count > self.lanes and self.data.how_to_add_lanes:
            warn(
                f"{count} ranks share {self.lanes} lanes, so several read the same data, though "
                f"each gets rows of its own. {self.data.how_to_add_lanes}."
            )
        super().check_world(count, slicing)

    def sampling(self) -> NoReturn:
        raise ArgumentTypeError("A stream has no indices, and so no plan of an epoch.")

    def replays_to_seek(self) -> bool:
        return self.data.replays_to_seek()

    def uses_coordinator(self, part: Slice) -> bool:
        """Ranks that all read every lane have nothing to tell each other."""
        return part.count > 1 and self.lanes > 1

    def shared_state(self) -> Hub:
        return Hub()

    def relay(self, coordinator: Link, slices: range) -> HubRelay:
        return HubRelay(coordinator)

    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        return StreamDispatcher(self, rank, link, timeout)

    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        lineage = Lineage(self.excluded, self.traces)
        return StreamRowReader(
            self.data, self.batch_size, self.seed, context, errors, is_good, lineage
        )

    def _lanes_for(self, batch_size: int) -> int:
        if self.data.stated_lanes:
            return self.data.stated_lanes
        case = (self.version, batch_size)
        if case not in self._default_lanes:
            self._default_lanes[case] = _default_lanes(self.data, self.version, batch_size)
        return self._default_lanes[case]


def _default_lanes(data: StreamData, version: int, batch_size: int) -> int:
    """Returns a power of two. It never depends on the cluster, or the order would."""
    fewest = data.default_lanes(batch_size)
    lanes = 2 ** (min(batch_size, MOST_LANES_OF_A_STREAM).bit_length() - 1)
    while version > 1 and lanes > fewest:
        if data.gains_from(lanes) and (lanes <= USUAL_LANES or data.bears(lanes)):
            return lanes
        lanes //= 2
    return fewest
