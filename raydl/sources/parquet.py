"""`Parquet` reads rows by index, a whole row group at a time."""

import contextlib
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.data.chunked_tables import ChunkedTables
from raydl.errors import DataError
from raydl.formats.options import (
    MAX_ROW_GROUP_BYTES,
    ColumnsArgument,
    Fills,
    Options,
    column_types,
)
from raydl.formats.parquet.format import ROW_GROUP, ParquetFormat
from raydl.sources.base import BuiltInSource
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
        fill_null: A dict from column to the value that its nulls become, inside lists too.
        filter: A pyarrow expression. The source holds only rows whose stored values pass it.
        max_row_group_bytes: A row group that decodes to more is an error, and is not read.

    Example:
        clicks = sources.Parquet("s3://bucket/clicks", columns=["features", "label"])
    """

    def __init__(
        self,
        paths: Paths,
        columns: ColumnsArgument = None,
        *,
        split: SplitArgument = None,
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
        files = list_files(paths, filesystem, _is_parquet, split, options.may_filter_on)
        data = ParquetData(files, options)
        super().__init__(data)
        if data.class_label:
            _, self.classes = data.class_label


def _is_parquet(file: File) -> bool:
    return format_of(file.path) == "parquet"


class ParquetData(ChunkedTables):
    """Its chunks are the row groups, with only the rows that pass the filter."""

    def __init__(self, files: Listing, options: Options) -> None:
        files.require_ranges()
        format = ParquetFormat(files, options, is_indexed=True)
        if format.traits.conflict:
            raise DataError(format.traits.conflict)
        self.files = format.files
        self.class_label = format.class_label
        self._format = format
        self._is_remote = files.store.is_remote
        self._groups = format.groups if options.filter is None else self._matching_groups()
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
        opened = format.open(self.files[file], fetcher)
        candidates = format.candidates(opened, file)
        matching: list[tuple[int, ...]] = []
        for _, group, rows, decoded_bytes in format.groups[format.groups["file"] == file].tolist():
            if group in candidates and (count := format.count(opened, file, group)):
                matching.append((file, group, count, decoded_bytes * count // rows))
        return matching
