"""The order of a stream. Its steps are not planned, but found by reading its lanes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from raydl.core.bad_samples import ErrorBudget
from raydl.core.columns import Columns
from raydl.errors import ArgumentError, ArgumentTypeError, warn
from raydl.order import state
from raydl.order.base import Dispatcher, Link, Order, Rank, RowReader
from raydl.order.slicing import Rebatched, Slice
from raydl.storage.context import ReadContext
from raydl.streams import probes
from raydl.streams.base import StreamData
from raydl.streams.dispatcher import StreamDispatcher
from raydl.streams.row_reader import StreamRowReader
from raydl.streams.sync.progress import StreamProgress


class StreamOrder(Order):
    has_indices = False
    why_no_length = "A stream has no len(): its length is found only by reading it."
    data: StreamData

    def __init__(self, data: StreamData, batch_size: int, seed: int) -> None:
        self.data = data
        self.batch_size = batch_size
        self.seed = seed
        self.lanes = self._lanes_for(batch_size)
        if self.lanes > batch_size:
            raise ArgumentError(f"{self.lanes} lanes cannot share a batch of {batch_size}.")
        data.check_lanes(self.lanes)
        data.unify_types()
        self.knows_global_size = data.repeat
        self.shuffles = data.shuffles
        self.probes = probes.of_stream(data)

    def describe_run(self, batch_size: int) -> state.Fingerprint:
        lanes = f"StreamLanes(lanes={self._lanes_for(batch_size)})"
        return state.describe_run(self.data, 0, lanes, self.seed, batch_size)

    def as_begun(self, epoch: int, batch_size: int) -> Rebatched:
        return Rebatched(epoch, batch_size, shifts=(0,) * self._lanes_for(batch_size))

    def why_no_rebatch(self, begun: Rebatched) -> str | None:
        lanes = len(begun.shifts)
        if lanes > self.batch_size:
            return f"each of its {lanes} lanes needs a row of the batch"
        return None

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

    def shared_state(self) -> StreamProgress:
        return StreamProgress()

    def dispatcher(self, rank: Rank, link: Link | None, timeout: float) -> Dispatcher:
        return StreamDispatcher(self, rank, link, timeout)

    def row_reader(
        self, context: ReadContext, errors: ErrorBudget, is_good: Callable[[Columns], bool]
    ) -> RowReader:
        return StreamRowReader(self.data, self.batch_size, self.seed, context, errors, is_good)

    def _lanes_for(self, batch_size: int) -> int:
        return self.data.stated_lanes or self.data.default_lanes(batch_size)
