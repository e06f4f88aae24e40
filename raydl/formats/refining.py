"""Applies `filter`, `fill_null` and `columns`, in that order, to tables and to rows alike."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydl.core import arguments, tree
from raydl.core.columns import Row
from raydl.core.tree import Path
from raydl.data import arrow
from raydl.errors import ArgumentError, DataError, describe
from raydl.formats.options import ColumnTypes, Options

_ROW = "raydl row number"


def matching(rows: pa.Table | list[Row], options: Options) -> np.ndarray:
    """Returns the places of the rows that pass the filter. Bad rows pass, to be reported."""
    bad = []
    if isinstance(rows, list):
        good = {place: row for place, row in enumerate(rows) if isinstance(row, dict)}
        bad = [place for place in range(len(rows)) if place not in good]
        if not good:
            return np.array(bad, np.int64)
        columns = arrow.transposed(good.values(), options.may_filter_on)
        table = arrow.as_arrow({**columns, _ROW: list(good)})
    else:
        needed = {name: rows[name] for name in rows.column_names if options.may_filter_on(name)}
        table = pa.table({**needed, _ROW: np.arange(len(rows))})
    try:
        kept = table.filter(options.filter)[_ROW].to_numpy()
    except (pa.ArrowException, TypeError) as error:
        reason = str(error).partition(" in ")[0].partition("\n")[0]
        raise ArgumentError(f"filter={options.filter} does not fit the columns: {reason}") from None
    return np.sort(np.append(kept, bad) if bad else kept, kind="stable")  # Quick if it is sorted.


def refine_table(table: pa.Table, options: Options) -> pa.Table:
    if options.columns is None and not options.fill_null and arrow.is_numeric(table.schema):
        return table
    arrow.refuse_pickles(table.schema)
    for path, value in (options.fill_null or {}).items():
        name, inside = _column_of(path, table.column_names)
        if name is None:
            raise unknown_fill(path, table.column_names)
        try:
            filled = _filled_array(table[name].combine_chunks(), inside, value)
        except (pa.ArrowException, ArithmeticError, KeyError, TypeError) as error:
            raise ArgumentError(
                f"fill_null[{path!r}]={value!r} does not fit {table[name].type}: {describe(error)}"
            ) from None
        table = table.set_column(table.column_names.index(name), name, filled)
    if options.columns is None and all(map(pa.types.is_primitive, table.schema.types)):
        return table
    return _typed(table, options.columns or dict.fromkeys(table.column_names))


def filled(table: pa.Table, options: Options) -> pa.Table:
    """Applies those entries of `fill_null` that lead into the table's columns."""
    fills = {
        path: value
        for path, value in (options.fill_null or {}).items()
        if _column_of(path, table.column_names)[0] is not None
    }
    return refine_table(table, Options(fill_null=fills)) if fills else table


def unfilled(with_nulls: Iterable[Path], options: Options) -> arrow.Nulls:
    """Makes floats of the fields that are stored with nulls, unless `fill_null` covers them."""
    fills = options.fill_null or {}

    def is_filled(path: Path) -> bool:
        return any(tree.dotted(path[:length]) in fills for length in range(1, len(path) + 1))

    return arrow.Nulls({path for path in with_nulls if not is_filled(path)})


def refine_row(row: Any, options: Options) -> Row:
    for path, value in (options.fill_null or {}).items():
        name, inside = _column_of(path, list(row))
        name = path if name is None else name
        row = {**row, name: _filled_value(row.get(name), inside, value)}
    columns = options.columns
    if columns is None:
        return row
    if missing := [name for name in columns if name not in row]:
        raise DataError(f"it lacks {arguments.listed(missing)}, and has {arguments.listed(row)}")
    if stated := {name: kind for name, kind in columns.items() if kind is not None}:
        arrays = {name: arrow.array_of([row[name]]) for name in stated}
        table = _typed(pa.table(arrays), stated)
        row = row | arrow.to_columns(table, arrow.Nulls()).rows()[0]
    return {name: row[name] for name in columns}


def check_fills(options: Options, names: list[str]) -> None:
    for path in options.fill_null or ():
        if _column_of(path, names)[0] is None:
            raise unknown_fill(path, names)


def unknown_fill(path: str, names: list[str]) -> ArgumentError:
    return ArgumentError(
        f"fill_null names {path!r}, but the columns are {arguments.listed(names, 40)}."
    )


def _column_of(path: str, names: list[str]) -> tuple[str | None, list[str]]:
    """Returns the column that a dotted path leads into, if any, and the rest of the path."""
    if path in names:
        return path, []
    top, *inside = path.split(".")
    return (top, inside) if top in names else (None, [])


def _typed(table: pa.Table, columns: ColumnTypes) -> pa.Table:
    typed = {}
    for name, kind in columns.items():
        try:
            typed[name] = arrow.cast(table[name], kind or arrow.plain_type(table[name].type))
        except (pa.ArrowException, KeyError) as error:
            raise DataError(f"Column {name!r} does not fit columns=: {describe(error)}") from None
    return pa.table(typed)


def _filled_array(array: pa.Array, inside: list[str], value: object) -> pa.Array:
    """Fills the nulls of the values at the path `inside`. A null list becomes an empty one."""
    kind = array.type
    if arrow.is_list(kind):
        items = _filled_array(array.flatten(), inside, value)
        if pa.types.is_fixed_size_list(kind) and not array.null_count:
            return pa.FixedSizeListArray.from_arrays(items, kind.list_size)
        ends = np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy(), dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.concatenate([[0], ends]), items)
    if pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in kind), array.flatten(), strict=True))
        for name in inside[:1] or list(fields):
            fields[name] = _filled_array(fields[name], inside[1:], value)
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    if inside:
        raise KeyError(inside[0])
    if pa.types.is_null(kind):
        return pa.repeat(value, len(array))
    if pa.types.is_dictionary(kind):
        array = array.dictionary_decode()
    return array.fill_null(arrow.array_of([value]).cast(array.type)[0])


def _filled_value(stored: Any, inside: list[str], value: object) -> Any:
    if isinstance(stored, list):
        return [_filled_value(item, inside, value) for item in stored]
    if inside:
        record = stored or {}
        return {**record, inside[0]: _filled_value(record.get(inside[0]), inside[1:], value)}
    if isinstance(stored, dict):
        return {name: _filled_value(item, [], value) for name, item in stored.items()}
    return value if stored is None else stored
