"""`Parquet` reads rows by index, a whole row group at a time."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.data import origins
from raydl.data.chunked_tables import ChunkedTables
from raydl.data.named_files import FilesArgument, ReadColumns, with_files
from raydl.data.origins import Origin
from raydl.errors import DataError
from raydl.formats import refining
from raydl.formats.options import (
    MAX_ROW_GROUP_BYTES,
    ColumnsArgument,
    Fills,
    Options,
    column_types,
)
from raydl.formats.parquet.format import ROW_GROUP, ParquetFormat
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Fetcher, Span, parts_of
from raydl.storage.listing import File, Listing, Paths, list_files
from raydl.storage.names import format_of
from raydl.storage.splits import SplitArgument
from raydl.storage.threads import in_parallel


class Parquet(BuiltInSource):
    """The rows of Parquet files, with any Hive partitions as further columns.

    If Hugging Face wrote them with a `ClassLabel`, the source has its names as `classes`.

    Args:
        columns: Names, or a dict from name to Arrow type.
        split: A name such as "train", a list of names, or "all". Needed if there are several.
        files: Fields with the files that some columns name, as in `Table`. Those columns are read
            when the source is built, and stay in memory.
        fill_null: A dict from column to the value that its nulls become, inside lists too.
        filter: A pyarrow expression. The source holds only rows whose stored values pass it.
        max_row_group_bytes: A row group that decodes to more is an error, and is not read.

    Example:
        clicks = sources.Parquet("s3://bucket/clicks", columns=["features", "label"])
    """

    @reads()
    def __init__(
        self,
        paths: Paths,
        columns: ColumnsArgument = None,
        *,
        split: SplitArgument = None,
        files: FilesArgument = None,
        filesystem: object = None,
        fill_null: Fills | None = None,
        filter: pc.Expression | None = None,
        max_row_group_bytes: int = MAX_ROW_GROUP_BYTES,
    ) -> None:
        options = Options(
            column_types(columns),
            max_row_group_bytes=max_row_group_bytes,
            fill_null=fill_null,
            filter=filter,
        )
        listing = list_files(paths, filesystem, _is_parquet, split, options.may_filter_on)
        listing.require_ranges()

        def open_with(options: Options) -> ParquetData:
            return ParquetData(ParquetFormat(listing, options, is_indexed=True))

        data = open_with(options)
        super().__init__(with_files(data, files, path_columns(open_with, options), filesystem))
        if data.class_label:
            _, self.classes = data.class_label


def _is_parquet(file: File) -> bool:
    return format_of(file.path) == "parquet"


class ParquetData(ChunkedTables):
    """Its chunks are the row groups, with only the rows that pass the filter."""

    def __init__(self, format: ParquetFormat) -> None:
        files = format.files
        options = format.options
        if format.traits.conflict:
            raise DataError(format.traits.conflict)
        self.files = files
        self.class_label = format.class_label
        self._format = format
        self._is_remote = files.store.is_remote
        drops_rows = any(map(format.drops_rows, range(len(files))))
        self._groups = self._matching_groups() if drops_rows else format.groups
        if not len(self._groups):
            passing = "" if options.filter is None else f" that pass {options.filter}"
            raise DataError(f"There are no rows in {files}{passing}.")
        decoded_bytes = int(self._groups["decoded_bytes"].sum())
        self.traits = replace(self.traits, is_fixed_by_files=True, decoded_bytes=decoded_bytes)
        super().__init__(self._groups["rows"].tolist(), format.names, format.nulls)

    def __repr__(self) -> str:
        return f"Parquet({self.files}, {len(self):,} rows, {len(self._names)} columns)"

    def fingerprint(self) -> str:
        return f"Parquet({self.files.fingerprint()})"

    def content(self) -> str | None:
        chosen = self._format.options.filter
        return None if chosen is None else f"filter={chosen}"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return self._format.arrow_types()

    def listings(self) -> list[Listing]:
        return [self.files]

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        return parts_of(self.files, self._file_numbers(indices))

    def file_of(self, index: int) -> str:
        (number,) = self._file_numbers(np.array([index]))
        return str(self.files[number])

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        chunks = self._chunk_of(ids)
        rows = np.empty(len(ids), np.int64)
        for chunk in np.unique(chunks).tolist():
            own = chunks == chunk
            rows[own] = self._rows_in_file(chunk)[ids[own] - self._starts[chunk]]
        return origins.in_files(self.files, self._file_numbers(ids), rows)

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        stored = self._format.groups
        files = origins.files_named(self.files, wanted)
        sizes = np.bincount(stored["file"], stored["rows"], len(self.files)).astype(np.int64)
        rows = origins.rows_of(wanted, sizes[files])
        found = [origins.NO_IDS]
        for chunk in np.flatnonzero(np.isin(self._groups["file"], files)).tolist():
            own = rows[files == self._groups["file"][chunk]]
            span = self._span_in_file(chunk)
            if ((own >= span.start) & (own < span.stop)).any():
                is_wanted = np.isin(self._rows_in_file(chunk), own)
                found.append(self._starts[chunk] + np.flatnonzero(is_wanted))
        return np.concatenate(found)

    def _span_in_file(self, chunk: int) -> range:
        """Returns the stored rows of a chunk's row group."""
        stored = self._format.groups
        file, group, *_ = self._groups[chunk].tolist()
        sizes = stored["rows"][(stored["file"] == file) & (stored["number"] <= group)]
        return range(sizes[:-1].sum(), sizes.sum())

    def _rows_in_file(self, chunk: int) -> np.ndarray:
        """Returns those of them that pass the filter."""
        span = self._span_in_file(chunk)
        file, group, *_ = self._groups[chunk].tolist()
        if not self._format.drops_rows(file):
            return np.arange(span.start, span.stop)
        with contextlib.closing(Fetcher()) as fetcher:
            opened = self._format.open(self.files[file], fetcher)
            return span.start + self._format.matching(opened, file, group).astype(np.int64)

    def _file_numbers(self, indices: np.ndarray) -> np.ndarray:
        return self._groups["file"][self._chunk_of(indices)]

    def _load(self, chunk: int, names: list[str], context: ReadContext) -> pa.Table:
        file = int(self._groups["file"][chunk])
        group = int(self._groups["number"][chunk])
        opened = context.remembered(
            (self._token, file), lambda: self._format.open(self.files[file], context.fetcher)
        )
        return self._format.read(opened, file, group, names)

    def _matching_groups(self) -> np.ndarray:
        """A source must know its length, so the filter's columns are read now."""
        files = np.unique(self._format.groups["file"]).tolist()
        with contextlib.closing(Fetcher()) as fetcher:
            by_file = in_parallel(partial(self._matching_groups_of, fetcher), files, "Filtering")
        return np.array([group for groups in by_file for group in groups], ROW_GROUP)

    def _matching_groups_of(self, fetcher: Fetcher, file: int) -> list[tuple[int, ...]]:
        format = self._format
        groups = format.groups[format.groups["file"] == file].tolist()
        if not format.drops_rows(file):
            return list(groups)
        opened = format.open(self.files[file], fetcher)
        candidates = format.candidates(opened, file)
        matching: list[tuple[int, ...]] = []
        for _, group, rows, decoded_bytes in groups:
            if group in candidates and (count := format.count(opened, file, group)):
                matching.append((file, group, count, decoded_bytes * count // rows))
        return matching


def path_columns(open_with: Callable[[Options], ParquetData], options: Options) -> ReadColumns:
    """Reads the columns that `files=` makes paths of, which `columns=` need not list."""

    def read(names: list[str]) -> pa.Table:
        columns = {name: options.stated_types.get(name) for name in names}
        stored = open_with(replace(options, columns=columns, fill_null=None)).whole_columns(names)
        return refining.filled(stored, options)

    return read
