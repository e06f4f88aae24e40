"""One Parquet file: its footer, which is cached, and its row groups."""

import contextlib
import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raydl.core.tree import Path
from raydl.errors import DataError, RaydlError
from raydl.formats.blocks import Options
from raydl.formats.opening import codec_of, open_plain
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.index_cache import Index
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile


class Footer(NamedTuple):
    schema: pa.Schema
    rows: list[int]  # Of each row group.
    decoded_bytes: list[int]
    with_nulls: set[Path]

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
    """With `unpack`, a file that was compressed as a whole is held in memory."""

    def __init__(self, file: File, fetcher: Fetcher, options: Options, unpack: bool) -> None:
        self._file, self._fetcher = file, fetcher
        self._whole: bytes | None = None
        with _as_data_error(file, "its footer"):
            if unpack and codec_of(RangeFile(file, fetcher), file):
                self._whole = open_plain(file, fetcher).read(options.max_record_bytes + 1)
                options.check_size(file, "offset 0", len(self._whole))
                self._metadata = pq.read_metadata(pa.BufferReader(self._whole))
            else:
                self._metadata = _read_metadata(file, fetcher)
            self._groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
        self.rows = [group.num_rows for group in self._groups]

    def footer(self) -> Footer:
        with _as_data_error(self._file, "its footer"):
            parquet = self._open(RangeFile(self._file, self._fetcher))
            schema = parquet.schema_arrow
            with_nulls: set[Path] = {(f.name,) for f in schema if pa.types.is_null(f.type)}
            for leaf, path in enumerate(parquet.reader.column_paths):
                column = parquet.schema.column(leaf)
                is_whole = column.physical_type in ("INT32", "INT64", "BOOLEAN")
                if is_whole and column.max_definition_level:
                    counts = (group.column(leaf).statistics for group in self._groups)
                    if any(count is not None and count.null_count for count in counts):
                        with_nulls.add(tuple(path))
        sizes = [group.total_byte_size for group in self._groups]
        return Footer(schema, self.rows, sizes, with_nulls)

    def read(self, group: int, names: Collection[str]) -> pa.Table:
        """Those of the columns that the file has."""
        with _as_data_error(self._file, f"row group {group}"):
            stored = RangeFile(self._file, self._fetcher)
            reader = self._open(stored).reader
            leaves = [n for n, path in enumerate(reader.column_paths) if path[0] in names]
            if self._whole is None:
                stored.preload(_extent(self._groups[group].column(leaf)) for leaf in leaves)
            return reader.read_row_group(group, column_indices=leaves, use_threads=False)

    def _open(self, stored: RangeFile) -> pq.ParquetFile:
        return pq.ParquetFile(
            stored if self._whole is None else pa.BufferReader(self._whole),
            metadata=self._metadata,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def _extent(column: pq.ColumnChunkMetaData) -> tuple[int, int]:
    offsets = (column.dictionary_page_offset, column.data_page_offset)
    return min((offset for offset in offsets if offset), default=0), column.total_compressed_size


def _read_metadata(file: File, fetcher: Fetcher) -> pq.FileMetaData:
    """Just the footer's bytes are read; pyarrow's own way reads 64 kB of every file."""
    assert file.size is not None
    tail = fetcher.read_one(Span(file, file.size - 8, 8)) if file.size >= 12 else b""
    if not tail.endswith(b"PAR1"):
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


@contextlib.contextmanager
def _as_data_error(file: File, part: str) -> Iterator[None]:
    try:
        yield
    except (RaydlError, MemoryError):
        raise
    except Exception as error:  # Faults of the storage are raydl's own errors by now.
        raise DataError(f"{file} is damaged in {part}: {error}") from error
