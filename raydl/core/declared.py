"""Checks and casts samples to fit a schema that the user has stated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from raydl.core import arguments, schema, tree, tv_tensors
from raydl.core.columns import Columns, Jagged, PerSample, rows_of
from raydl.core.failure import attempt
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentTypeError, DataError

_KINDS = {str: schema.TEXT, bytes: schema.BYTES, object: schema.UNKNOWN}


@dataclass(frozen=True)
class _AnyNumberOf:
    """Stands for a list of any length, whose items all fit `item`."""

    item: Tree


class Declared:
    """A schema as `Function` and `Source` take it."""

    def __init__(self, stated: object) -> None:
        if not isinstance(stated, Mapping | tuple):
            stated = {"item": stated}
        self._expected = _parse(stated)
        self.float_fields = {
            path
            for path, leaf in tree.leaves(self._expected)
            if isinstance(leaf, schema.Array) and "float" in leaf.dtype
        }

    @property
    def fields(self) -> Tree:
        """The schema as transforms see it. A list of any length stands there with one item."""
        return _as_schema(self._expected)

    def conform(self, sample: Tree) -> Tree:
        """Returns the sample in the stated types. It raises `DataError` if it does not fit."""
        return _conform(sample, self._expected, ())

    def conform_columns(self, samples: Columns) -> Columns:
        """Conforms a whole column at a time. A sample that does not fit becomes a `Failure`."""
        try:
            fields = _conform_column(samples.fields, self._expected, (), len(samples))
        except DataError:
            return Columns.of_rows([attempt(self.conform, row) for row in samples.rows()])
        return Columns(fields, len(samples))


def _parse(stated: object) -> Tree:
    if isinstance(stated, Mapping):
        return {name: _parse(part) for name, part in stated.items()}
    if isinstance(stated, tuple):
        return tuple(_parse(part) for part in stated)
    if isinstance(stated, list):
        return _parse_list([_parse(part) for part in stated])
    if isinstance(stated, schema.Array):
        return stated
    if isinstance(stated, type) and stated in _KINDS:
        return _KINDS[stated]
    return schema.Array(stated)


def _parse_list(items: list[Tree]) -> Tree:
    """One item stands for any number of them. A list of one kind of number is an array."""
    if not items:
        raise ArgumentTypeError("An empty list in a schema says nothing. Write [int], say.")
    first = items[0]
    is_number = isinstance(first, schema.Array) and not first.shape
    if is_number and all(item == first for item in items):
        length = None if len(items) == 1 else len(items)
        return schema.Array(first.dtype, (length,))
    if len(items) == 1:
        return _AnyNumberOf(first)
    return items


def _as_schema(expected: Tree) -> Tree:
    def expand(_: Path, leaf: object) -> Tree:
        if not isinstance(leaf, _AnyNumberOf):
            return leaf
        if leaf.item == schema.TEXT:  # A list of strings is one value.
            return schema.UNKNOWN
        return [_as_schema(leaf.item)]

    return tree.map_leaves(expected, expand)


def _conform(value: object, expected: Tree, path: Path) -> Tree:
    if isinstance(expected, dict):
        return _conform_record(value, expected, path)
    if isinstance(expected, list | tuple | _AnyNumberOf):
        return _conform_sequence(value, expected, path)
    if isinstance(expected, schema.Array):
        try:
            return tv_tensors.like(value, _as_array(value, expected))
        except ValueError as error:
            raise _misfit(path, f"does not fit the schema's {expected}: {error}") from None
    if expected not in (schema.UNKNOWN, schema.kind_of(value)):
        raise _misfit(path, f"is {schema.kind_of(value)}, but the schema has {expected}")
    return value


def _conform_record(value: object, expected: dict[str, Tree], path: Path) -> dict[str, Tree]:
    if not isinstance(value, Mapping) or value.keys() != expected.keys():
        found = arguments.listed(value, 40) if isinstance(value, Mapping) else "no fields"
        raise _misfit(path, f"has {found}, but the schema has {arguments.listed(expected, 40)}")
    return {name: _conform(value[name], part, (*path, name)) for name, part in expected.items()}


def _conform_sequence(value: object, expected: Tree, path: Path) -> Tree:
    if not isinstance(value, list | tuple):
        raise _misfit(path, f"is {schema.kind_of(value)}, but the schema has a sequence")
    if isinstance(expected, _AnyNumberOf):
        expected = [expected.item] * len(value)
    if len(expected) != len(value):
        raise _misfit(path, f"has {len(value)} items, but the schema has {len(expected)}")
    items = [_conform(value[place], item, (*path, place)) for place, item in enumerate(expected)]
    return tree.rebuild(expected, items)


def _conform_column(column: Tree, expected: Tree, path: Path, length: int) -> Tree:
    if isinstance(expected, dict) and isinstance(column, dict) and column.keys() == expected.keys():
        return {
            name: _conform_column(column[name], part, (*path, name), length)
            for name, part in expected.items()
        }
    if isinstance(expected, schema.Array) and isinstance(column, np.ndarray):
        return _conform(column, schema.Array(expected.dtype, (None, *expected.shape)), path)
    if isinstance(expected, schema.Array) and isinstance(column, Jagged) and expected.shape:
        row_length, *item_shape = expected.shape
        values = _conform(column.values, schema.Array(expected.dtype, (None, *item_shape)), path)
        if row_length is None:
            return Jagged(values, column.offsets)
        if (column.lengths == row_length).all():
            return values.reshape(length, row_length, *values.shape[1:])
    return PerSample([_conform(value, expected, path) for value in rows_of(column, length)])


def _as_array(value: object, expected: schema.Array) -> np.ndarray:
    array = schema.cast(value, expected.dtype, is_exact=True)
    if array.shape == (0,) and len(expected.shape) > 1:  # As `[]` stands for no boxes.
        array = np.reshape(array, (0, *(side or 0 for side in expected.shape[1:])))
    sides = zip(array.shape, expected.shape, strict=False)
    sides_fit = all(stated in (None, found) for found, stated in sides)
    if array.ndim != len(expected.shape) or not sides_fit:
        raise ValueError(f"its shape is {array.shape}")
    return array


def _misfit(path: Path, problem: str) -> DataError:
    subject = f"field {tree.dotted(path)!r}" if path else "it"
    return DataError(f"{subject} {problem}")
