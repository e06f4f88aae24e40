"""The sampler that shuffles data that is stored in chunks, and reads each chunk once."""

from __future__ import annotations

import copy
from functools import partial
from typing import NamedTuple

import numpy as np
from typing_extensions import Self

from raydl.core import arguments
from raydl.core.permutation import permute
from raydl.core.randomness import derive, key
from raydl.data.base import IndexedData
from raydl.data.chunks import Chunks, chunk_of
from raydl.errors import ArgumentError, warn
from raydl.order.lane_layout import default_lanes, lane_bounds
from raydl.order.schedule import Epoch, Schedule
from raydl.samplers.base import FlatSampler

_AT_ONCE = 1 << 17  # Enough to pay for a window's tables, with temporaries that stay in the cache.


class _ChunkOrder(NamedTuple):
    """The chunks as one epoch has shuffled and joined them."""

    epoch: Epoch
    ends: np.ndarray  # Where each ends among the joined rows.
    shifts: np.ndarray  # What to add to a joined row's number to get its stored one.


class Blocks(FlatSampler):
    """Every sample once an epoch, for sources that are read in chunks, such as row groups.

    The chunks are shuffled, joined, and cut into `lanes`. Each position of the global batch
    belongs to one lane, so a rank reads only the chunks under its slice. A lane shuffles
    consecutive windows of its rows; `shuffle_buffer` counts those rows over all lanes, and is one
    chunk a lane by default.

    Example:
        raydl.Loader(clicks, global_batch_size=4096, sampler=samplers.Blocks(shuffle_buffer=10**6))
    """

    def __init__(
        self, shuffle: bool = True, shuffle_buffer: int | None = None, lanes: int | None = None
    ) -> None:
        self._shuffle = arguments.flag("shuffle", shuffle)
        self._buffer = arguments.optional_integer("shuffle_buffer", shuffle_buffer, 1) or 0
        self._lanes = arguments.optional_integer("lanes", lanes, 1) or 0
        self._chunks = Chunks(np.empty(0, np.int64))
        self._run = 1  # So many neighbouring chunks stay together.
        self._chunk_order: _ChunkOrder | None = None

    def _schedule(self, data: IndexedData, batch_size: int) -> Schedule:
        if self._lanes > batch_size:
            raise ArgumentError(f"{self._lanes} lanes cannot share a batch of {batch_size}.")
        sizes, members = data.chunks()
        return self._bound(
            Chunks(sizes[sizes > 0], members), data.traits.chunks_in_a_run, batch_size
        )

    def _bound(self: Self, chunks: Chunks, run: int, batch_size: int) -> Schedule:
        """Settles the defaults in a copy, since one sampler may serve several sources."""
        lanes = self._lanes or default_lanes(batch_size, len(chunks.sizes))
        bound: Self = copy.copy(self)
        bound._chunks = chunks
        bound._run = run
        bound._chunk_order = None
        bound._lanes = lanes
        bound._buffer = self._buffer or lanes * int(chunks.sizes.mean())
        return bound._as_schedule()._replace(
            lanes=lanes,
            window_steps=bound._window_steps(batch_size),
            resized=partial(self._bound, chunks, run),
        )

    def _parameters(self) -> dict[str, object]:
        return {
            "shuffle": self._shuffle,
            "shuffle_buffer": self._buffer if self._shuffle and self._buffer else None,
            "lanes": self._lanes or None,
            "chunks": self._chunks.sizes if len(self._chunks.sizes) else None,
            "run": self._run if self._run > 1 else None,
        }

    def _check_world(self, batch_size: int, world_size: int) -> None:
        if world_size > self._lanes:
            warn(
                f"{world_size} ranks share {self._lanes} lanes, so several read the same chunks. "
                f"Blocks(lanes={world_size}) or smaller chunks would avoid it, in another order."
            )

    def _window_steps(self, batch_size: int) -> int:
        return max(self._buffer // batch_size, 1) if self._shuffle else 1

    def _length(self, epoch: Epoch) -> int:
        return epoch.size

    def _at(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        piece = max(_AT_ONCE // epoch.batch_size, 1) * epoch.batch_size
        indices = [places[:0]]
        for start in range(0, len(places), piece):
            stored = self._stored_rows(epoch, places[start : start + piece])
            members = self._chunks.members
            indices.append(stored if members is None else members[stored])
        return np.concatenate(indices)

    def _stored_rows(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        """Returns the row, in the order of storage, at each place of some whole steps.

        A lane's share of a step is a stretch of consecutive places. For speed, all that can be is
        worked out once a share, in tables with a row for each step and a column for each lane.
        """
        batch_size = epoch.batch_size
        full_steps, rest = divmod(epoch.size, batch_size)
        bounds = lane_bounds(batch_size, self._lanes)
        widths = np.diff(bounds)
        # The short step takes from every lane in proportion, so ranks stay on their own lanes.
        short_bounds = bounds * rest // batch_size
        joined_bounds = full_steps * bounds + short_bounds  # Of the lanes, among the joined rows.
        lane_starts = joined_bounds[:-1]
        lane_lengths = np.diff(joined_bounds)

        steps = np.arange(places[0] // batch_size, places[-1] // batch_size + 1).reshape(-1, 1)
        shares = np.where(steps == full_steps, np.diff(short_bounds), widths)

        def for_each_place(table: np.ndarray) -> np.ndarray:
            return np.repeat(np.broadcast_to(table, shares.shape).ravel(), shares.ravel())

        first_places = steps * batch_size + np.cumsum(shares, axis=1) - shares
        to_lane_rows = steps * widths - first_places  # Added to a place, gives its row in its lane.
        if not self._shuffle:
            return places + for_each_place(to_lane_rows + lane_starts)

        # Each window of each lane is one shuffle. These tables have a row for each window.
        window_steps = self._window_steps(batch_size)
        full_sizes = window_steps * widths
        windows = steps // window_steps
        shuffle_starts = np.unique(windows).reshape(-1, 1) * full_sizes
        shuffle_sizes = np.minimum(full_sizes, lane_lengths - shuffle_starts)
        keys = derive(key("windows", epoch.seed, epoch.number), lane_starts + shuffle_starts)

        window_starts = windows * full_sizes
        shuffle_numbers = (windows - windows[0]) * self._lanes + np.arange(self._lanes)
        in_window = places + for_each_place(to_lane_rows - window_starts)
        rows = permute(in_window, shuffle_sizes, keys, which=for_each_place(shuffle_numbers))

        # Odd lanes run backwards. Neighbours then need the chunk that they share at the same
        # time, so a reader of both reads it once.
        is_odd = np.arange(self._lanes) % 2 == 1
        origins = lane_starts + np.where(is_odd, lane_lengths - 1 - window_starts, window_starts)
        rows *= for_each_place(np.where(is_odd, -1, 1))
        rows += for_each_place(origins)

        chunks = self._shuffled_chunks(epoch)
        rows += chunks.shifts.take(chunk_of(chunks.ends, rows))
        return rows

    def _shuffled_chunks(self, epoch: Epoch) -> _ChunkOrder:
        found = self._chunk_order
        if found is None or found.epoch != epoch:
            sizes = self._chunks.sizes
            shuffle_key = key("blocks", epoch.seed, epoch.number)
            order = _shuffled_runs(len(sizes), self._run, shuffle_key)
            ends = np.cumsum(sizes[order])
            stored_ends = np.cumsum(sizes)[order]
            found = _ChunkOrder(epoch, ends, shifts=stored_ends - ends)
            self._chunk_order = found
        return found


def _shuffled_runs(count: int, run: int, shuffle_key: int) -> np.ndarray:
    """Shuffles `count` numbers in runs of consecutive ones. The key also shifts the cuts."""
    shift = shuffle_key % run
    runs = -(-(count + shift) // run)
    starts = permute(np.arange(runs), runs, shuffle_key) * run - shift
    numbers = (starts[:, None] + np.arange(run)).ravel()
    return np.asarray(numbers[(numbers >= 0) & (numbers < count)])
