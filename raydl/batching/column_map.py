"""A user's function of whole columns, for `Map(batched=True)`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from raydl.core import exact, schema, tree, user_code
from raydl.core.columns import Columns, Jagged, PerSample, Row, rows_of
from raydl.core.failure import Failure, attempt
from raydl.core.tree import Tree
from raydl.errors import ArgumentError, DataError, describe


class BrokenContract(ArgumentError):
    """The function is at fault, and no sample."""


def apply(function: Callable[[Any], Any], columns: Columns) -> Columns:
    def for_user(_: tree.Path, leaf: Tree) -> object:
        if isinstance(leaf, Jagged):
            return rows_of(Jagged(leaf.values.copy(), leaf.offsets), len(leaf))
        return list(leaf.values) if isinstance(leaf, PerSample) else leaf.copy()

    given = tree.map_leaves(columns.fields, for_user)
    with user_code.borrowed_globals():
        before = user_code.global_states()
        result = attempt(function, given)
        has_drawn = user_code.have_changed(before)
    if isinstance(result, Failure):
        raise DataError(describe(result.error)) from result.error
    if has_drawn:
        raise BrokenContract(
            f"{function!r} draws random numbers, which would depend on the rows that it sees "
            "together. Use a Map that is not batched, or a Transform."
        )
    if not isinstance(result, Mapping) or not result:
        raise BrokenContract(f"{function!r} must return a dict of columns, not {result!r:.60}.")
    return Columns(_as_column(result, (), len(columns), function), len(columns))


def apply_to_rows(function: Callable[[Any], Any], rows: list[Any]) -> list[Row]:
    """Where it fails, it runs on each half, until the bad sample is found."""
    if not rows:
        return []
    result = attempt(lambda: apply(function, Columns(_transposed(rows), len(rows))).rows())
    if not isinstance(result, Failure):
        return result
    if isinstance(result.error, BrokenContract):
        raise result.error
    if len(rows) == 1:
        return [result]
    half = len(rows) // 2
    return apply_to_rows(function, rows[:half]) + apply_to_rows(function, rows[half:])


def _transposed(values: list[Any]) -> Tree:
    first = values[0]
    if all(isinstance(value, dict) for value in values):
        names = dict.fromkeys(name for value in values for name in value)
        return {name: _transposed([value[name] for value in values]) for name in names}
    if all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return tuple(_transposed(list(column)) for column in zip(*values, strict=True))
    kinds = [None if isinstance(value, list) else schema.kind_of(value) for value in values]
    shapes = {kind.shape if isinstance(kind, schema.Array) else None for kind in kinds}
    return PerSample(values) if len(shapes) > 1 or None in shapes else exact.as_array(values)


def _as_column(value: Any, path: tree.Path, length: int, function: object) -> Tree:
    if isinstance(value, Mapping):
        return {n: _as_column(part, (*path, n), length, function) for n, part in value.items()}
    if schema.is_tensor(value):
        value = value.numpy(force=True)
    elif not isinstance(value, list | tuple):
        value = np.asarray(value)
    rows = len(value) if getattr(value, "ndim", 1) else "no"
    if rows != length:
        raise BrokenContract(
            f"{function!r} got {length} rows, but its column {tree.dotted(path)!r} has {rows}. A "
            "batched Map goes row for row; to drop rows, use filter= or preprocess."
        )
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return value.copy()  # It may use its memory again.
    return PerSample(value.tolist() if isinstance(value, np.ndarray) else list(value))
