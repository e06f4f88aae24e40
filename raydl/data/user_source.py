"""Reads a user's subclass of `sources.Source`, which may return columns and have chunks."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import columns, fingerprint, user_code
from raydl.core.columns import Columns, Row
from raydl.core.declared import Declared
from raydl.core.failure import Failure, attempt
from raydl.core.schema import Schema
from raydl.core.tree import Sample
from raydl.data import user_columns
from raydl.data.base import IndexedData
from raydl.data.chunked import ChunkedData
from raydl.data.user_data import DatasetData, MapStyleDataset, Trust, uses_getitems
from raydl.errors import ArgumentError, DataError
from raydl.storage.context import ReadContext

ReadColumn = Callable[[str], np.ndarray]


def data_of_source(source: MapStyleDataset, own_column: ReadColumn | None) -> IndexedData:
    """Returns the source as the engine sees it. `own_column` is its override of `column`."""
    data = SourceData(source, own_column)
    sizes = _stated_chunks(source)
    if sizes is None:
        return data
    return ChunkedSourceData(data, sizes, reads_together=uses_getitems(source))


def sample_through_getitems(source: Any, index: int) -> object:
    """Reads one sample of a source that has no `__getitem__` of its own."""
    result = source.__getitems__([index])
    if isinstance(result, list) and len(result) == 1:
        return result[0]
    if not user_columns.are_columns(result):
        raise DataError(
            "__getitems__ must return a list with a sample for each index, a dict of columns, or "
            f"an Arrow batch or table. For one index it returned {result!r:.60}."
        )
    stated = _stated_schema(source)
    declared = None if stated is None else Declared(stated)
    return user_columns.to_columns(result, 1, declared).rows()[0]


class SourceData(DatasetData):
    """Reads just the rows that are wanted, with one call of `__getitems__` if there is one."""

    def __init__(self, source: MapStyleDataset, own_column: ReadColumn | None) -> None:
        super().__init__(source, _stated_schema(source))
        self._own_column = own_column

    def stored_column(self, name: str) -> np.ndarray | None:
        if self._own_column is None:
            return None
        return np.asarray(self._own_column(name))

    def file_of(self, index: int) -> str | None:
        find = getattr(self._dataset, "file_of", None)
        if not callable(find):
            return None
        file = attempt(find, index)  # A fault here must not hide the error that is being told.
        if file is None or isinstance(file, Failure):
            return None
        return str(file)

    def arrow_types(self) -> dict[str, pa.DataType]:
        if not uses_getitems(self._dataset):
            return {}
        # As for `example`: perhaps only the readers can reach the data.
        with closing(ReadContext()) as context, user_code.borrowed_globals(), suppress(Exception):
            self._undo_if_a_trial(context)
            result = self._dataset.__getitems__([0])
            if user_columns.are_columns(result):
                return user_columns.arrow_types(result)
        return {}

    def _samples_in(
        self, result: object, count: int, trust: Trust, context: ReadContext
    ) -> Columns | Failure | None:
        if not user_columns.are_columns(result):
            return super()._samples_in(result, count, trust, context)
        samples: Columns | Failure = attempt(user_columns.to_columns, result, count, self._declared)
        if isinstance(samples, Failure):
            return samples
        if context.as_returned:
            return Columns.of_rows([self._as_sample(row, context) for row in samples.rows()])
        if self._declared:
            return self._declared.conform_columns(samples)
        return samples


class _Run:
    """Consecutive samples of a source, read with one call.

    If that call fails, each half is read by itself once it is wanted. So a bad sample costs a few
    more calls, and does not spoil its neighbours.
    """

    def __init__(self, source: SourceData, indices: range, context: ReadContext) -> None:
        self._source = source
        self._indices = indices
        self._samples = source.read_together(np.arange(indices.start, indices.stop), context)
        self._halves: dict[range, _Run] = {}

    @property
    def nbytes(self) -> int:
        if isinstance(self._samples, Columns):
            return self._samples.approximate_bytes()
        return 0

    def take(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        """Returns the samples at these indices of the source."""
        if isinstance(self._samples, Columns):
            return self._samples[indices - self._indices.start]
        if self._samples is None:
            return self._source.read_one_by_one(indices, keys, context)
        if len(self._indices) == 1:
            return Columns.of_rows([self._samples] * len(indices))
        middle = len(self._indices) // 2
        parts = []
        for half in (self._indices[:middle], self._indices[middle:]):
            places = np.flatnonzero((half.start <= indices) & (indices < half.stop))
            if not len(places):
                continue
            if half not in self._halves:
                self._halves[half] = _Run(self._source, half, context)
            parts.append((places, self._halves[half].take(indices[places], keys[places], context)))
        return columns.join_at(parts)


class ChunkedSourceData(ChunkedData[_Run]):
    """Reads a whole chunk with one call of `__getitems__`, and keeps it while it is in use."""

    def __init__(self, source: SourceData, sizes: np.ndarray, reads_together: bool) -> None:
        super().__init__(sizes)
        self._source = source
        # `collate` may change what it is given, so it cannot be given what a kept chunk holds.
        can_be_as_returned = source.traits.can_be_as_returned and not reads_together
        self.traits = replace(source.traits, is_chunked=True, can_be_as_returned=can_be_as_returned)

    def inner_sources(self) -> list[SourceData]:
        return [self._source]

    def __repr__(self) -> str:
        return repr(self._source)

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def content(self) -> str:
        """Describes the chunks, on which the order in a `Mix` or `Pack` depends."""
        return f"chunks #{fingerprint.digest(self.chunks().sizes)}"

    # A look at the first rows needs no whole chunk.

    def schema(self) -> Schema | None:
        return self._source.schema()

    def example(self) -> Sample | None:
        return self._source.example()

    def example_rows(self) -> list[Row]:
        return self._source.example_rows()

    def stored_column(self, name: str) -> np.ndarray | None:
        return self._source.stored_column(name)

    def file_of(self, index: int) -> str | None:
        return self._source.file_of(index)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        return columns.join_at(
            (each.places, each.chunk.take(indices[each.places], keys[each.places], context))
            for each in self._wanted_rows(indices, context)
        )

    def _start_loading(self, chunk: int, name: Hashable, context: ReadContext) -> None:
        # In this thread: the user's code need not be safe for threads, and may draw random numbers.
        indices = range(self._starts[chunk], self._starts[chunk + 1])
        context.load_chunk(name, partial(_Run, self._source, indices, context))


def _stated_schema(source: object) -> object:
    stated = getattr(source, "schema", None)
    if inspect.ismethod(stated):
        return stated()
    return stated


def _stated_chunks(source: MapStyleDataset) -> np.ndarray | None:
    """Returns the lengths of the source's chunks, if its `chunks` are such lengths.

    The name is common for other things, such as pieces of text. So wrong numbers are an error only
    beside a `__getitems__`.
    """
    is_meant = hasattr(source, "__getitems__")
    stated = getattr(source, "chunks", None)
    if is_meant and inspect.ismethod(stated) and not inspect.signature(stated).parameters:
        stated = stated()
    if not _starts_with_a_number(stated):
        return None
    sizes = np.asarray(stated)
    if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or (sizes < 0).any():
        problem = f"is {stated!r:.60}"
    elif sizes.sum() != len(source):
        problem = f"adds up to {sizes.sum():,}"
    else:
        return sizes.astype(np.int64)
    if not is_meant:
        return None
    raise ArgumentError(
        f"{type(source).__name__}.chunks must list the number of rows in each chunk, "
        f"{len(source):,} in all, but it {problem}. If it means something else, rename it."
    )


def _starts_with_a_number(value: object) -> bool:
    """Tells whether it is a number, or a sequence that has one first."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iuf" and len(value) > 0
    if isinstance(value, Sequence) and not isinstance(value, bytes) and len(value):
        value = value[0]
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
