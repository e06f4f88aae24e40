"""What a shard asks of a reader of a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from raydl.order.position import Position
from raydl.streams.cursors import LaneCursor
from raydl.streams.lanes import Lanes
from raydl.streams.seating import Period, Run


class LaneRequest(NamedTuple):
    """The rows to take from one lane.

    Attributes:
        first_row: That of the first step.
        stride: How many rows each step has, some of which may be for other readers.
        runs: Where they go.
        cursor: Where the lane starts, or `None` if it goes on from the last request.
        keep_from: If given, the rows from this one on may be asked for again.
    """

    first_row: int
    stride: int
    runs: list[Run]
    cursor: LaneCursor | None = None
    keep_from: int | None = None


class StreamRequest(NamedTuple):
    """What one reader is asked to read.

    Attributes:
        at: The first step.
        steps: How many steps there are.
        positions: Those of each global batch that the reader fills.
        pads: Whether a step that has any row gets fillers at its other positions.
        looks_ahead: Whether to find out if the lanes can fill one more step.
        only_fillers: The step exists, but this reader has no row of it.
        own: The positions to deliver, if the others are only there to be mixed with these.
        skips: The steps are skipped, so the reply needs only the lanes' progress.
    """

    at: Position
    steps: int
    positions: np.ndarray
    pads: bool
    lanes: Lanes
    by_lane: Mapping[int, LaneRequest]
    looks_ahead: bool = False
    only_fillers: bool = False
    own: np.ndarray | None = None
    skips: bool = False


def runs_by_lane(period: Period, positions: np.ndarray) -> dict[int, list[Run]]:
    """Returns the runs that hold any of the positions."""
    starts = [run.position for run in period.runs]
    stops = [run.position + run.length for run in period.runs]
    are_met = np.searchsorted(positions, starts) < np.searchsorted(positions, stops)
    found: dict[int, list[Run]] = {}
    for number in np.flatnonzero(are_met).tolist():
        run = period.runs[number]
        found.setdefault(run.lane, []).append(run)
    return found
