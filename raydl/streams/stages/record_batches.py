"""Takes a block into a `batched` function and out again, with no Python value changed."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.core.columns import Columns, Jagged, PerSample, Row, rows_of
from raydl.data import arrow
from raydl.data.arrow.json_column import JSON
from raydl.errors import ArgumentError, ArgumentTypeError, RaydlError, describe
from raydl.streams.stages.base import Values


class RecordBatches:
    """Converts one block, and remembers which Arrow types it has made of Python values."""

    def __init__(self) -> None:
        self._python_types: list[pa.DataType] = []

    def call(
        self, function: Callable[[pa.RecordBatch], object], table: pa.Table
    ) -> pa.Table | list[Row] | Iterator[object]:
        """Returns the function's rows, or its generator."""
        try:
            result = function(table.combine_chunks().to_batches()[0])
        except (pa.ArrowException, AttributeError, TypeError) as error:
            ragged = [field.name for field in table.schema if field.type == JSON]
            if not ragged or isinstance(error, RaydlError):
                raise
            raise ArgumentError(
                f"{function!r} failed with {describe(error)[:300]}. The values of "
                f"{arguments.listed(ragged)} differ in their keys or types from row to row, so "
                "Arrow cannot compute on them. Read them with to_pylist(), select rows with "
                "filter=, state a type in columns=, or use a function of one row, without "
                "sources.batched."
            ) from error
        if result is None:
            return []
        if isinstance(result, Iterator):
            return result
        if isinstance(result, Mapping):
            return self._from_python(result)
        if isinstance(result, pa.RecordBatch):
            return pa.Table.from_batches([result])
        if not isinstance(result, pa.Table):
            raise ArgumentTypeError(
                f"{function!r} must return an Arrow batch or a dict, or yield rows, but it "
                f"returned a {type(result).__name__}."
            )
        return result

    def for_later(self, rows: Values, nulls: arrow.Nulls) -> Values:
        """Returns the rows in a form that does not depend on what this object remembers."""
        if isinstance(rows, pa.Table) and self._python_types:
            return self.to_columns(rows, nulls)
        return rows

    def to_columns(self, rows: Values, nulls: arrow.Nulls) -> Columns:
        """Columns that were made of Python records or nulls turn back into those."""
        if isinstance(rows, Columns):
            return rows
        if isinstance(rows, list):
            return Columns.of_rows(rows)
        if not self._python_types:
            return arrow.to_columns(rows, nulls)
        restored = {
            name: PerSample(column.to_pylist())
            for name, column in zip(rows.column_names, rows.columns, strict=True)
            if column.type in self._python_types and _has_records_or_nulls(column)
        }
        others = arrow.to_columns(rows.drop_columns(list(restored)), nulls).fields
        fields = others | restored
        return Columns({name: fields[name] for name in rows.column_names}, rows.num_rows)

    def as_table(self, rows: Values, function: object) -> pa.Table:
        if isinstance(rows, pa.Table):
            return rows
        if isinstance(rows, Columns):
            if isinstance(rows.fields, dict):
                fields = rows.fields.items()
                return self._from_python(
                    {name: _for_arrow(each, len(rows)) for name, each in fields}
                )
            rows = rows.rows()
        if not all(isinstance(row, dict) for row in rows):
            raise ArgumentTypeError(
                f"{function!r} takes named columns, but the rows are tuples. Put a function "
                "before it that makes a dict of each."
            )
        return self._from_python(arrow.transposed(rows))

    def _from_python(self, columns: Mapping[str, Any]) -> pa.Table:
        table = arrow.table_of(columns)
        for name, values in columns.items():
            if isinstance(values, list) and _are_plain(values):
                self._python_types.append(table[name].type)
        return table


def _for_arrow(column: Any, length: int) -> object:
    """Returns one column in a form that `table_of` takes."""
    if isinstance(column, np.ndarray):
        return column
    if isinstance(column, Jagged) and column.values.ndim == 1:
        return pa.LargeListArray.from_arrays(column.offsets, column.values)
    return rows_of(column, length)


def _are_plain(values: list[Any]) -> bool:
    """Tells whether `to_pylist` gives these values back. Of arrays it would make lists."""
    first = next((value for value in values if value is not None), None)
    return _is_plain(first)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list):
        return all(map(_is_plain, value[:1]))
    return isinstance(value, str | bytes | int | float | None)


def _has_records_or_nulls(column: pa.ChunkedArray) -> bool:
    values = column.combine_chunks()
    if pa.types.is_primitive(values.type):  # There a null is NaN, as in any table.
        return False
    while arrow.is_list(values.type) and not values.null_count:
        values = values.flatten()
    return bool(values.null_count) or pa.types.is_struct(values.type)
