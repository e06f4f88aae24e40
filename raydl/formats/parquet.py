"""Parquet files: footers, row groups and Hive's folder names."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from raydl.core import arguments
from raydl.core.tree import Path
from raydl.errors import ArgumentError, DataError, RaydlError
from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File
from raydl.storage.range_file import RangeFile

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Footer(NamedTuple):
    schema: Any
    rows: list[int]  # Of each row group.
    decoded_bytes: int
    with_nulls: set[Path]


def read_row_group(
    file: File, metadata: Any, group: int, names: list[str], fetcher: Fetcher
) -> Any:
    stored = RangeFile(file, fetcher)
    parquet = pq.ParquetFile(
        stored, metadata=metadata, pre_buffer=False, page_checksum_verification=True
    )
    leaves = [n for n, path in enumerate(parquet.reader.column_paths) if path[0] in names]
    stored.preload(_extent(metadata.row_group(group).column(leaf)) for leaf in leaves)
    return parquet.reader.read_row_group(group, column_indices=leaves, use_threads=False)


def _extent(column: Any) -> tuple[int, int]:
    offsets = (column.dictionary_page_offset, column.data_page_offset)
    return min((offset for offset in offsets if offset), default=0), column.total_compressed_size


def read_metadata(file: File, fetcher: Fetcher) -> Any:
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


def read_footer(file: File, fetcher: Fetcher) -> Footer:
    if not file.size and file.store.stat(file.path):
        return Footer(None, [], 0, set())
    with as_data_error(file, "its footer"):
        parquet = pq.ParquetFile(RangeFile(file, fetcher), metadata=read_metadata(file, fetcher))
        schema, metadata = parquet.schema_arrow, parquet.metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        with_nulls: set[Path] = {(field.name,) for field in schema if pa.types.is_null(field.type)}
        for leaf, path in enumerate(parquet.reader.column_paths):
            column = parquet.schema.column(leaf)
            if (
                column.physical_type in ("INT32", "INT64", "BOOLEAN")
                and column.max_definition_level
            ):
                counts = (group.column(leaf).statistics for group in groups)
                if any(count is not None and count.null_count for count in counts):
                    with_nulls.add(tuple(path))
    decoded_bytes = sum(group.total_byte_size for group in groups)
    return Footer(schema, [group.num_rows for group in groups], decoded_bytes, with_nulls)


@contextlib.contextmanager
def as_data_error(file: File, part: str) -> Iterator[None]:
    try:
        yield
    except (RaydlError, MemoryError):
        raise
    except Exception as error:  # Faults of the storage are raydl's own errors by now.
        raise DataError(f"{file} is damaged in {part}: {error}") from error


def hive_partitions(folders: list[str]) -> dict[str, Any]:
    """From folders like `year=2024/city=Oslo`, each key's value for each file."""
    pairs = [
        dict(part.split("=", 1) for part in each.split("/") if "=" in part) for each in folders
    ]
    columns = {}
    for name in dict.fromkeys(name for own in pairs for name in own):
        texts = [own.get(name, "__HIVE_DEFAULT_PARTITION__") for own in pairs]
        values = pa.array(
            [None if t == "__HIVE_DEFAULT_PARTITION__" else unquote(t) for t in texts]
        )
        with contextlib.suppress(pa.ArrowInvalid):
            values = values.cast(pa.int64())
        columns[unquote(name)] = values
    return columns


def choose_columns(columns: Any, existing: list[str], place: str) -> list[str]:
    if columns is None:
        return [name for name in existing if not _PANDAS_INDEX.fullmatch(name)]
    names = list(dict.fromkeys(arguments.names("columns", columns)))
    if not names:
        raise ArgumentError("columns is empty. Leave it out to read them all.")
    if missing := [name for name in names if name not in existing]:
        raise DataError(
            f"There is no column {arguments.listed(missing)} in {place}. "
            f"The columns are {arguments.listed(existing, 40)}."
        )
    return names
