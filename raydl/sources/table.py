from __future__ import annotations

import os
import string
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.core.columns import Columns, PerSample, Samples, as_rows
from raydl.core.failure import Failure
from raydl.core.schema import is_tensor
from raydl.errors import ArgumentError, ArgumentTypeError, DataError, describe
from raydl.formats import arrow
from raydl.sources.base import Source, column_holding, no_such_column
from raydl.storage.context import ReadContext
from raydl.storage.fetcher import Span
from raydl.storage.listing import File
from raydl.storage.stores import Locator


class Table(Source):
    """Rows in memory: an Arrow table, a data frame, or a dict of arrays.

    `files` adds fields that hold the bytes of a file, whose path is filled in from the row.

    Example:
        sources.Table(pandas.read_csv("labels.csv"), files={"image": "photos/{id}.jpg"})
    """

    def __init__(
        self, data: Any, files: Mapping[str, Any] | None = None, *, filesystem: Any = None
    ) -> None:
        self._table = as_arrow(data)
        self._with_nulls = arrow.null_paths(self._table)
        if not isinstance(files or {}, Mapping):
            raise ArgumentTypeError(f'files must be like {{"image": "{{id}}.jpg"}}, not {files!r}.')
        self._templates = {
            field: _Template(os.fspath(pattern), self._table.column_names, filesystem)
            for field, pattern in (files or {}).items()
        }

    def __len__(self) -> int:
        return self._table.num_rows

    def __repr__(self) -> str:
        names = dict.fromkeys([*self._table.column_names, *self._templates])
        return f"Table({len(self):,} rows of {arguments.listed(names, 6)})"

    def column(self, name: str) -> np.ndarray:
        if name in self._templates:
            return super().column(name)
        top = column_holding(name, self._table.column_names, *self._templates)
        return arrow.one_column(arrow.to_columns(self._table.select([top]), self._with_nulls), name)

    def _fingerprint(self) -> str:
        return f"Table(numbers #{arrow.digest_of_numbers(self._table)})"

    def _local_paths(self) -> list[str]:
        return [folder for each in self._templates.values() if (folder := each.local_folder())]

    def _file(self, index: int) -> str | None:
        files = [file for own in self._files(np.array([index])).values() for file in own if file]
        return ", ".join(map(str, files)) or None

    def _prepare(self, indices: np.ndarray, context: ReadContext) -> None:
        for files in self._files(indices).values():
            context.fetcher.start(Span(file) for file in files if file)

    def _read(self, indices: np.ndarray, keys: np.ndarray, context: ReadContext) -> Samples:
        columns = arrow.to_columns(self._table.take(indices), self._with_nulls)
        errors: dict[int, Exception] = {}
        for field, files in self._files(indices).items():
            found = iter(context.fetcher.read_each([Span(file) for file in files if file]))
            unnamed = DataError(f"the path of {field!r} is made from a null")
            contents = [next(found) if file else unnamed for file in files]
            errors |= {
                row: data for row, data in enumerate(contents) if isinstance(data, Exception)
            }
            columns = Columns({**columns.fields, field: PerSample(contents)}, len(columns))
        if not errors:
            return columns
        return [
            Failure(errors[n]) if n in errors else row for n, row in enumerate(as_rows(columns))
        ]

    def _files(self, indices: np.ndarray) -> dict[str, list[File | None]]:
        return {
            field: list(
                map(template.file, self._table.select(template.names).take(indices).to_pylist())
            )
            for field, template in self._templates.items()
        }


class _Template:
    """A path like "photos/{id:06d}.jpg". Relative ones start from today's working folder."""

    def __init__(self, pattern: str, existing: list[str], filesystem: Any) -> None:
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

    def file(self, row: dict[str, Any]) -> File | None:
        if any(value is None for value in row.values()):
            return None
        try:
            path = "".join(
                text + ("" if name is None else format(row[name], spec or ""))
                for text, name, spec, _ in self._parts
            )
        except ValueError as error:
            raise ArgumentError(f"Cannot make a path from {row}: {error}.") from None
        return File(*self._locate(path))


def as_arrow(data: Any) -> Any:
    try:
        if isinstance(data, Mapping):
            table = pa.table({name: _as_array(values) for name, values in data.items()})
        elif hasattr(data, "iloc"):  # pandas. An index without a name only numbers the rows.
            table = pa.Table.from_pandas(data, preserve_index=any(data.index.names))
        else:
            table = pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ArgumentError(
            "Table takes an Arrow table, a data frame or a dict of equally long arrays, and got "
            f"{type(data).__name__} ({describe(error)})."
        ) from None
    if len(set(table.column_names)) < table.num_columns:
        raise ArgumentError(f"Column names repeat: {arguments.listed(table.column_names, 40)}.")
    plain = pa.schema([field.with_type(arrow.plain_type(field.type)) for field in table.schema])
    return table.cast(plain).combine_chunks()


def _as_array(values: Any) -> Any:
    if isinstance(values, Mapping):
        return pa.StructArray.from_arrays(list(map(_as_array, values.values())), list(values))
    if isinstance(values, list) and values and (is_tensor(values[0]) or np.ndim(values[0]) > 1):
        arrays = [np.asarray(value) for value in values]
        if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].ndim:
            ends = np.cumsum([0, *map(len, arrays)])
            return pa.LargeListArray.from_arrays(ends, _as_array(np.concatenate(arrays)))
        values = np.stack(arrays)
    values = values.numpy(force=True) if is_tensor(values) else values
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    nested = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        nested = pa.FixedSizeListArray.from_arrays(nested, size)
    return nested
