"""Finds the record batches of an Arrow file or stream, with their rows and nulls.

pyarrow tells these only after it has fetched and decompressed a batch. So this reads the few
numbers from the messages' headers, which the format's `Message.fbs` and `File.fbs` define.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raydl.core.tree import Path
from raydl.errors import DataError, RaydlError
from raydl.formats.compression import compression_of
from raydl.formats.ipc.picking import Places, buffer_counts
from raydl.storage.access import Storage
from raydl.storage.index_cache import Index, open_for_scan
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

BATCH = np.dtype([(name, np.int64) for name in ("offset", "length", "rows")])
DICTIONARY = np.dtype([(name, np.int64) for name in ("offset", "length", "id", "is_delta")])
_FILE_MAGIC = b"ARROW1"
_CONTINUATION = -1
_DICTIONARY_BATCH = 2
_RECORD_BATCH = 3
_BLOCK = np.dtype([("offset", "<i8"), ("header", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_BUFFER = np.dtype([("offset", "<i8"), ("size", "<i8")])
_NODE = np.dtype([("length", "<i8"), ("nulls", "<i8")])


class Layout(NamedTuple):
    """What raydl keeps of one file."""

    schema: pa.Schema
    batches: np.ndarray
    dictionaries: np.ndarray  # Only those of a stream.
    schema_bytes: int  # The length of a stream's first message, or 0 for a file with a footer.
    with_nulls: set[Path]
    places: Places | None  # If single rows can be picked.

    @classmethod
    def of_index(cls, index: Index) -> Layout:
        return cls(
            pa.ipc.read_schema(pa.py_buffer(index["schema"])),
            index["batches"],
            index["dictionaries"],
            int(index["schema_bytes"]),
            set(map(tuple, json.loads(index["with_nulls"].item()))),
            Places(*map(index.__getitem__, Places._fields)) if "offsets" in index else None,
        )


def scan(file: File, storage: Storage) -> Index:
    stored = open_for_scan(file, storage.fetcher)
    start = stored.read(512)
    _refuse_other_formats(file, start)
    try:
        return _index(stored, file.size or 0, is_stream=not start.startswith(_FILE_MAGIC))
    except RaydlError:
        raise
    except (pa.ArrowException, struct.error, ValueError, OSError) as error:
        reason = "a header is damaged" if isinstance(error, struct.error) else error
        raise DataError(f"{file} is cut off, or is no Arrow file: {reason}.") from None


def _refuse_other_formats(file: File, start: bytes) -> None:
    if start.startswith(b"FEA1"):
        raise DataError(
            f"{file} is of Feather's version 1, which is not Arrow's format. Write it again with "
            "pyarrow.feather.write_feather."
        )
    if name := compression_of(start):
        raise DataError(f"{file} is compressed with {name} as a whole. Decompress it.")


def _index(stored: RangeFile, size: int, is_stream: bool) -> Index:
    stored.seek(0)
    if is_stream:
        first = _message_at(stored, 0, size)
        if first is None:
            raise ValueError("it has no schema")
        stored.seek(0)
        schema = pa.ipc.read_schema(pa.py_buffer(stored.read(first.length)))
        schema_bytes = first.length
        messages = _messages_in_stream(stored, first.length, size)
    else:
        schema = pa.ipc.open_file(stored).schema
        schema_bytes = 0
        messages = _messages_in_footer(stored, size)

    batches = []
    dictionaries = []
    null_flags = []
    buffers = []
    counts = buffer_counts(schema)
    for message in messages:
        offset, length, _, kind, header = message
        if kind == _DICTIONARY_BATCH:
            dictionaries.append((offset, length, header.number(0, "<q"), header.number(2, "?")))
        elif kind != _RECORD_BATCH:
            raise ValueError(f"at offset {offset} it has a message that holds no rows")
        else:
            batches.append((offset, length, header.number(0, "<q")))
            null_flags.append(header.records(1, _NODE)["nulls"] > 0)
            is_compressed = header.has(3)
            if counts and not is_compressed:
                buffers.append(_buffers_in(message, sum(counts)))
    has_nulls = np.array(null_flags, bool)
    with_nulls = set(_null_paths(schema, iter(np.ravel(has_nulls.any(axis=0)).tolist())))
    index = {
        "schema": np.frombuffer(schema.serialize(), np.uint8),
        "batches": np.array(batches, BATCH),
        "dictionaries": np.array(dictionaries, DICTIONARY),
        "schema_bytes": np.array(schema_bytes),
        "with_nulls": np.array(json.dumps(sorted(with_nulls))),
    }
    if buffers and len(buffers) == len(batches):
        found = np.stack(buffers)
        index |= Places(found["offset"], found["size"], has_nulls)._asdict()
    return index


def _buffers_in(message: _Message, count: int) -> np.ndarray:
    """Returns the offset in the file and the size of each buffer of a record batch."""
    buffers = message.header.records(2, _BUFFER).copy()
    room = message.offset + message.length - message.body - buffers["offset"]
    is_inside = (buffers["offset"] >= 0) & (buffers["size"] >= 0) & (buffers["size"] <= room)
    if len(buffers) != count or not is_inside.all():
        raise ValueError(f"the buffers of the message at offset {message.offset} do not fit it")
    buffers["offset"] += message.body
    return buffers


class _FlatTable:
    """A table of FlatBuffers, whose fields are known by their numbers."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._target(pointer)

    def has(self, field: int) -> bool:
        return self._place(field) is not None

    def number(self, field: int, code: str) -> int:
        place = self._place(field)
        return 0 if place is None else self._unpack(code, place)

    def table(self, field: int) -> _FlatTable:
        place = self._place(field)
        if place is None:
            raise ValueError("a message is empty")
        return _FlatTable(self._data, place)

    def records(self, field: int, dtype: np.dtype) -> np.ndarray:
        place = self._place(field)
        if place is None:
            return np.empty(0, dtype)
        start = self._target(place)
        return np.frombuffer(self._data, dtype, self._unpack("<I", start), start + 4)

    def _place(self, field: int) -> int | None:
        directory = self._start - self._unpack("<i", self._start)
        entry = 4 + 2 * field
        if entry >= self._unpack("<H", directory):
            return None
        offset = self._unpack("<H", directory + entry)
        return self._start + offset if offset else None

    def _target(self, pointer: int) -> int:
        return pointer + self._unpack("<I", pointer)

    def _unpack(self, code: str, place: int) -> int:
        return int(struct.unpack_from(code, self._data, place)[0])


class _Message(NamedTuple):
    offset: int
    length: int  # With its body.
    body: int  # Its offset.
    kind: int
    header: _FlatTable


def _message_at(stored: RangeFile, offset: int, size: int) -> _Message | None:
    """Returns `None` for the mark that ends a stream."""
    if not 0 <= offset <= size - 4:
        raise ValueError(f"it ends at offset {size}, without the mark that a writer closes it with")
    stored.seek(offset)
    (header_bytes,) = struct.unpack("<i", stored.read(4))
    if header_bytes == _CONTINUATION:  # Files from before 2019 lack it.
        (header_bytes,) = struct.unpack("<i", stored.read(4))
    if header_bytes == 0:
        return None
    if 0 < header_bytes <= size - stored.tell():
        message = _FlatTable(stored.read(header_bytes))
        body_bytes = message.number(3, "<q")
        if 0 <= body_bytes <= size - stored.tell():
            length = stored.tell() + body_bytes - offset
            return _Message(offset, length, stored.tell(), message.number(1, "B"), message.table(2))
    raise ValueError(f"the message at offset {offset} does not fit into its {size:,} bytes")


def _messages_in_stream(stored: RangeFile, offset: int, size: int) -> Iterator[_Message]:
    while message := _message_at(stored, offset, size):
        yield message
        offset += message.length
    if stored.tell() != size:
        raise ValueError(f"its stream ends at offset {stored.tell()}, but it has {size:,} bytes")


def _messages_in_footer(stored: RangeFile, size: int) -> Iterator[_Message]:
    footer_end = size - len(_FILE_MAGIC) - 4
    stored.seek(footer_end)
    (length,) = struct.unpack("<i", stored.read(4))
    stored.seek(footer_end - length)
    for offset in _FlatTable(stored.read(length)).records(3, _BLOCK)["offset"].tolist():
        message = _message_at(stored, offset, size)
        if message is None:
            raise ValueError(f"it has no record batch at offset {offset}")
        yield message


def _null_paths(
    fields: Iterable[pa.Field], flags: Iterator[bool], path: Path = (), is_null: bool = False
) -> Iterator[Path]:
    """Yields the fields that hold a null, given a flag for each field, depth first."""
    for field in fields:
        kind = getattr(field.type, "storage_type", field.type)
        own_path = (*path, field.name)
        has_nulls = next(flags, False) or is_null
        children = map(kind.field, range(kind.num_fields))
        inside = list(_null_paths(children, flags, own_path, has_nulls))
        if pa.types.is_struct(kind):
            yield from inside
        elif has_nulls:
            yield own_path
