"""An epoch that goes on at another global batch size keeps its order, and is only cut anew."""

from dataclasses import replace

import numpy as np

from raydl.order.lane_layout import lane_bounds, lane_widths
from raydl.order.plan import Sampling
from raydl.order.schedule import Epoch, GlobalBatch
from raydl.order.slicing import Rebatched


def recut(sampling: Sampling, rebatched: Rebatched) -> Sampling:
    """For that one epoch of indexed data."""
    size, (shift,) = sampling.batch_size, rebatched.shifts
    old_size, old = rebatched.batch_size, sampling.schedule.for_batch_size(rebatched.batch_size)

    def num_steps(epoch: Epoch) -> int | None:
        before = replace(epoch, batch_size=old_size)
        if not (steps := old.num_steps(before)):
            return steps
        (last,) = old.batches(before, steps - 1, steps)
        return -(-((steps - 1) * old_size + len(last.indices) + shift) // size)

    def batches(epoch: Epoch, start: int, stop: int) -> list[GlobalBatch]:
        first = max(start * size - shift, 0) // old_size
        end = -(-(stop * size - shift) // old_size)
        found = [
            each.indices for each in old.batches(replace(epoch, batch_size=old_size), first, end)
        ]
        if not found:
            return []
        turns = [_lanes_in_turn(len(indices), old.lanes) for indices in found]
        indices = np.concatenate([each[own] for each, own in zip(found, turns, strict=True)])
        positions = np.concatenate(turns)
        cuts = np.arange(start, stop + 1) * size - shift - first * old_size
        spans = map(slice, np.maximum(cuts[:-1], 0), cuts[1:])
        return [
            # With each lane's rows together again, a rank goes on reading only its own chunks.
            GlobalBatch(
                indices[span][np.argsort(positions[span], kind="stable") if old.lanes else ...]
            )
            for span in spans
            if span.start < len(indices)
        ]

    return replace(
        sampling, schedule=sampling.schedule._replace(num_steps=num_steps, batches=batches)
    )


def _lanes_in_turn(rows: int, lanes: int) -> np.ndarray:
    """A batch's positions, in an order of which any stretch draws on all lanes alike."""
    if lanes < 2:
        return np.arange(rows)
    widths = lane_widths(rows, lanes)
    within = np.arange(rows) - np.repeat(lane_bounds(rows, lanes)[:-1], widths)
    return np.argsort((within + 0.5) / np.repeat(widths, widths), kind="stable")
