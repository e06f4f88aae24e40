"""Reads one Parquet file: its footer, which is cached, and its row groups."""

import json
from collections import deque
from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raydl.core.tree import Path
from raydl.data import arrow
from raydl.errors import DataError
from raydl.formats.compression import refuse_if_compressed
from raydl.formats.damage import as_data_error
from raydl.formats.opening import codec_of, open_plain
from raydl.formats.options import Options
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.index_cache import Index
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_FOOTERS_KEPT = 4
_LATEST_FOOTERS: WeakKeyDictionary[Fetcher, deque[tuple[File, pq.FileMetaData]]] = (
    WeakKeyDictionary()
)


class Footer(NamedTuple):
    """What raydl keeps of a file's footer."""

    schema: pa.Schema
    rows: list[int]  # Of each row group.
    decoded_bytes: list[int]
    with_nulls: set[Path]  # The integers and bools that hold a null, and so become floats.

    def to_index(self) -> Index:
        return {
            "schema": np.frombuffer(self.schema.serialize(), np.uint8),
            "rows": np.array(self.rows, np.int64),
            "decoded_bytes": np.array(self.decoded_bytes, np.int64),
            "with_nulls": np.array(json.dumps(sorted(self.with_nulls))),
        }

    @classmethod
    def of_index(cls, index: Index) -> "Footer":
        return cls(
            pa.ipc.read_schema(pa.py_buffer(index["schema"])),
            index["rows"].tolist(),
            index["decoded_bytes"].tolist(),
            set(map(tuple, json.loads(index["with_nulls"].item()))),
        )


class ParquetFile:
    """With `unpack`, a file is held in memory if it is compressed as a whole, or has no ranges."""

    def __init__(self, file: File, fetcher: Fetcher, options: Options, unpack: bool) -> None:
        self._file = file
        self._fetcher = fetcher
        self._options = options
        self._whole: bytes | None = None
        with as_data_error(file, "its footer"):
            has_ranges = file.store.has_ranges(file.path)
            if unpack and (not has_ranges or codec_of(RangeFile(file, fetcher), file)):
                self._whole = open_plain(file, fetcher).read(options.max_record_bytes + 1)
                options.check_size(file, "offset 0", len(self._whole))
                self._metadata = pq.read_metadata(pa.BufferReader(self._whole))
            else:
                self._metadata = _metadata_of(file, fetcher)
            self._groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
        self.rows = [group.num_rows for group in self._groups]

    def footer(self) -> Footer:
        with as_data_error(self._file, "its footer"):
            parquet = self._open(RangeFile(self._file, self._fetcher))
            schema = parquet.schema_arrow
            with_nulls: set[Path] = {(f.name,) for f in schema if pa.types.is_null(f.type)}
            for leaf, path in enumerate(parquet.reader.column_paths):
                column = parquet.schema.column(leaf)
                is_whole = column.physical_type in ("INT32", "INT64", "BOOLEAN")
                if is_whole and column.max_definition_level and self._has_nulls(leaf):
                    with_nulls.add(tuple(path))
        sizes = [group.total_byte_size for group in self._groups]
        return Footer(schema, self.rows, sizes, with_nulls)

    def read(self, group: int, names: Collection[str]) -> pa.Table:
        """Reads those of the columns that the file has."""
        with as_data_error(self._file, f"row group {group}"):
            stored = RangeFile(self._file, self._fetcher)
            reader = self._open(stored).reader
            leaves = [n for n, path in enumerate(reader.column_paths) if path[0] in names]
            chunks = list(map(self._groups[group].column, leaves))
            self._check_size(group, sum(map(_least_decoded_bytes, chunks)))
            if self._whole is None:
                stored.preload(map(_extent, chunks))
            # Strings that repeat are read as a dictionary first, which shows what they will take.
            if coded := [c.path_in_schema for c in chunks if self._may_swell(c)]:
                reader = self._open(stored, coded).reader
            table = reader.read_row_group(group, column_indices=leaves, use_threads=False)
            arrow.refuse_pickles(table.schema)
            if coded:
                self._check_size(group, sum(map(_decoded_bytes, table.columns)))
            return table

    def groups_that_may_match(self, schema: pa.Schema, known: pc.Expression) -> set[int]:
        """Judges by the file's statistics and what is `known` of its partitions."""
        import pyarrow.dataset

        source = self._source(RangeFile(self._file, self._fetcher))
        try:
            fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(source, None, known)
            return {group.id for group in fragment.subset(self._options.filter, schema).row_groups}
        except (pa.ArrowException, TypeError):  # Reading them says what is wrong, if anything is.
            return set(range(len(self.rows)))

    def _has_nulls(self, leaf: int) -> bool:
        statistics = (group.column(leaf).statistics for group in self._groups)
        return any(each is not None and each.null_count for each in statistics)

    def _may_swell(self, chunk: pq.ColumnChunkMetaData) -> bool:
        """Tells whether a column of repeated strings could decode to more than the limit."""
        if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
            return False
        size = chunk.total_uncompressed_size
        count = chunk.num_values
        entries = chunk.data_page_offset - chunk.dictionary_page_offset
        is_mostly_codes = chunk.total_compressed_size - entries < 4 * count
        is_flat = chunk.path_in_schema in self._metadata.schema.names
        return is_flat and is_mostly_codes and size * count > self._options.max_row_group_bytes

    def _check_size(self, group: int, size: int) -> None:
        if size > self._options.max_row_group_bytes:
            raise DataError(
                f"{self._file}: row group {group} decodes to at least {size:,} bytes, more than "
                f"max_row_group_bytes={self._options.max_row_group_bytes:,}. Read fewer columns, "
                "write smaller row groups, or raise that limit."
            )

    def _source(self, stored: RangeFile) -> RangeFile | pa.BufferReader:
        return stored if self._whole is None else pa.BufferReader(self._whole)

    def _open(self, stored: RangeFile, as_dictionaries: list[str] | None = None) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._source(stored),
            metadata=self._metadata,
            read_dictionary=as_dictionaries,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def _least_decoded_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    width = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}.get(chunk.physical_type, 8)
    return max(chunk.total_uncompressed_size, width * chunk.num_values)


def _decoded_bytes(column: pa.ChunkedArray) -> int:
    kind = column.type
    if not pa.types.is_dictionary(kind) or pa.types.is_primitive(kind.value_type):
        return column.nbytes
    sizes = (pc.binary_length(part.dictionary).take(part.indices) for part in column.chunks)
    return sum(pc.sum(each).as_py() or 0 for each in sizes)


def _extent(column: pq.ColumnChunkMetaData) -> tuple[int, int]:
    offsets = (column.dictionary_page_offset, column.data_page_offset)
    return min((offset for offset in offsets if offset), default=0), column.total_compressed_size


def _metadata_of(file: File, fetcher: Fetcher) -> pq.FileMetaData:
    """A reader may have many stretches of one file, and reads its footer once for all."""
    latest = _LATEST_FOOTERS.setdefault(fetcher, deque(maxlen=_FOOTERS_KEPT))
    for known, metadata in latest.copy():
        if known == file:
            return metadata
    metadata = _read_metadata(file, fetcher)
    latest.append((file, metadata))
    return metadata


def _read_metadata(file: File, fetcher: Fetcher) -> pq.FileMetaData:
    """Reads just the footer's bytes. pyarrow's own way would read 64 kB of every file."""
    assert file.size is not None
    tail = fetcher.read_one(Span(file, file.size - 8, 8)) if file.size >= 12 else b""
    if not tail.endswith(b"PAR1"):
        refuse_if_compressed(file, fetcher.read_one(Span(file, 0, min(file.size, 8))))
        raise DataError(
            f"{file} is cut off, or is no Parquet file: it has no footer at offset {file.size}."
        )
    length = int.from_bytes(tail[:4], "little") + 8
    if length > file.size:
        raise DataError(
            f"{file} is damaged: at offset {file.size - 8} it claims a footer of {length} bytes, "
            f"but it holds only {file.size}."
        )
    return pq.read_metadata(
        pa.BufferReader(fetcher.read_one(Span(file, file.size - length, length)))
    )
