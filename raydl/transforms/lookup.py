import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from raydl.core import arguments, exact, schema, tree
from raydl.core.columns import Column, Columns, Jagged, PerSample, Row, StoredList
from raydl.core.schema import Leaf, Schema
from raydl.core.tree import Fields, Path, Sample, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.bound_field import BoundField
from raydl.transforms.base import BuiltInTransform, FieldNames
from raydl.transforms.internal.context import TransformContext
from raydl.transforms.internal.mask_values import with_mask_values

_NESTED = (list, dict, tuple, np.ndarray, BoundField)
_ENTRY_TYPES = (str, bytes, int, float, np.generic, type(None))
_MOST_IDS_COUNTED = 1 << 16
_LARGE = 1024  # From this many values on, as in a mask, each ID is looked up only once.


class Lookup(BuiltInTransform):
    """Turn strings or IDs, single or in lists, into numbers.

    `table` is a dict, or a list whose entries are numbered from 0. Bytes count as UTF-8 strings.
    An unknown value becomes `default`; without one, it makes the sample a bad one.

    Example:
        T.Lookup(["car", "bus", "bike"], field="category", default=-1)
    """

    _makes_images = False

    def __init__(self, table: object, field: FieldNames, default: float | None = None) -> None:
        if isinstance(table, set | frozenset):
            raise ArgumentTypeError("A set has no order to number it by. Pass sorted(table).")
        if not isinstance(table, Mapping):
            table = _numbered(table)
        numbers = np.array([*table.values(), 0 if default is None else default])
        if numbers.dtype.kind not in "biuf":
            raise ArgumentTypeError("The values of table, and default, must be numbers.")
        self.field = Fields(field)
        self.default = default
        self._dtype = np.dtype(np.float32 if numbers.dtype.kind == "f" else np.int64)
        try:
            exact.astype(np.array([*table.values(), default or 0], object), self._dtype)
        except (exact.Rounded, OverflowError) as error:
            raise ArgumentError(f"The values of table do not fit one type: {error}.") from None
        self._table = {_plain(entry): number for entry, number in table.items()}

    def _check(self, fields: Schema) -> Schema:
        def after(_: Path, leaf: Leaf) -> Leaf:
            if isinstance(leaf, schema.Image):
                raise ArgumentError(f"the field holds {leaf}, not strings or IDs.")
            shape = getattr(leaf, "shape", (None,) if leaf == schema.UNKNOWN else ())
            return schema.Array(self._dtype.name, shape)

        return self.field.replace(fields, lambda _, part: tree.map_leaves(part, after))

    def _run(self, samples: list[Row], context: TransformContext) -> list[Row]:
        return super()._run(with_mask_values(samples, self.field, context), context)

    def _apply(self, sample: Sample, key: int, number: int) -> Sample:
        return self.field.replace(sample, lambda _, part: self._look_up(part))

    def _takes_columns(self, columns: Columns) -> bool:
        leaves = tree.leaves(_by_field(columns.fields))
        return all(_are_simple(leaf.values) for _, leaf in leaves if isinstance(leaf, PerSample))

    def _run_on_columns(self, columns: Columns, keys: np.ndarray, number: int) -> Columns:
        def numbers(_: Path, leaf: object) -> Tree:
            if isinstance(leaf, Jagged):
                return Jagged(self._look_up(leaf.values), leaf.offsets)
            if isinstance(leaf, PerSample):
                return self._look_up_each(leaf.values)
            return self._look_up(leaf)

        fields = _by_field(columns.fields)
        fields = self.field.replace(fields, lambda _, part: tree.map_leaves(part, numbers))
        return Columns(fields, len(columns))

    def _look_up_each(self, values: list[Any]) -> Column:
        """Looks up the values of all rows together. They are what `_are_simple` accepts."""
        first = next(iter(values), None)
        if isinstance(first, list):
            entries = list(itertools.chain.from_iterable(values))
            return Jagged.of(self._numbers(entries), list(map(len, values)))
        if not isinstance(first, np.ndarray):
            return self._numbers(values)
        if vectors := Jagged.of_vectors(PerSample(values)):
            return Jagged(self._array(vectors.values), vectors.offsets)
        return PerSample(list(map(self._array, values)))

    def _look_up(self, part: Tree) -> Tree:
        if isinstance(part, list) and not (part and _is_nested(part[0])):
            return self._numbers(part)
        if isinstance(part, BoundField):
            return part.map_value(self._look_up)
        if isinstance(part, list | dict | tuple):
            return tree.rebuild(part, [self._look_up(child) for _, child in tree.children(part)])
        if isinstance(part, np.ndarray) or schema.is_tensor(part):
            return unbound.labelled_like(part, self._array(np.asarray(part)))
        return self._numbers([part])[0]

    def _array(self, ids: np.ndarray) -> np.ndarray:
        is_large = ids.dtype.kind in "iu" and ids.size >= _LARGE
        if not (is_large and ids.min() >= 0 and ids.max() < _MOST_IDS_COUNTED):
            return self._numbers(ids.ravel().tolist()).reshape(ids.shape)
        ids = ids.astype(np.intp)
        present = np.flatnonzero(np.bincount(ids.ravel()))
        numbers = np.zeros(present[-1] + 1, self._dtype)
        numbers[present] = self._numbers(present.tolist())
        return numbers[ids]

    def _numbers(self, values: list[Hashable]) -> np.ndarray:
        table = self._table
        try:
            return np.fromiter(map(table.__getitem__, values), self._dtype, len(values))
        except KeyError:
            pass
        if bytes in set(map(type, values)):
            values = list(map(_plain, values))
        found = list(map(table.get, values, itertools.repeat(self.default)))
        if self.default is None and None in found:
            raise ArgumentError(
                f"{values[found.index(None)]!r} is not in the table. Give a default=."
            )
        return np.array(found, self._dtype)


def _numbered(entries: object) -> dict[Hashable, int]:
    if not isinstance(entries, list | tuple):
        return _numbered(arguments.vector("table", entries).tolist())
    table = {entry: number for number, entry in enumerate(entries)}
    if len(table) < len(entries):
        raise ArgumentError(f"table has {len(entries) - len(table)} repeated entries.")
    return table


def _by_field(fields: Tree) -> Tree:
    """Makes a column of each field of whole rows, if they are dicts with the same keys."""
    if not isinstance(fields, PerSample):
        return fields
    rows = fields.values
    if set(map(type, rows)) != {dict} or len(set(map(tuple, rows))) > 1:
        return fields
    return {name: PerSample([row[name] for row in rows]) for name in rows[0]}


def _are_simple(values: list[Any]) -> bool:
    """Tells whether they are all entries, all lists of entries, or all arrays."""
    types = set(map(type, values))
    if types == {np.ndarray}:
        return True
    if types <= {list, StoredList}:
        types = {type(each[0]) for each in values if each}
    return all(issubclass(each, _ENTRY_TYPES) for each in types)


def _is_nested(item: object) -> bool:
    return isinstance(item, _NESTED) or schema.is_tensor(item)


def _plain(entry: Hashable) -> Hashable:
    return entry.decode(errors="surrogateescape") if isinstance(entry, bytes) else entry
