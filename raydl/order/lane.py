"""One lane of a stream: its files' surviving rows, shuffled in consecutive windows."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from raydl.core import columns
from raydl.core.columns import Samples
from raydl.core.randomness import derive, key
from raydl.errors import DataError
from raydl.order.progress import Place, Window

_EMPTY_PASSES_ALLOWED = 3

Found = tuple[Samples, np.ndarray]  # Rows, and where each came from.
Survivors = Callable[[int, int, int], Iterator[tuple[int, Samples, np.ndarray]]]


class Lane:
    """`files_of(lap)` gives its files, and `survivors(lap, file, block)` a file from a block on."""

    def __init__(
        self,
        start: Window,
        files_of: Callable[[int], list[int]],
        survivors: Survivors,
        window_rows: int,
        repeat: bool,
        run: int | None,  # The key of its shuffles, if it shuffles.
    ) -> None:
        self.news: list[Window] = []  # Windows that nobody has been told of yet.
        self._window_rows = window_rows
        self._run = run
        self._window = start._replace(length=0)
        self._held: Found = ([], np.empty(0, np.int64))
        self._ahead: tuple[Place, Samples, np.ndarray] | None = None
        self._blocks = (
            _blocks(start.place, files_of, survivors, repeat) if start.place else iter(())
        )

    def take(self, start: int, stop: int) -> list[Found]:
        """The lane's rows in a range, or as many as it has. Ranges must not go backwards."""
        parts = []
        while self.reach(start) and start < stop:
            first = self._window.start
            end = min(stop, first + self._window.length)
            parts.append(
                (
                    self._held[0][start - first : end - first],
                    self._held[1][start - first : end - first],
                )
            )
            start = end
        return parts

    def reach(self, row: int) -> bool:
        """Move on to the window that holds `row`. False if the lane ends before it."""
        while self._window.place and row >= self._window.start + self._window.length:
            self._next_window()
        return self._window.place is not None

    def _next_window(self) -> None:
        start = self._window.start + self._window.length
        self._held = ([], np.empty(0, np.int64))
        place, parts, count = None, [], 0
        while count < self._window_rows:  # But no window reaches into another pass.
            self._ahead = self._ahead or next(self._blocks, None)
            if self._ahead is None or (place and self._ahead[0].lap != place.lap):
                break
            at, samples, origins = self._ahead
            place, used = place or at, min(self._window_rows - count, len(origins))
            parts.append((samples[:used], origins[:used]))
            count += used
            rest = at._replace(survivors_before=at.survivors_before + used)
            self._ahead = (rest, samples[used:], origins[used:]) if used < len(origins) else None
        if parts:
            self._held = joined(parts)
        if parts and self._run is not None:
            self._held = reordered(
                self._held, np.argsort(derive(key(self._run, start), np.arange(count)))
            )
        self._window = Window(start, count, place)
        self.news.append(self._window)
        if 0 < count < self._window_rows and self._ahead is None:
            self.news.append(Window(start + count, 0, None))


def joined(parts: list[Found]) -> Found:
    return columns.join([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def reordered(found: Found, order: np.ndarray) -> Found:
    return columns.take(found[0], order), found[1][order]


def _blocks(
    start: Place, files_of: Callable[[int], list[int]], survivors: Survivors, repeat: bool
) -> Iterator[tuple[Place, Samples, np.ndarray]]:
    """Every block that has survivors, from a place on."""
    last_fruitful = start.lap - 1
    for lap in itertools.count(start.lap) if repeat else [0]:
        for ordinal, file in enumerate(files_of(lap)):
            if (lap, ordinal) < start[:2]:
                continue
            first = start.block if (lap, ordinal) == start[:2] else 0
            for block, samples, origins in survivors(lap, file, first):
                skip = start.survivors_before if (lap, ordinal, block) == start[:3] else 0
                if len(origins) > skip:
                    last_fruitful = lap
                    yield Place(lap, ordinal, block, skip), samples[skip:], origins[skip:]
        if lap - last_fruitful == _EMPTY_PASSES_ALLOWED:
            raise DataError(
                f"A lane of the stream found no row in {_EMPTY_PASSES_ALLOWED} passes over its "
                "files: they are empty, or preprocess drops everything. If only some files are "
                "like that, use fewer lanes."
            )
