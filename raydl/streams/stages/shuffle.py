"""The last stage shuffles a lane's rows in consecutive windows.

A window is shuffled whole, so a lane resumes by reading one window again. A buffer that is refilled
row by row would have to be saved.
"""

from collections.abc import Iterator

import numpy as np

from raydl.core.randomness import derive, key
from raydl.streams.cursors import Cursor, LaneCursor, advanced
from raydl.streams.rows import Chunk, Rows, count_rows
from raydl.streams.stages.base import Stage, in_same_pass


class Shuffle:
    """Without a `seed` it keeps the order, and its windows only mark where a lane can resume."""

    def __init__(
        self, chunks: Stage[Chunk[Cursor]], window_size: int, seed: int | None, bytes_a_chunk: int
    ) -> None:
        self._chunks = chunks
        self._window_size = window_size
        self._seed = seed
        self._bytes_a_chunk = bytes_a_chunk

    def open(self, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        start = at.start
        chunks = iter(()) if at.first is None else self._chunks.open(at.first)
        ahead: Chunk[Cursor] | None = None  # The rows that are read, but in no window yet.
        while ahead := ahead or next(chunks, None):
            first = ahead.cursor
            wanted = self._windows_at_once(ahead.rows) * self._window_size
            parts: list[Rows] = []
            count = 0
            while count < wanted and ahead and in_same_pass(ahead.cursor, first):
                part, ahead = _split(ahead, wanted - count)
                parts.append(part)
                count += len(part.ids)
                if count < wanted:
                    ahead = next(chunks, None)
            are_last = count < wanted and not ahead
            cursor = LaneCursor(start, count, self._window_size, first, are_last)
            yield Chunk(self._shuffled(parts, start), cursor)
            start += count
        yield Chunk(Rows.none(), LaneCursor.end(start))

    def _windows_at_once(self, rows: Rows) -> int:
        """Small windows go together, so that they cost no more a row than large ones."""
        windows = len(rows.ids) // self._window_size
        if windows > 1 and self._seed is not None:  # Shuffling copies them.
            affordable = windows * self._bytes_a_chunk // max(rows.columns.approximate_bytes(), 1)
            windows = min(windows, affordable)
        return max(windows, 1)

    def _shuffled(self, parts: list[Rows], start: int) -> Rows:
        rows = Rows.join(parts, self._order(start, count_rows(parts)))
        parts.clear()  # Or the paused generator would hold every row twice.
        return rows

    def _order(self, start: int, count: int) -> np.ndarray | None:
        """Returns a permutation of `count` rows that keeps each in its window."""
        if self._seed is None:
            return None
        size = min(self._window_size, count)
        offsets = np.arange(0, count, size)
        window_starts = (start + offsets).tolist()
        seeds = np.array([key(self._seed, each) for each in window_starts], np.uint64)
        hashes = derive(seeds[:, None], np.arange(size))
        return (_argsort(hashes) + offsets[:, None]).ravel()


def _argsort(hashes: np.ndarray) -> np.ndarray:
    """Equals `np.argsort` along the last axis.

    Sorting values is three times as fast, so each hash carries its place in its low bits.
    """
    size = hashes.shape[1]
    low_bits = np.uint64((1 << size.bit_length()) - 1)
    tagged = hashes & ~low_bits
    tagged |= np.arange(size, dtype=np.uint64)
    tagged.sort()
    closest = (tagged[:, 1:] ^ tagged[:, :-1]).min(initial=low_bits + 1)
    if closest <= low_bits:  # Two hashes differ only in the bits that were overwritten.
        return np.argsort(hashes)
    tagged &= low_bits
    return tagged.view(np.int64)


def _split(chunk: Chunk[Cursor], count: int) -> tuple[Rows, Chunk[Cursor] | None]:
    """Returns the first `count` rows, and the rest if there is any."""
    if count >= len(chunk.rows.ids):
        return chunk.rows, None
    rest = Chunk(chunk.rows.pick(slice(count, None)), advanced(chunk.cursor, count))
    return chunk.rows.pick(slice(count)), rest
