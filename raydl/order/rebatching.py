"""Lets an epoch of indexed data go on at another global batch size.

The epoch keeps the order in which it began. Its old batches are laid end to end as one list of
rows, and new batches are cut from that list.
"""

from dataclasses import replace

import numpy as np

from raydl.order.lane_layout import lane_bounds, lane_widths
from raydl.order.plan import Sampling
from raydl.order.schedule import Epoch, GlobalBatch
from raydl.order.slicing import Rebatched


def recut(sampling: Sampling, rebatched: Rebatched) -> Sampling:
    """Returns the sampling for the one epoch that was rebatched."""
    cutter = _Cutter(sampling, rebatched)
    schedule = sampling.schedule._replace(
        num_steps=cutter.num_steps, batches=cutter.batches, indices_at=None
    )
    return replace(sampling, schedule=schedule)


class _Cutter:
    """New step `n` begins at row `n * new_size - shift` of the list."""

    def __init__(self, sampling: Sampling, rebatched: Rebatched) -> None:
        self._new_size = sampling.batch_size
        self._old_size = rebatched.batch_size
        self._old = sampling.schedule.for_batch_size(rebatched.batch_size)
        (self._shift,) = rebatched.shifts

    def num_steps(self, epoch: Epoch) -> int | None:
        old_epoch = replace(epoch, batch_size=self._old_size)
        old_steps = self._old.num_steps(old_epoch)
        if not old_steps:  # It is endless or empty.
            return old_steps
        (last,) = self._old.batches(old_epoch, old_steps - 1, old_steps)
        rows = (old_steps - 1) * self._old_size + len(last.indices)
        return -(-(rows + self._shift) // self._new_size)

    def batches(self, epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        first_row = max(start * self._new_size - self._shift, 0)
        end_row = stop * self._new_size - self._shift
        old_start = first_row // self._old_size
        old_stop = -(-end_row // self._old_size)
        old_epoch = replace(epoch, batch_size=self._old_size)
        old_batches = self._old.batches(old_epoch, old_start, old_stop)
        if not old_batches:
            return []

        listed_indices = []
        listed_positions = []
        for batch in old_batches:
            in_turn = _lanes_in_turn(len(batch.indices), self._old.lanes)
            listed_indices.append(batch.indices[in_turn])
            listed_positions.append(in_turn)
        indices = np.concatenate(listed_indices)
        old_positions = np.concatenate(listed_positions)

        batches = []
        for step in range(start, stop):
            begin = step * self._new_size - self._shift - old_start * self._old_size
            rows = slice(max(begin, 0), begin + self._new_size)
            if rows.start >= len(indices):
                break
            own = indices[rows]
            if self._old.lanes:
                # With each lane's rows together again, a rank goes on reading only its own chunks.
                own = own[np.argsort(old_positions[rows], kind="stable")]
            batches.append(GlobalBatch(own))
        return batches


def _lanes_in_turn(rows: int, lanes: int) -> np.ndarray:
    """Returns a batch's positions in an order of which any stretch draws on all lanes alike."""
    if lanes < 2:
        return np.arange(rows)
    widths = lane_widths(rows, lanes)
    lane_starts = lane_bounds(rows, lanes)[:-1]
    place_in_lane = np.arange(rows) - np.repeat(lane_starts, widths)
    fraction_of_lane = (place_in_lane + 0.5) / np.repeat(widths, widths)
    return np.argsort(fraction_of_lane, kind="stable")
