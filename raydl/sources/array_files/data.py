"""Reads the rows of arrays: by blocks if any array has chunks, or else just those wanted."""

import contextlib
import itertools
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from raydl.core import arguments, columns, fingerprint
from raydl.core.columns import Columns
from raydl.core.failure import Failure, attempt
from raydl.data import arrow
from raydl.data.base import column_holding
from raydl.data.chunked import ChunkedData
from raydl.data.traits import Traits
from raydl.errors import DataError, describe
from raydl.sources.array_files.blocks import block_sizes, least_rows
from raydl.sources.array_files.field import Field
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing


class _Block(NamedTuple):
    samples: Columns | Failure

    @property
    def nbytes(self) -> int:
        return self.samples.approximate_bytes() if isinstance(self.samples, Columns) else 0

    def take(self, rows: np.ndarray) -> Columns:
        if isinstance(self.samples, Failure):
            return Columns.of_rows([self.samples] * len(rows))
        return self.samples[rows]


class ArrayData(ChunkedData[_Block]):
    """`identity` tells these arrays from others, wherever they lie."""

    def __init__(self, fields: dict[str, Field], listings: list[Listing], identity: str) -> None:
        super().__init__(block_sizes(list(fields.values())))
        self._fields = fields
        self._listings = listings
        self._identity = identity
        # Origins name the files of this field.
        self._main = next((field for field in fields.values() if field.files), None)
        parts = [part for field in fields.values() for part in field.parts if len(part)]
        self._is_remote = any(part.is_remote for part in parts)
        # It never depends on where the files lie, since it decides the default order.
        is_chunked = any(part.chunk_rows for part in parts)
        decoded_bytes = len(self) * sum(field.row_bytes for field in fields.values())
        self.traits = Traits(is_chunked=is_chunked, decoded_bytes=decoded_bytes * is_chunked)

    @property
    def files(self) -> Listing | None:
        return self._main.files if self._main else None

    def __repr__(self) -> str:
        rows = f"{len(self):,} rows of {arguments.listed(self._fields, 6)}"
        return f"ArrayFiles({self.files}, {rows})" if self.files else f"ArrayFiles({rows})"

    def fingerprint(self) -> str:
        if not self.traits.is_chunked:
            return f"ArrayFiles({self._identity})"
        # Files can be appended to a stream of these only if that leaves the blocks as they were.
        least = least_rows(list(self._fields.values()))
        return f"ArrayFiles({self._identity}, blocks from {least} rows)"

    def content(self) -> str:
        return fingerprint.shorten(", ".join(field.kind for field in self._fields.values()))

    def listings(self) -> list[Listing]:
        return self._listings

    def file_starts(self) -> np.ndarray | None:
        return self._main.starts if self._main else None

    def file_of(self, index: int) -> str | None:
        if not (self._main and self.files):
            return None
        return str(self.files[int(np.searchsorted(self._main.starts, index, side="right")) - 1])

    def stored_column(self, name: str) -> np.ndarray:
        top = column_holding(name, list(self._fields))
        field = self._fields[top]
        with contextlib.closing(ReadContext()) as context:
            parts = [
                self._samples([top], start, stop, context)
                for start, stop in itertools.pairwise(np.unique(field.starts).tolist())
            ]
        return arrow.one_column(columns.join(parts), name)

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        if self._reads_blocks(context):
            self._load_ahead(indices, context)
            return
        for field in self._fields.values():
            field.prefetch(indices, context)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        if self._reads_blocks(context):
            wanted = self._wanted_rows(indices, context)
            return columns.join_at((each.places, each.chunk.take(each.rows)) for each in wanted)
        fields = {
            name: field.as_column(name, field.take(indices, context))
            for name, field in self._fields.items()
        }
        return Columns(fields, len(indices))

    def _reads_blocks(self, context: ReadContext) -> bool:
        """One request for a block beats one for each row, if the sampler goes block by block."""
        return self.traits.is_chunked or (self._is_remote and bool(context.window_steps))

    def _start_loading(self, chunk: int, name: Hashable, context: ReadContext) -> None:
        context.start_chunk(name, partial(self._load, chunk, context), self._is_remote)

    def _load(self, chunk: int, context: ReadContext) -> _Block:
        start, stop = self._starts[chunk : chunk + 2].tolist()
        return _Block(attempt(self._samples, list(self._fields), start, stop, context))

    def _samples(self, names: list[str], start: int, stop: int, context: ReadContext) -> Columns:
        fields = {}
        for name in names:
            field = self._fields[name]
            values = attempt(field.read, start, stop, context)
            if isinstance(values, Failure):
                part, row = field.part_at(start)
                raise DataError(
                    f"rows {row:,} to {row + stop - start - 1:,} of {part.place} cannot be read: "
                    f"{describe(values.error)}"
                ) from values.error
            fields[name] = field.as_column(name, values)
        return Columns(fields, stop - start)
