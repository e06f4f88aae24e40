from __future__ import annotations

import copy
from functools import partial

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
        self._layout: tuple[Epoch, np.ndarray, np.ndarray] | None = None

    def _schedule(self, data: IndexedData, batch_size: int) -> Schedule:
        if self._lanes > batch_size:
            raise ArgumentError(f"{self._lanes} lanes cannot share a batch of {batch_size}.")
        sizes, members = data.chunks()
        return self._bound(Chunks(sizes[sizes > 0], members), batch_size)

    def _bound(self: Self, chunks: Chunks, batch_size: int) -> Schedule:
        """Of a copy with its defaults settled, since one sampler may serve several sources."""
        bound: Self = copy.copy(self)
        bound._chunks, bound._layout = chunks, None
        bound._lanes = lanes = self._lanes or default_lanes(batch_size, len(chunks.sizes))
        bound._buffer = self._buffer or lanes * int(chunks.sizes.mean())
        return bound._as_schedule()._replace(
            lanes=lanes,
            window_steps=bound._window_steps(batch_size),
            resized=partial(self._bound, chunks),
        )

    def _parameters(self) -> dict[str, object]:
        return {
            "shuffle": self._shuffle,
            "shuffle_buffer": self._buffer if self._shuffle and self._buffer else None,
            "lanes": self._lanes or None,
            "chunks": self._chunks.sizes if len(self._chunks.sizes) else None,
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
        size = max(_AT_ONCE // epoch.batch_size, 1) * epoch.batch_size
        parts = (
            self._at_steps(epoch, places[at : at + size]) for at in range(0, len(places), size)
        )
        return np.concatenate([places[:0], *parts])

    def _at_steps(self, epoch: Epoch, places: np.ndarray) -> np.ndarray:
        full_steps, rest = divmod(epoch.size, epoch.batch_size)
        bounds = lane_bounds(epoch.batch_size, self._lanes)
        # The short step takes from every lane in proportion, so ranks stay on their own lanes.
        last_bounds = bounds * rest // epoch.batch_size
        lane_starts = full_steps * bounds + last_bounds

        # A lane's share of a step is one run of places. All else is worked out once a run.
        steps = np.arange(places[0] // epoch.batch_size, places[-1] // epoch.batch_size + 1)[
            :, None
        ]
        shares = np.where(steps == full_steps, np.diff(last_bounds), np.diff(bounds))

        def spread(values: np.ndarray) -> np.ndarray:
            return np.repeat(np.broadcast_to(values, shares.shape).ravel(), shares.ravel())

        widths, lengths, starts = np.diff(bounds), np.diff(lane_starts), lane_starts[:-1]
        run_starts = steps * epoch.batch_size + np.cumsum(shares, axis=1) - shares
        to_rows = steps * widths - run_starts  # From places to the rows of their lanes.
        if not self._shuffle:
            return self._members(places + spread(to_rows + starts))

        window_steps = self._window_steps(epoch.batch_size)
        windows = steps // window_steps
        firsts = np.unique(windows)[:, None] * window_steps * widths  # Of each window and lane.
        first = windows * window_steps * widths
        keys = derive(key("windows", epoch.seed, epoch.number), starts + firsts)
        sizes = np.minimum(window_steps * widths, lengths - firsts)
        which = (windows - windows[0]) * self._lanes + np.arange(self._lanes)
        joined = permute(places + spread(to_rows - first), sizes, keys, spread(which))
        # Odd lanes run backwards. Neighbours then need the chunk that they share at the same
        # time, so a reader of both reads it once.
        odd = np.arange(self._lanes) & 1
        joined *= spread(1 - 2 * odd)
        joined += spread(starts + np.where(odd, lengths - 1 - first, first))
        ends, shifts = self._shuffled_chunks(epoch)
        joined += shifts.take(chunk_of(ends, joined))
        return self._members(joined)

    def _members(self, stored: np.ndarray) -> np.ndarray:
        return stored if self._chunks.members is None else self._chunks.members[stored]

    def _shuffled_chunks(self, epoch: Epoch) -> tuple[np.ndarray, np.ndarray]:
        """Where each chunk ends in this epoch's order, and its distance from its stored place."""
        layout = self._layout
        if layout is None or layout[0] != epoch:
            sizes = self._chunks.sizes
            order = permute(
                np.arange(len(sizes)), len(sizes), key("blocks", epoch.seed, epoch.number)
            )
            ends = np.cumsum(sizes[order])
            layout = self._layout = (epoch, ends, np.cumsum(sizes)[order] - ends)
        return layout[1:]
