"""`Table` chooses between rows that are in memory already and those of text files."""

import copy
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.core.columns import Columns
from raydl.data import arrow, digests
from raydl.data.arrow import json_column
from raydl.data.base import IndexedData, column_holding, require_columns
from raydl.data.named_files import FilesArgument, with_files
from raydl.data.traits import Traits
from raydl.errors import ArgumentError
from raydl.formats.options import ColumnsArgument, Fills, Options, column_types
from raydl.formats.registry import open_format
from raydl.sources.base import BuiltInSource
from raydl.sources.other_formats import reads
from raydl.sources.table.text_rows import TEXT_FORMATS, TextRows
from raydl.storage.context import ReadContext
from raydl.storage.splits import SplitArgument

_MAX_BYTES = 4 << 30


class Table(BuiltInSource):
    """Rows in memory: an Arrow table, a data frame, a dict of arrays, or small text files.

    Paths of JSON, JSON Lines, CSV or text files are read at once, with the values that a `Stream`
    gives. `split`, `format`, `columns`, `fill_null` and `delimiter` are for those, as in `Stream`.

    Args:
        files: Adds fields that hold the bytes of a file, whose path is filled in from the row. A
            list of patterns, or a column of lists in one, gives a list of files. A null path is a
            bad sample, except in a table of chats, where a row that is only text gets `None`.
        max_bytes: Text files whose rows take more memory than this are an error.

    Example:
        sources.Table("labels.csv", files={"image": "photos/{id}.jpg"})
    """

    @reads("jsonl", "csv", "text")
    def __init__(
        self,
        data: object,
        files: FilesArgument = None,
        *,
        split: SplitArgument = None,
        format: str | None = None,
        columns: ColumnsArgument = None,
        filesystem: object = None,
        fill_null: Fills | None = None,
        delimiter: str | None = None,
        max_bytes: int = _MAX_BYTES,
    ) -> None:
        options = Options(column_types(columns), fill_null=fill_null, delimiter=delimiter)
        rows: TableData | TextRows
        if paths := _as_paths(data):
            opened = open_format(paths, filesystem, format, options, split, among=TEXT_FORMATS)
            rows = TextRows(opened, arguments.integer("max_bytes", max_bytes, 1))
        elif any(each is not None for each in (split, format, columns, fill_null, delimiter)):
            raise ArgumentError(
                "split, format, columns, fill_null and delimiter are for a Table of files. "
                "Prepare data that is in memory with its own library."
            )
        else:
            rows = TableData(arrow.as_arrow(data))
        super().__init__(with_files(rows, files, rows.whole_columns, filesystem))


def _as_paths(data: object) -> list[str | os.PathLike[str]] | None:
    given: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if all(isinstance(each, str | os.PathLike) for each in given):
        return given
    return None


class TableData(IndexedData):
    traits = Traits(is_fixed_by_files=True)

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self._nulls = arrow.Nulls(arrow.null_paths(table))

    def __len__(self) -> int:
        return self._table.num_rows

    def __repr__(self) -> str:
        return f"Table({len(self):,} rows of {arguments.listed(self._table.column_names, 6)})"

    def whole_columns(self, names: list[str]) -> pa.Table:
        return self._table.select(require_columns(names, self._table.column_names))

    def stored_column(self, name: str) -> np.ndarray:
        top = column_holding(name, self._table.column_names)
        return arrow.one_column(arrow.to_columns(self._table.select([top]), self._nulls), name)

    def fingerprint(self) -> str:
        return f"Table(numbers #{digests.digest_of_numbers(self._table)})"

    def content(self) -> str:
        return self._content(ignore_signatures=True)

    def former_contents(self) -> dict[str, str]:
        return {self._content(ignore_signatures=False): self.content()}

    def _content(self, ignore_signatures: bool) -> str:
        table = json_column.as_inferred(self._table)
        return f"rows #{digests.digest_of_values(table, ignore_signatures)}"

    def arrow_types(self) -> dict[str, pa.DataType]:
        return {field.name: field.type for field in self._table.schema}

    def for_windows(self, unwanted: Collection[str | int]) -> IndexedData:
        view = copy.copy(self)
        vars(view).update(_table=arrow.without(self._table, unwanted))
        return view

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        return arrow.take(self._table, indices, self._nulls, context.buffers_for_reads)
