"""Names the lanes of an epoch, and opens one of them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from raydl.order.lane_layout import lane_widths
from raydl.storage.context import ReadContext
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import LaneCursor
from raydl.streams.history import History, Reach, of_text
from raydl.streams.rows import Chunk, OnScan, ignore_scan


class Lanes(NamedTuple):
    """With the stream and the seed, this decides the rows of all lanes of an epoch.

    Attributes:
        batch_size: That with which the epoch began.
        order_version: That of the state from which the run goes on.
        remix: It tells apart the ways in which the epoch was remixed, and is empty if it was not.
        revision: It tells apart passes over one epoch, between which the data may have changed.
        history: The `histories`, as text.
    """

    epoch: int
    batch_size: int
    number: int
    order_version: int
    remix: str = ""
    revision: int = 0
    history: str = ""

    @property
    def histories(self) -> Mapping[str, History]:
        """Those of the sources whose files or lanes have changed within the epoch, by name."""
        return of_text(self.history)

    @property
    def widths(self) -> tuple[int, ...]:
        return lane_widths(self.batch_size, self.number)

    def spec(
        self,
        lane: int,
        seed: int,
        context: ReadContext,
        on_scan: OnScan = ignore_scan,
        reaches: Mapping[str, Reach] | None = None,
    ) -> LaneSpec:
        """Describes a lane of any round."""
        spec = LaneSpec(
            number=lane % self.number,
            widths=self.widths,
            seed=seed,
            epoch=self.epoch,
            context=context,
            on_scan=on_scan,
            order_version=self.order_version,
            histories=self.histories,
            reaches=reaches or {},
        )
        return spec if "" not in self.histories else spec.of_source("")


def open_lane(data: StreamData, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
    """Opens a lane of the outermost stream. The cursor of its end notes where a mix has stopped."""
    for rows, cursor in data.open(lane, at):
        if cursor.is_end:
            cursor = cursor._replace(note=lane.endings[-1] if lane.endings else at.note)
        yield Chunk(rows, cursor)
