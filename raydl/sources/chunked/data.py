"""Gives the engine what it asks of data, from the layout and the methods of a `Chunked` source."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.failure import is_fault_of_sample, is_transient
from raydl.data.chunked import ChunkedData, ChunkedFields
from raydl.data.traits import Traits
from raydl.errors import DataError, RaydlError, describe
from raydl.redaction import redact
from raydl.sources.chunked.layout import Chunk, ChunkLayout
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span, parts_of
from raydl.storage.listing import Listing

if TYPE_CHECKING:
    from raydl.sources.chunked.source import Chunked

T = TypeVar("T")
ChunkT = TypeVar("ChunkT")


class LaidOutData(ChunkedFields[ChunkT]):
    """Knows where each row lies. Its chunks are those of the layout that have rows."""

    def __init__(self, source: Chunked, layout: ChunkLayout, names: list[str]) -> None:
        by_part = [np.asarray(sizes, np.int64) for sizes in layout.chunks]
        sizes = np.concatenate(by_part)
        counts = list(map(len, by_part))
        has_rows = sizes > 0
        ChunkedData.__init__(self, sizes[has_rows])
        self._part_of_chunk = np.repeat(np.arange(len(by_part)), counts)[has_rows]
        self._number_in_part = np.concatenate(list(map(np.arange, counts)))[has_rows]
        self._source = source
        self._layout = layout
        self._names = names
        self._is_remote = layout.is_remote
        self.traits = Traits(
            is_chunked=layout.in_blocks,
            decoded_bytes=layout.decoded_bytes if layout.reads == "chunks" else 0,
            is_fixed_by_files=layout.files is not None and not layout.more_files,
        )

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows of {arguments.listed(self._names, 6)}"
        if self._layout.path_of(0) is not None:
            rows = f"{self._layout}, {rows}"
        return f"{type(self._source).__name__}({rows})"

    def fingerprint(self) -> str:
        if self._layout.fingerprint is not None:
            identity = self._layout.fingerprint
        elif self._layout.listings:
            identity = ", ".join(files.fingerprint() for files in self._layout.listings)
        else:
            identity = f"chunks #{fingerprint.digest(self._starts)}"
        return f"{type(self._source).__name__}({identity})"

    @property
    def files(self) -> Listing | None:
        return self._layout.files

    def listings(self) -> list[Listing]:
        return self._layout.listings

    def local_paths(self) -> list[str]:
        location = self._layout.location
        if location is None or self._is_remote:
            return super().local_paths()
        return [location]

    def file_starts(self) -> np.ndarray | None:
        return None if self._layout.files is None else self._layout.part_starts

    def file_of(self, index: int) -> str | None:
        (part,) = self._parts_of(np.array([index])).tolist()
        return self._layout.path_of(part)

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        if self._layout.files is None:
            return super().files_of(indices)
        return parts_of(self._layout.files, self._parts_of(indices))

    def _parts_of(self, indices: np.ndarray) -> np.ndarray:
        return self._part_of_chunk[self._chunk_of(indices)]

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if self._takes_rows(context):
            self._source.prefetch_rows(indices, context)
        else:
            self._load_ahead(indices, context)

    def _takes_rows(self, context: ReadContext) -> bool:
        if self._layout.reads == "either":
            return context.window_steps is None
        return self._layout.reads == "rows"

    def _chunk(self, number: int) -> Chunk:
        part = int(self._part_of_chunk[number])
        start, stop = self._starts[number : number + 2].tolist()
        first = int(self._layout.part_starts[part])
        return Chunk(
            file=None if self._layout.files is None else self._layout.files[part],
            part=part,
            number=int(self._number_in_part[number]),
            rows=range(start - first, stop - first),
            indices=range(start, stop),
        )

    def _place_of(self, chunk: Chunk) -> str:
        rows = f"rows {chunk.rows.start:,} to {chunk.rows.stop - 1:,}"
        if chunk.file is None:
            rows = f"rows {chunk.indices.start:,} to {chunk.indices.stop - 1:,}"
        return f"{rows} of {redact(self._layout.path_of(chunk.part) or 'the source')}"


def guarded(read: Callable[[], T], place: str, context: ReadContext) -> T:
    """Calls a format's code. A fault of the network is retried, and any other names the place."""
    return context.retries.retrying(partial(naming, read, place), place, is_transient)


def naming(read: Callable[[], T], place: str) -> T:
    """Adds the place to an error that a format's library has raised."""
    try:
        return read()
    except Exception as error:
        if isinstance(error, RaydlError) or not is_fault_of_sample(error):
            raise
        raise DataError(f"Cannot read {place}: {redact(describe(error))}") from error
