"""Lets a mix go on until its shortest source is read whole.

A lane ends when any of its sources runs out, which need not be the same source in every lane. The
lanes then get quotas of what they have left, in further rounds. Once some source has run out in all
lanes, the others only catch up with their shares.
"""

from collections.abc import Sequence

import numpy as np

from raydl.sources.mix.cursor import MixCursor, Quota
from raydl.sources.mix.weights import Stage, stage_at
from raydl.streams.mixing import Ending, Start

# Until the shortest is known, a round adds the larger of these. A source may overshoot by as much.
_SHARE_OF_THE_FIRST_ROUND = 1 / 32
_SHARE_OF_THE_LATER_ROUNDS = 1 / 4


def next_round(
    stages: Sequence[Stage], seeds: Sequence[int], widths: Sequence[int], endings: Sequence[Ending]
) -> list[Start] | None:
    """Returns where each lane goes on, or `None` if the epoch is over."""
    inputs = []
    drawn = np.zeros((len(endings), len(seeds)), np.int64)  # Since the first round.
    for lane, ending in enumerate(endings):
        delivered = ending.delivered()
        cursor = MixCursor.restored(delivered.window.first or (), seeds)
        schedule = cursor.schedule(stages, lane, widths)
        inputs.append(cursor.inputs_after(delivered, schedule))
        if quota := cursor.quota:
            places = schedule.places(quota.start, ending.row - quota.start)
            drawn[lane] = np.add(quota.drawn_before, list(map(len, places)))

    all_rows = sum(ending.row for ending in endings)
    weights = np.array(stages[stage_at(stages, all_rows)].weights)
    exhausted = np.array([ending.exhausted for ending in endings]) & (weights > 0)
    quotas = _quotas(weights, drawn.sum(axis=0), exhausted, all_rows)
    if not quotas.any():
        return None
    starts = []
    for lane, ending in enumerate(endings):
        quota = Quota(ending.row, quotas[lane].tolist(), drawn[lane].tolist())
        starts.append(Start(ending.row, MixCursor(inputs[lane], quota).saved(seeds)))
    return starts


def _quotas(
    weights: np.ndarray, drawn: np.ndarray, exhausted: np.ndarray, all_rows: int
) -> np.ndarray:
    """Returns how many rows each lane should draw from each source."""
    is_used = weights > 0
    reach = drawn / np.where(is_used, weights, 1)  # The rows of a mix that would have drawn these.
    is_whole = exhausted.all(axis=0)
    is_open = ~exhausted & is_used
    if is_whole.any():
        due = np.floor(reach[is_whole].min() * weights).astype(np.int64) - drawn
        return _spread(due, is_open)

    may_be_shortest = exhausted.any(axis=0)
    if not may_be_shortest.any():
        return np.zeros(exhausted.shape, np.int64)
    so_far = reach[may_be_shortest].max()
    step = max(
        (all_rows - drawn.sum()) * _SHARE_OF_THE_FIRST_ROUND, so_far * _SHARE_OF_THE_LATER_ROUNDS
    )
    due = np.ceil((so_far + step) * weights).astype(np.int64) - drawn
    is_open &= (is_open & may_be_shortest).any(axis=1, keepdims=True)
    return np.maximum(_spread(due, is_open), is_open & may_be_shortest)


def _spread(due: np.ndarray, is_open: np.ndarray) -> np.ndarray:
    """Divides each source's rows evenly among the lanes that are open for it."""
    lanes = np.maximum(is_open.sum(axis=0), 1)
    due_up_to_lane = is_open.cumsum(axis=0) * np.maximum(due, 0) // lanes
    return np.diff(due_up_to_lane, axis=0, prepend=0)
