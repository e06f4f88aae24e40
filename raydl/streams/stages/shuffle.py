"""The last stage: a lane's rows, shuffled in consecutive windows."""

from collections.abc import Iterator

import numpy as np

from raydl.core.randomness import derive, key
from raydl.streams.stages.base import Chunk, LaneCursor, RowCursor, Rows, Stage


class Shuffle:
    """Without a key in `run`, the windows only mark where a lane can resume."""

    def __init__(
        self, rows: Stage[RowCursor, Chunk[RowCursor]], size: int, run: int | None
    ) -> None:
        self._rows, self._size, self._run = rows, size, run

    def open(self, cursor: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        """All the windows that a block holds come at once, so small ones cost no more a row."""
        start, ahead = cursor.start, None
        chunks = iter(()) if cursor.first is None else self._rows.open(RowCursor(*cursor.first))
        while ahead := ahead or next(chunks, None):
            first, parts, count = ahead.cursor, [], 0
            wanted = max(len(ahead.rows.ids) // self._size, 1) * self._size
            # No window reaches into another pass.
            while count < wanted and ahead and ahead.cursor.pass_number == first.pass_number:
                part, ahead = _split(ahead, wanted - count)
                parts.append(part)
                count += len(part.ids)
                ahead = next(chunks, None) if count < wanted else ahead
            windows = LaneCursor(start, count, self._size, first, count < wanted and not ahead)
            yield Chunk(self._shuffled(parts, start), windows)
            start += count
        yield Chunk(Rows.join([]), LaneCursor.end(start))

    def _shuffled(self, parts: list[Rows], start: int) -> Rows:
        rows = Rows.join(parts, self._order(start, sum(len(part.ids) for part in parts)))
        parts.clear()  # Or the paused generator would hold every row twice.
        return rows

    def _order(self, start: int, count: int) -> np.ndarray | None:
        if self._run is None:
            return None
        size = min(self._size, count)
        offsets = np.arange(0, count, size)
        keys = np.array([key(self._run, at) for at in (start + offsets).tolist()], np.uint64)
        return (_argsort(derive(keys[:, None], np.arange(size))) + offsets[:, None]).ravel()


def _argsort(hashes: np.ndarray) -> np.ndarray:
    """Of each row. Sorting values is three times as fast, so their low bits carry their places."""
    size = hashes.shape[1]
    low = np.uint64((1 << size.bit_length()) - 1)
    tagged = hashes & ~low
    tagged |= np.arange(size, dtype=np.uint64)
    tagged.sort()
    if (tagged[:, 1:] ^ tagged[:, :-1]).min(initial=low + 1) <= low:  # Those bits would decide.
        return np.argsort(hashes)
    tagged &= low
    return tagged.view(np.int64)


def _split(chunk: Chunk[RowCursor], count: int) -> tuple[Rows, Chunk[RowCursor] | None]:
    if count >= len(chunk.rows.ids):
        return chunk.rows, None
    cursor = chunk.cursor._replace(kept=chunk.cursor.kept + count)
    rest = Chunk(chunk.rows.pick(slice(count, None)), cursor)
    return chunk.rows.pick(slice(count)), rest
