"""Many samples at once: a tree shaped like one sample, whose leaves have a row for each.

A leaf is a NumPy array, a `Jagged` or a `PerSample`.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydl.core import tree
from raydl.core.tree import Tree


@dataclass(frozen=True)
class PerSample:
    """Values that do not stack, such as strings."""

    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> PerSample:
        if isinstance(rows, slice):
            return PerSample(self.values[rows])
        return PerSample(list(map(self.values.__getitem__, rows.tolist())))


@dataclass(frozen=True)
class Jagged:
    """Arrays of differing lengths, end to end. Row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, lengths: Any) -> Jagged:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> Jagged:
        starts = self.offsets[:-1][rows]
        return self.parts(starts, self.offsets[1:][rows] - starts)

    def parts(self, starts: np.ndarray, lengths: np.ndarray) -> Jagged:
        """New rows, each a run of `values`."""
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Jagged.of(self.values[np.arange(len(shifts)) + shifts], lengths)


@dataclass(frozen=True)
class Columns:
    fields: Tree
    length: int

    @cached_property
    def are_plain(self) -> bool:
        """Whether they are a dict of arrays, as most tables are."""
        fields = self.fields
        return isinstance(fields, dict) and set(map(type, fields.values())) == {np.ndarray}

    @cached_property
    def outline(self) -> list[tuple[Any, ...]]:
        """Of plain columns. Those with equal outlines can simply be concatenated."""
        return [(name, array.dtype, array.shape[1:]) for name, array in self.fields.items()]

    @property
    def is_flat(self) -> bool:
        """Whether all fields are in the tree, and none is inside a row's own list or dict."""
        lists = (leaf.values for _, leaf in tree.leaves(self.fields) if isinstance(leaf, PerSample))
        return all(set(map(type, values)) <= {str, bytes, type(None)} for values in lists)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice | np.ndarray) -> Columns:
        length = len(range(self.length)[rows]) if isinstance(rows, slice) else len(rows)
        if self.are_plain and isinstance(rows, slice):
            return Columns({name: array[rows] for name, array in self.fields.items()}, length)
        return Columns(tree.map_leaves(self.fields, lambda _, leaf: _pick(leaf, rows)), length)


@dataclass(frozen=True)
class Excerpt:
    """Some rows of columns that several steps share, so that these travel as a few large arrays."""

    columns: Columns
    start: int
    stop: int

    def rows(self) -> Columns:
        return self.columns[self.start : self.stop]


Samples = Columns | list[Any]  # In a list, a bad sample is a `Failure`.


def as_rows(samples: Samples) -> list[Any]:
    return rows_of(samples.fields, samples.length) if isinstance(samples, Columns) else samples


def take(samples: Samples, rows: np.ndarray) -> Samples:
    return samples[rows] if isinstance(samples, Columns) else [samples[n] for n in rows.tolist()]


def rows_of(column: Tree, length: int) -> list[Any]:
    if isinstance(column, PerSample):
        return column.values
    if isinstance(column, Jagged):
        bounds = itertools.pairwise(column.offsets.tolist())
        return [column.values[start:stop] for start, stop in bounds]
    if not tree.is_branch(column):
        return list(column)
    parts = [rows_of(child, length) for _, child in tree.children(column)]
    return [tree.rebuild(column, [part[row] for part in parts]) for row in range(length)]


def join_leaves(parts: Sequence[Any]) -> Any:
    """The rows of all parts, one part after another."""
    if len({_form(part) for part in parts}) > 1 or isinstance(parts[0], PerSample):
        return PerSample([row for part in parts for row in rows_of(part, len(part))])
    if isinstance(parts[0], Jagged):
        values = np.concatenate([part.values for part in parts])
        return Jagged.of(values, np.concatenate([part.lengths for part in parts]))
    return np.concatenate(parts)


def join(parts: Sequence[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    tables = [part for part in parts if isinstance(part, Columns)]
    outlines = {frozenset(path for path, _ in tree.leaves(table.fields)) for table in tables}
    if len(tables) < len(parts) or len(outlines) > 1:
        return [row for part in parts for row in as_rows(part)]
    fields = tree.combine([table.fields for table in tables], lambda _, same: join_leaves(same))
    return Columns(fields, sum(map(len, tables)))


def join_plain(parts: Sequence[Any]) -> dict[str, np.ndarray] | None:
    """The quick way for excerpts of plain, alike columns. `None` for anything else."""
    if not all(isinstance(part, Excerpt) and part.columns.are_plain for part in parts):
        return None
    if any(part.columns.outline != parts[0].columns.outline for part in parts):
        return None
    cuts = [(part.columns.fields, slice(part.start, part.stop)) for part in parts]
    return {name: np.concatenate([own[name][rows] for own, rows in cuts]) for name in cuts[0][0]}


def _pick(leaf: Any, rows: slice | np.ndarray) -> Any:
    is_take = isinstance(leaf, np.ndarray) and isinstance(rows, np.ndarray)
    return leaf.take(rows, axis=0) if is_take else leaf[rows]  # Twice as fast as indexing.


def _form(leaf: Any) -> Any:
    array = leaf.values if isinstance(leaf, Jagged) else leaf
    return type(leaf), getattr(array, "shape", ())[1:]
