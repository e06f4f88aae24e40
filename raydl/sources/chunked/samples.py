"""Reads a `Chunked` source whose chunks are columns, samples or encoded records."""

import contextlib
import copy
import uuid
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from raydl.core import columns, schema, tree
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure, attempt
from raydl.data import arrow, user_columns
from raydl.data.base import column_holding
from raydl.errors import DataError, describe
from raydl.sources.chunked.data import LaidOutData, guarded
from raydl.storage.context import ReadContext

_UNCHANGING = {bool, int, float, str, bytes, type(None)}


class _HeldColumns(NamedTuple):
    samples: Columns

    @property
    def nbytes(self) -> int:
        return self.samples.approximate_bytes()

    def take(self, rows: np.ndarray, names: list[str]) -> Columns:
        fields = {name: self.samples.fields[name] for name in names}
        taken = Columns(fields, len(self.samples))[rows]
        for _, leaf in tree.leaves(taken.fields):
            # These objects are still the chunk's own, and a transform may change them in place.
            if isinstance(leaf, PerSample) and not leaf.is_plain:
                leaf.values[:] = map(_copied, leaf.values)
        return taken


class _HeldList(NamedTuple):
    records: list[object]

    @property
    def nbytes(self) -> int:
        return Columns.of_rows(self.records).approximate_bytes()  # type: ignore[arg-type]

    def take(self, rows: np.ndarray) -> list[object]:
        return list(map(self.records.__getitem__, rows.tolist()))


class SampleData(LaidOutData[Any]):
    """A chunk that it holds is columns, or else gives records by `take`."""

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        names = self._wanted_names()
        if self._unwanted and not names:
            return Columns({}, len(indices))
        if self._takes_rows(context):
            read = partial(self._source.read_rows, indices, names, context)
            result = guarded(read, str(self._layout), context)
            if user_columns.are_columns(result):
                return _as_columns(result, len(indices), names, "read_rows")
            return self._decoded(_as_list(result, len(indices), "read_rows"))

        parts = []
        records: list[object] = []
        places_of_records = []
        for each in self._wanted_rows(indices, context):
            if isinstance(each.chunk, _HeldColumns):
                parts.append((each.places, each.chunk.take(each.rows, names)))
            else:
                records += _as_list(each.chunk.take(each.rows), len(each.rows), "take")
                places_of_records.append(each.places)
        if records:  # Together, since a batch may have only one from each chunk.
            parts.append((np.concatenate(places_of_records), self._decoded(records)))
        return columns.join_at(parts)

    def stored_column(self, name: str) -> np.ndarray:
        field = column_holding(name, self._names)
        with contextlib.closing(ReadContext()) as context:
            parts = guarded(partial(self._pieces_of, field, context), str(self._layout), context)
        if parts is not None:
            return arrow.one_column(columns.join(parts), name)
        narrowed = copy.copy(self)
        vars(narrowed).update(_names=[field], _token=uuid.uuid4().hex)
        return narrowed.column_of_samples(name)

    def _pieces_of(self, field: str, context: ReadContext) -> list[Columns] | None:
        pieces = self._source.read_columns([field], context)
        if pieces is None:
            return None
        parts = [_as_columns(each, _length_of(each), [field], "read_columns") for each in pieces]
        count = sum(map(len, parts))
        if count != len(self):
            raise DataError(f"read_columns gave {count:,} rows of {field!r}, not {len(self):,}.")
        return parts

    def _runs_of_a_column(self) -> Iterator[np.ndarray]:
        return map(np.arange, self._starts[:-1], self._starts[1:])

    def _start_loading(self, chunk: int, name: Hashable, context: ReadContext) -> None:
        context.start_chunk(name, partial(self._load, chunk, context), self._is_remote)

    def _load(self, number: int, context: ReadContext) -> object:
        chunk = self._chunk(number)
        place = self._place_of(chunk)

        def read() -> object:
            result = self._source.read_chunk(chunk, self._names, context)
            method = f"For {place}, read_chunk"
            if user_columns.are_columns(result):
                return _HeldColumns(_as_columns(result, len(chunk.rows), self._names, method))
            if hasattr(result, "take") and not isinstance(result, np.ndarray):
                return result
            return _HeldList(_as_list(result, len(chunk.rows), method))

        return guarded(read, place, context)

    def _decoded(self, records: list[object]) -> Columns:
        """If any record is bad, each is decoded by itself, so that it spoils no other."""
        if not any(isinstance(record, Exception) for record in records):
            samples = attempt(self._decode, records)
            if not isinstance(samples, Failure):
                return samples
        return Columns.of_rows(list(map(self._decoded_alone, records)))

    def _decoded_alone(self, record: object) -> Row:
        if isinstance(record, Exception):
            return Failure(record)
        samples = attempt(self._decode, [record])
        if isinstance(samples, Failure):
            error = DataError(f"its record cannot be decoded: {describe(samples.error)}")
            error.__cause__ = samples.error
            return Failure(error)
        return samples.rows()[0]

    def _decode(self, records: list[object]) -> Columns:
        names = self._wanted_names()
        result = self._source.decode(records, names)
        if user_columns.are_columns(result):
            return _as_columns(result, len(records), names, "decode")
        samples = _as_list(result, len(records), "decode")
        return Columns.of_rows(list(map(_as_row, samples)))


def _as_row(sample: object) -> Row:
    if isinstance(sample, Exception):
        return Failure(sample)
    return _copied(tree.as_sample(sample))


def _copied(value: Any) -> Any:
    """A chunk is read many times, so each sample gets its own copy of whatever can change."""
    if type(value) is dict:
        return {name: _copied(part) for name, part in value.items()}
    if schema.is_tensor(value):
        return value.detach().clone()  # `deepcopy` would copy all that it is a view of.
    if isinstance(value, memoryview):
        return bytes(value)
    if type(value) is list and set(map(type, value)) <= _UNCHANGING:
        return value.copy()  # For tokens, this is many times quicker.
    return copy.deepcopy(value)


def _as_columns(result: object, count: int, names: list[str], method: str) -> Columns:
    found = user_columns.to_columns(result, count, None, method=method, copies=False).fields
    if missing := [name for name in names if name not in found]:
        raise DataError(f"{method} was asked for the field {missing[0]!r}, but left it out.")
    return Columns({name: found[name] for name in names}, count)


def _as_list(result: object, count: int, method: str) -> list[object]:
    if not isinstance(result, list):
        raise DataError(
            f"{method} must return a list or a dict of columns, not a {type(result).__name__}."
        )
    if len(result) != count:
        raise DataError(f"{method} was asked for {count:,} rows, but returned {len(result):,}.")
    return result


def _length_of(result: Any) -> int:
    while isinstance(result, Mapping):
        result = next(iter(result.values()))
    return len(result)
