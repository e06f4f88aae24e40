"""Converts Python values, arrays and data frames to Arrow tables, and changes no value."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydl.core import arguments
from raydl.core.columns import names_in
from raydl.core.schema import is_tensor
from raydl.data.arrow import json_column, types
from raydl.errors import ArgumentError, RaydlError, describe

if TYPE_CHECKING:
    import pandas as pd

_REFUSALS = (pa.ArrowException, ArithmeticError, TypeError, ValueError)

Fits = Callable[[Sequence[object]], bool]  # Whether an ordinary Arrow type may hold these values.


def as_arrow(data: object) -> pa.Table:
    """Converts the data of a `Table`. There, a column of dicts is a column for each key."""
    try:
        if isinstance(data, Mapping):
            return table_of(data, json_column.lists_have_one_type)
        if hasattr(data, "iloc"):
            return _plain_table(_from_pandas(data))
        return _plain_table(pa.table(data))
    except RaydlError:
        raise
    except _REFUSALS as error:
        raise ArgumentError(
            "Table takes an Arrow table, a data frame or a dict of equally long arrays, and got "
            f"{type(data).__name__} ({describe(error)})."
        ) from None


def table_of(columns: Mapping[str, object], fits: Fits = json_column.have_one_type) -> pa.Table:
    """Makes a table of arrays, or of lists of Python values."""
    arrays = {name: _exact_array(name, values, fits) for name, values in columns.items()}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ArgumentError(f"A table needs equally long columns, but their lengths are {lengths}.")
    return _plain_table(pa.table(arrays))


def transposed(
    rows: Collection[Any], wanted: Callable[[str], bool] = lambda _: True
) -> dict[str, list[object]]:
    """Turns dict rows into columns, with a null where a row lacks a field."""
    return {name: [row.get(name) for row in rows] for name in names_in(rows) if wanted(name)}


def _plain_table(table: pa.Table) -> pa.Table:
    """Checks the columns, and gives each a plain type and a single chunk."""
    if len(set(table.column_names)) < table.num_columns:
        raise ArgumentError(f"Column names repeat: {arguments.listed(table.column_names, 40)}.")
    types.refuse_pickles(table.schema)
    fields = [field.with_type(types.plain_type(field.type)) for field in table.schema]
    columns = [types.cast(table[field.name], field.type) for field in fields]
    return pa.table(columns, schema=pa.schema(fields)).combine_chunks()


def _from_pandas(frame: "pd.DataFrame") -> pa.Table:
    """Converts as Arrow does, except that the columns which it would change become JSON."""
    uneven = {}
    for place, (name, series) in enumerate(frame.items()):
        if series.dtype == object:
            values = series.where(series.notna(), None).tolist()
            if not json_column.lists_have_one_type(values):
                uneven[place] = _as_json(str(name), values)
    if uneven:
        frame = frame.copy()
        for place in uneven:
            frame.isetitem(place, None)
    # An index without a name only numbers the rows.
    table = pa.Table.from_pandas(frame, preserve_index=any(frame.index.names))
    for place, array in uneven.items():
        table = table.set_column(place, table.column_names[place], array)
    return table


def _exact_array(name: str, values: Any, fits: Fits) -> pa.Array:
    """Converts a column. Python values that Arrow would refuse or change become JSON."""
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    is_python = isinstance(values, list | tuple) or is_objects
    try:
        array = _as_array(values)
    except _REFUSALS as error:
        if is_python:
            return _as_json(name, values)
        raise ArgumentError(f"Column {name!r} is no array: {describe(error)}.") from None
    if not is_python or _is_surely_exact(array.type) or fits(values):
        return array
    return _as_json(name, values)


def _as_json(name: str, values: Sequence[object]) -> pa.Array:
    with contextlib.suppress(TypeError, ValueError):
        return json_column.encode(values)
    raise ArgumentError(
        f"No Arrow type holds the values of {name!r} unchanged, and they are not JSON. Give them "
        "the same keys and types in all rows, or go row by row: with sources.Function in place "
        "of a Table, or a preprocess function without sources.batched."
    )


def _is_surely_exact(kind: pa.DataType) -> bool:
    """Arrow makes integers only of integers, which spares a look at every token."""
    while types.is_list(kind):
        kind = kind.value_type
    return pa.types.is_integer(kind) or pa.types.is_string(kind)


def array_of(values: object) -> pa.Array:
    """Converts as `pa.array` does, and also takes integers that only uint64 holds."""
    try:
        return pa.array(values)
    except OverflowError:
        return pa.array(values, _unsigned(pa.infer_type(values)))


def _unsigned(kind: pa.DataType) -> pa.DataType:
    if types.is_list(kind):
        return pa.list_(_unsigned(kind.value_type))
    return pa.uint64() if kind == pa.int64() else kind


def _has_axes(value: Any) -> bool:
    """Tells whether a row's value is a tensor, or an array that Arrow cannot take as a list.

    Lists of lists are left to Arrow, which keeps their nulls, bools and uneven lengths.
    """
    if isinstance(value, list | tuple):
        holds_arrays = bool(value) and (is_tensor(value[0]) or isinstance(value[0], np.ndarray))
        return holds_arrays and len(set(map(np.shape, value))) == 1
    return is_tensor(value) or np.ndim(value) > 1


def _as_array(values: Any) -> pa.Array:
    """Converts a column. Each axis after the first becomes a level of lists."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, Mapping):
        children = [_as_array(child) for child in values.values()]
        return pa.StructArray.from_arrays(children, list(values))
    if isinstance(values, list) and values and _has_axes(values[0]):
        arrays = [np.asarray(value) for value in values]
        if len({array.shape[1:] for array in arrays}) == 1 and arrays[0].ndim:
            offsets = np.cumsum([0, *map(len, arrays)])
            return pa.LargeListArray.from_arrays(offsets, _as_array(np.concatenate(arrays)))
        values = np.stack(arrays)
    if is_tensor(values):
        values = values.numpy(force=True)
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        return array_of(values)
    nested = pa.array(values.ravel())
    for size in reversed(values.shape[1:]):
        nested = pa.FixedSizeListArray.from_arrays(nested, size)
    return nested
