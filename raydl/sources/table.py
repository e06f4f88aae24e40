"""An Arrow table in memory, whose rows may name files."""

import os
import string
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.core.columns import Columns, PerSample
from raydl.core.failure import Failure
from raydl.data import arrow, digests
from raydl.data.arrow import json_column
from raydl.data.base import IndexedData, column_holding, no_such_column
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, ArgumentTypeError, DataError
from raydl.sources.base import BuiltInSource
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import File
from raydl.storage.stores import Locator


class Table(BuiltInSource):
    """Rows in memory: an Arrow table, a data frame, or a dict of arrays.

    `files` adds fields that hold the bytes of a file, whose path is filled in from the row.

    Example:
        sources.Table(pandas.read_csv("labels.csv"), files={"image": "photos/{id}.jpg"})
    """

    def __init__(
        self,
        data: object,
        files: Mapping[str, str | os.PathLike[str]] | None = None,
        *,
        filesystem: object = None,
    ) -> None:
        if not isinstance(files or {}, Mapping):
            raise ArgumentTypeError(f'files must be like {{"image": "{{id}}.jpg"}}, not {files!r}.')
        patterns = {field: os.fspath(pattern) for field, pattern in (files or {}).items()}
        super().__init__(TableData(arrow.as_arrow(data), patterns, filesystem))


class TableData(IndexedData):
    traits = Traits(is_fixed_by_files=True)

    def __init__(self, table: pa.Table, patterns: dict[str, str], filesystem: object) -> None:
        self._table = table
        self._nulls = arrow.Nulls(arrow.null_paths(table))
        self._templates = {
            field: _Template(pattern, table.column_names, filesystem)
            for field, pattern in patterns.items()
        }

    def __len__(self) -> int:
        return self._table.num_rows

    def __repr__(self) -> str:
        names = dict.fromkeys([*self._table.column_names, *self._templates])
        return f"Table({len(self):,} rows of {arguments.listed(names, 6)})"

    def stored_column(self, name: str) -> np.ndarray | None:
        if name in self._templates:
            return None
        top = column_holding(name, self._table.column_names, *self._templates)
        return arrow.one_column(arrow.to_columns(self._table.select([top]), self._nulls), name)

    def fingerprint(self) -> str:
        return f"Table(numbers #{digests.digest_of_numbers(self._table)})"

    def content(self) -> str:
        return f"rows #{digests.digest_of_values(json_column.as_inferred(self._table))}"

    def arrow_types(self) -> dict[str, pa.DataType]:
        stored = self._table.schema
        return {field.name: field.type for field in stored if field.name not in self._templates}

    def local_paths(self) -> list[str]:
        return [folder for each in self._templates.values() if (folder := each.local_folder())]

    def file_of(self, index: int) -> str | None:
        files = [file for own in self._files(np.array([index])).values() for file in own if file]
        return ", ".join(map(str, files)) or None

    def files_of(self, indices: np.ndarray) -> list[list[Span]]:
        fields = self._files(indices).values()
        return [[Span(file) for own in fields if (file := own[n])] for n in range(len(indices))]

    def prefetch(self, indices: np.ndarray, context: ReadContext) -> None:
        for field, files in self._files(indices).items():
            if field not in context.lazy_fields:
                context.fetcher.start(Span(file) for file in files if file)

    def read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Columns:
        columns = arrow.take(self._table, indices, self._nulls, context.buffers_for_reads)
        errors: dict[int, Exception] = {}
        for field, files in self._files(indices).items():
            found = iter(context.files(field, [Span(file) for file in files if file]))
            unnamed = DataError(f"the path of {field!r} is empty, or made from a null")
            contents = [next(found) if file else unnamed for file in files]
            errors |= {
                row: data for row, data in enumerate(contents) if isinstance(data, Exception)
            }
            columns = Columns({**columns.fields, field: PerSample(contents)}, len(columns))
        if not errors:
            return columns
        return Columns.of_rows(
            [Failure(errors[n]) if n in errors else row for n, row in enumerate(columns.rows())]
        )

    def _files(self, indices: np.ndarray) -> dict[str, list[File | None]]:
        return {
            field: list(
                map(template.file, self._table.select(template.names).take(indices).to_pylist())
            )
            for field, template in self._templates.items()
        }


class _Template:
    """A path like "photos/{id:06d}.jpg". Relative ones start from today's working folder."""

    def __init__(self, pattern: str, existing: list[str], filesystem: object) -> None:
        try:
            self._parts = list(string.Formatter().parse(pattern))
        except ValueError as error:
            raise ArgumentError(f"Cannot fill in {pattern!r}: {error}.") from None
        self.names = list(dict.fromkeys(name for _, name, *_ in self._parts if name is not None))
        if not self.names:
            raise ArgumentError(f'{pattern!r} names no column. Write it like "photos/{{id}}.jpg".')
        for name in self.names:
            if name not in existing:
                raise no_such_column(name, existing)
        self._locate = Locator(filesystem)

    def local_folder(self) -> str | None:
        """The folder before the first column's name."""
        folder = os.path.dirname(self._parts[0][0])
        if not folder or "://" in self._parts[0][0]:
            return None
        store, path = self._locate(folder)
        return None if store.is_remote else path

    def file(self, row: dict[str, object]) -> File | None:
        if any(value is None for value in row.values()):
            return None
        try:
            path = "".join(
                text + ("" if name is None else format(row[name], spec or ""))
                for text, name, spec, _ in self._parts
            )
        except ValueError as error:
            raise ArgumentError(f"Cannot make a path from {row}: {error}.") from None
        return File(*self._locate(path)) if path and "\0" not in path else None
