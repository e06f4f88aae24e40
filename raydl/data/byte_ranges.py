"""Reads many small ranges of large files: from a memory map if they are local, or else by range."""

import mmap
from functools import partial

import numpy as np

from raydl.storage.access import Storage
from raydl.storage.fetcher import Span
from raydl.storage.listing import File, Listing
from raydl.storage.mapped import map_file


def mapped(file: File, storage: Storage) -> mmap.mmap:
    """Returns the map of a local file that is not empty, and is still as it was listed."""
    assert file.size
    # Each time, since reading a map whose file has shrunk would end the process.
    storage.fetcher.read_one(Span(file, 0, 0))
    return storage.remembered(("map", file), partial(map_file, file.path, file.size))


class ByteRanges:
    """Range `n` lies in the file `numbers[n]`, from `starts[n]` up to `stops[n]`."""

    def __init__(
        self, files: Listing, numbers: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> None:
        self._files = files
        self._numbers = numbers
        self._starts = starts
        self._stops = stops

    def prefetch(self, storage: Storage) -> None:
        if self._files.store.is_remote:
            storage.fetcher.start(self._spans().values())

    def read(self, storage: Storage) -> list[bytes]:
        found = [b""] * len(self._numbers)
        if self._files.store.is_remote:
            spans = self._spans()
            for place, data in zip(spans, storage.fetcher.read(list(spans.values())), strict=True):
                found[place] = data
            return found
        last_number = None
        for place, number, start, stop in self._by_file():
            if number != last_number:
                whole = mapped(self._files[number], storage)
                last_number = number
            found[place] = whole[start:stop]
        storage.fetcher.count_bytes(sum(map(len, found)))
        return found

    def _spans(self) -> dict[int, Span]:
        files = {number: self._files[number] for number in set(self._numbers.tolist())}
        return {
            place: Span(files[number], start, stop - start)
            for place, number, start, stop in self._by_file()
        }

    def _by_file(self) -> list[list[int]]:
        """Returns the place, file, start and stop of each range that is not empty."""
        places = np.argsort(self._numbers, kind="stable")
        places = places[self._stops[places] > self._starts[places]]
        table = [places, self._numbers[places], self._starts[places], self._stops[places]]
        return np.stack(table, axis=1).tolist()
