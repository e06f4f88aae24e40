"""Reads the record batches of one Arrow file: in place if it is local, and else by ranges."""

import numpy as np
import pyarrow as pa

from raydl.formats.damage import as_data_error
from raydl.formats.ipc.index import Layout
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile


class ArrowFile:
    """Its batches are not checked in full, since that would touch every page of them."""

    def __init__(self, file: File, layout: Layout, fetcher: Fetcher) -> None:
        self._file = file
        self._layout = layout
        self._fetcher = fetcher
        self._has_dictionaries = _has_dictionaries(layout.schema)
        self._mapped: pa.Buffer | None = None
        if not file.store.is_remote:
            self.check_unchanged()
            with pa.memory_map(file.path) as mapped:  # The buffer outlives the descriptor.
                self._mapped = mapped.read_buffer()

    def check_unchanged(self) -> None:
        """A memory map would show the new bytes, or end the process."""
        if not self._file.store.is_remote:
            self._fetcher.read_one(Span(self._file, 0, 1))

    def mapped_bytes(self) -> memoryview:
        assert self._mapped is not None
        return memoryview(self._mapped).cast("B")

    def batch(self, number: int) -> pa.RecordBatch:
        offset, length, *_ = self._layout.batches[number].tolist()
        with as_data_error(f"{self._file}, record batch {number},"):
            if not self._has_dictionaries:
                batch = pa.ipc.read_record_batch(self._bytes(offset, length), self._layout.schema)
            elif self._layout.schema_bytes:
                ranges = [(0, self._layout.schema_bytes), *self._dictionaries_before(offset)]
                messages = [self._bytes(*each) for each in [*ranges, (offset, length)]]
                batch = pa.ipc.open_stream(b"".join(messages)).read_next_batch()
            else:
                whole = self._mapped or RangeFile(self._file, self._fetcher)
                batch = pa.ipc.open_file(whole).get_batch(number)
            batch.validate()
        return batch

    def _bytes(self, offset: int, length: int) -> pa.Buffer:
        if self._mapped is None:
            return pa.py_buffer(self._fetcher.read_one(Span(self._file, offset, length)))
        self._fetcher.count_bytes(length)
        return self._mapped.slice(offset, length)

    def _dictionaries_before(self, offset: int) -> list[tuple[int, int]]:
        """Returns the last whole dictionary of each column of a stream, and what has been added."""
        earlier = self._layout.dictionaries[self._layout.dictionaries["offset"] < offset]
        ranges = []
        for number in np.unique(earlier["id"]).tolist():
            own = earlier[earlier["id"] == number]
            last_whole = np.flatnonzero(own["is_delta"] == 0)[-1]
            ranges.append(own[last_whole:][["offset", "length"]].tolist())
        # Arrow expects one of each before any addition.
        return [own[0] for own in ranges] + [added for own in ranges for added in own[1:]]


def _has_dictionaries(fields: pa.Schema | list[pa.Field]) -> bool:
    for field in fields:
        kind = getattr(field.type, "storage_type", field.type)
        children = [kind.field(number) for number in range(kind.num_fields)]
        if pa.types.is_dictionary(kind) or _has_dictionaries(children):
            return True
    return False
