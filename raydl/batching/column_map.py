"""Calls a user's function of whole columns, for `Map(batched=True)`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from raydl.core import arguments, exact, schema, tree, user_code
from raydl.core.columns import Column, Columns, Jagged, PerSample, Row, rows_of
from raydl.core.failure import Failure, attempt
from raydl.core.row_generator import RowGenerator
from raydl.core.tree import Path, Sample, Tree
from raydl.errors import ArgumentError, DataError, describe


class BrokenContract(ArgumentError):
    """The function is at fault, and no sample."""


class _BadRows(DataError):
    """The function cannot take these rows together. One of them may be a bad sample."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(describe(failure.error))
        self.failure = failure


class ColumnMap:
    """A function from a dict of columns to another. With `names`, it gets only those columns."""

    def __init__(self, function: Callable[..., object], names: Sequence[str] | None) -> None:
        self.names = names
        self._function = function
        self._passes_rng = _how_to_pass_rng(function)

    def takes(self, samples: Columns) -> bool:
        """Returns whether `apply` can work on these columns, with no need for rows."""
        if self.names is None:
            return samples.is_flat
        fields = samples.fields
        if not isinstance(fields, dict) or not fields.keys() >= set(self.names):
            return False
        return Columns(self.chosen(fields), len(samples)).is_flat

    def chosen(self, sample: Sample) -> Sample:
        """Returns the part of a sample, a schema or a tree of columns that the function gets."""
        if self.names is None:
            return sample
        if not isinstance(sample, dict):
            raise ArgumentError(
                "columns= needs samples that are dicts. Rename makes dicts of them."
            )
        try:
            return {name: sample[name] for name in self.names}
        except KeyError as error:
            raise ArgumentError(
                f"there is no column {error}. The columns are {arguments.listed(sample, 40)}."
            ) from None

    def merged(self, sample: Tree, result: Tree) -> Tree:
        """Returns what becomes of a sample, given the function's result for it."""
        return result if self.names is None else {**sample, **result}

    def apply(self, samples: Columns, keys: np.ndarray, number: int) -> Columns:
        """Transforms all rows at once. `number` tells this step's draws from those of others."""
        result = self._call(self.chosen(samples.fields), keys, number)
        return Columns(self.merged(samples.fields, result), len(samples))

    def apply_to_rows(self, rows: list[Sample], keys: np.ndarray, number: int) -> list[Row]:
        """Returns the result for each `chosen` row. It halves the rows to find a bad one."""
        if not rows:
            return []
        try:
            result = self._call(_transposed(rows), keys, number)
        except _BadRows as error:
            failure = error.failure
        else:
            return rows_of(result, len(rows))
        if len(rows) == 1:
            return [failure]
        half = len(rows) // 2
        first_half = self.apply_to_rows(rows[:half], keys[:half], number)
        second_half = self.apply_to_rows(rows[half:], keys[half:], number)
        return first_half + second_half

    def _call(self, fields: Tree, keys: np.ndarray, number: int) -> Tree:
        given = tree.map_leaves(fields, _copy_for_user)
        with user_code.borrowed_globals():
            states = user_code.global_states()
            result = attempt(self._call_function, given, keys, number)
            has_drawn = user_code.have_changed(states)
        if isinstance(result, Failure):
            raise _BadRows(result)
        if has_drawn:
            raise BrokenContract(
                f"{self._function!r} draws random numbers, which would depend on the rows that it "
                "sees together. Give it a second parameter, rng, and draw from that."
            )
        if not isinstance(result, Mapping) or not result:
            raise BrokenContract(
                f"{self._function!r} must return a dict of columns, not {result!r:.60}."
            )
        return _as_column(result, (), len(keys), self._function)

    def _call_function(self, columns: Tree, keys: np.ndarray, number: int) -> object:
        if self._passes_rng is None:
            return self._function(columns)
        rng = RowGenerator(keys, number)
        if self._passes_rng == "by name":
            return self._function(columns, rng=rng)
        return self._function(columns, rng)


def _how_to_pass_rng(function: Any) -> Literal["by position", "by name"] | None:
    """A second parameter with a default, as in `scale(columns, factor=2)`, is left alone."""
    if hasattr(function, "register_forward_hook"):  # A torch module's own signature is `*args`.
        function = function.forward
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return None
    for place, parameter in enumerate(parameters[1:], start=1):
        is_required = parameter.default is parameter.empty
        is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if place == 1 and is_required and is_positional:
            return "by position"
        if parameter.name == "rng" and (is_required or parameter.default is None):
            return "by name"
    return None


def _copy_for_user(_: Path, column: Column) -> np.ndarray | list[Any]:
    if isinstance(column, Jagged):
        return rows_of(Jagged(column.values.copy(), column.offsets), len(column))
    if isinstance(column, PerSample):
        return list(column.values)
    return column.copy()


def _transposed(values: list[Tree]) -> Tree:
    """Turns rows into a tree of columns."""
    first = values[0]
    if all(isinstance(value, dict) for value in values):
        names = dict.fromkeys(name for value in values for name in value)
        try:
            columns = {name: [value[name] for value in values] for name in names}
        except KeyError as error:
            raise _BadRows(Failure(error)) from None
        return {name: _transposed(column) for name, column in columns.items()}
    if all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        return tuple(_transposed(list(column)) for column in zip(*values, strict=True))

    shapes = set(map(_shape_of, values))
    if len(shapes) > 1 or None in shapes:
        return PerSample(values)
    array = attempt(exact.as_array, values)  # NumPy refuses some tensors.
    if isinstance(array, Failure):
        raise _BadRows(array)
    return array


def _shape_of(value: object) -> tuple[int | None, ...] | None:
    """Returns `None` for a value that stays in a list."""
    if isinstance(value, list):
        return None
    kind = schema.kind_of(value)
    return kind.shape if isinstance(kind, schema.Array) else None


def _as_column(value: Any, path: Path, length: int, function: object) -> Tree:
    """Turns what the function has returned into columns that share no array with it."""
    if isinstance(value, Mapping):
        return {
            name: _as_column(part, (*path, name), length, function) for name, part in value.items()
        }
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
    if not isinstance(value, np.ndarray):
        column = PerSample(list(value))
        return Jagged.of_vectors(column) or column
    if value.dtype.kind in "biufc":
        return value.copy()
    return PerSample(value.tolist())
