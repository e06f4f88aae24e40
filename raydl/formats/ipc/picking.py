"""Copies scattered rows out of memory-mapped Arrow files.

Arrow's own `take` first joins all the batches of a column, and a slice for each row costs several
microseconds. So this follows the format's buffers itself, for the usual types.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

_TEXT_IDS = {pa.string().id, pa.large_string().id}
_BINARY_IDS = {pa.binary().id, pa.large_binary().id}
_WIDE_OFFSET_IDS = {pa.large_string().id, pa.large_binary().id, pa.large_list(pa.null()).id}
_FEWEST_RUNS_A_FILE = 32  # For NumPy to be quicker than a slice for each.


class Places(NamedTuple):
    """Where the batches of one schema keep their values. Each array has a row for each batch."""

    offsets: np.ndarray  # Of each buffer in its file.
    sizes: np.ndarray
    has_nulls: np.ndarray  # For each field, depth first.


class _Runs(NamedTuple):
    """Runs of consecutive values, each within one batch."""

    batches: np.ndarray
    starts: np.ndarray
    counts: np.ndarray


def buffer_counts(fields: Iterable[pa.Field]) -> list[int] | None:
    """Returns how many buffers each field has, depth first, or `None` if one cannot be picked."""
    counts = []
    for field in fields:
        kind = getattr(field.type, "storage_type", field.type)
        inside = buffer_counts(map(kind.field, range(kind.num_fields)))
        if inside is None:
            return None
        if pa.types.is_null(kind):
            counts.append(0)
        elif pa.types.is_struct(kind) or pa.types.is_fixed_size_list(kind):
            counts.append(1)
        elif _is_fixed_width(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind):
            counts.append(2)
        elif kind.id in _TEXT_IDS | _BINARY_IDS:
            counts.append(3)
        else:
            return None
        counts += inside
    return counts


def _is_fixed_width(kind: pa.DataType) -> bool:
    checks = (pa.types.is_primitive, pa.types.is_decimal, pa.types.is_fixed_size_binary)
    return any(check(kind) for check in checks) and not pa.types.is_null(kind)


class Picker:
    """Reads some columns of files that have one schema. A damaged offset is a `ValueError`."""

    def __init__(self, schema: pa.Schema, names: list[str], places: Places, files: np.ndarray):
        """`files` has the number of each batch's file."""
        self._places = places
        self._files = files
        self._first_buffers = np.cumsum([0, *(buffer_counts(schema) or ())]).tolist()
        self._columns: dict[str, tuple[pa.DataType, range]] = {}
        first = 0
        for field in schema:
            nodes = range(first, first + len(buffer_counts([field]) or ()))
            first = nodes.stop
            if field.name in names:
                self._columns[field.name] = (field.type, nodes)

    def pick(
        self, maps: Mapping[int, memoryview], batches: np.ndarray, rows: np.ndarray
    ) -> pa.Table:
        runs = _Runs(batches, rows, np.ones(len(rows), np.int64))
        columns = self._columns.items()
        return pa.table({n: self._array(maps, kind, iter(at), runs) for n, (kind, at) in columns})

    def _array(
        self, maps: Mapping[int, memoryview], kind: pa.DataType, nodes: Iterator[int], runs: _Runs
    ) -> pa.Array:
        if isinstance(kind, pa.BaseExtensionType):
            storage = self._array(maps, kind.storage_type, nodes, runs)
            return pa.ExtensionArray.from_storage(kind, storage.cast(kind.storage_type))
        node = next(nodes)
        if not runs.counts.all():
            runs = _Runs(*(each[runs.counts > 0] for each in runs))
        length = int(runs.counts.sum())
        if pa.types.is_null(kind):
            return pa.nulls(length)
        first = self._first_buffers[node]
        buffers = [self._validity(maps, node, runs)]
        children = []
        if pa.types.is_boolean(kind):
            buffers.append(_as_bitmap(self._bits(maps, first + 1, runs)))
        elif _is_fixed_width(kind):
            buffers.append(self._bytes(maps, first + 1, _scaled(runs, kind.bit_width // 8)))
        elif pa.types.is_struct(kind):
            children = [self._array(maps, field.type, nodes, runs) for field in kind]
            kind = pa.struct([(f.name, own.type) for f, own in zip(kind, children, strict=True)])
        elif pa.types.is_fixed_size_list(kind):
            children = [self._array(maps, kind.value_type, nodes, _scaled(runs, kind.list_size))]
            kind = pa.list_(children[0].type, kind.list_size)
        else:
            offsets, items = self._offsets(maps, first + 1, kind, runs)
            buffers.append(offsets)
            if kind.num_fields:
                children = [self._array(maps, kind.value_type, nodes, items)]
                kind = pa.large_list(children[0].type)
            else:
                buffers.append(self._bytes(maps, first + 2, items))
                kind = pa.large_string() if kind.id in _TEXT_IDS else pa.large_binary()
        wrapped = [None if each is None else pa.py_buffer(each) for each in buffers]
        return pa.Array.from_buffers(kind, length, wrapped, children=children)

    def _validity(
        self, maps: Mapping[int, memoryview], node: int, runs: _Runs
    ) -> np.ndarray | None:
        has_bitmap = self._places.has_nulls[runs.batches, node]
        if not has_bitmap.any():
            return None
        is_valid = np.ones(runs.counts.sum(), bool)
        with_bitmap = _Runs(*(each[has_bitmap] for each in runs))
        bits = self._bits(maps, self._first_buffers[node], with_bitmap)
        is_valid[np.repeat(has_bitmap, runs.counts)] = bits
        return _as_bitmap(is_valid)

    def _bits(self, maps: Mapping[int, memoryview], buffer: int, runs: _Runs) -> np.ndarray:
        first_bytes = runs.starts // 8
        sizes = (runs.starts + runs.counts + 7) // 8 - first_bytes
        stored = self._bytes(maps, buffer, _Runs(runs.batches, first_bytes, sizes))
        shifts = 8 * _starts_of(sizes) + runs.starts % 8 - _starts_of(runs.counts)
        places = np.arange(runs.counts.sum()) + np.repeat(shifts, runs.counts)
        return np.unpackbits(stored, bitorder="little")[places]

    def _offsets(
        self, maps: Mapping[int, memoryview], buffer: int, kind: pa.DataType, runs: _Runs
    ) -> tuple[np.ndarray, _Runs]:
        """Returns the offsets of the picked lists or strings, and the runs of their items."""
        width = 8 if kind.id in _WIDE_OFFSET_IDS else 4
        bounds = _scaled(runs._replace(counts=runs.counts + 1), width)
        stored = self._bytes(maps, buffer, bounds).view(f"<i{width}").astype(np.int64)
        firsts = _starts_of(runs.counts + 1)
        lasts = firsts + runs.counts
        lengths = np.delete(np.diff(stored), lasts[:-1])
        if (lengths < 0).any():
            raise ValueError("its offsets run backwards")
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        return offsets, _Runs(runs.batches, stored[firsts], stored[lasts] - stored[firsts])

    def _bytes(self, maps: Mapping[int, memoryview], buffer: int, runs: _Runs) -> np.ndarray:
        batches, starts, counts = runs
        if not counts.any():
            return np.empty(0, np.uint8)
        if ((starts < 0) | (counts > self._places.sizes[batches, buffer] - starts)).any():
            raise ValueError("an offset lies outside its buffer")
        starts = starts + self._places.offsets[batches, buffer]
        files = self._files[batches]
        size = int(counts[0])
        if len(maps) * _FEWEST_RUNS_A_FILE > len(files) or (counts != size).any():
            ranges = zip(files.tolist(), starts.tolist(), (starts + counts).tolist(), strict=True)
            joined = bytearray().join([maps[file][start:stop] for file, start, stop in ranges])
            return np.frombuffer(joined, np.uint8)
        picked = np.empty(len(files), f"V{size}")
        for file, mapped in maps.items():
            own = np.flatnonzero(files == file)
            if len(own):
                from_any_byte = np.ndarray(len(mapped) - size + 1, picked.dtype, mapped, strides=1)
                picked[own] = from_any_byte[starts[own]]
        return picked.view(np.uint8)


def _scaled(runs: _Runs, factor: int) -> _Runs:
    return _Runs(runs.batches, runs.starts * factor, runs.counts * factor)


def _starts_of(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def _as_bitmap(bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits, bitorder="little")
