"""The one form of samples in flight: a tree shaped like a sample, whose leaves have a row each."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raydl.core import tree
from raydl.core.buffers import BufferPool
from raydl.core.failure import Failure
from raydl.core.tree import Sample, Tree

Row = Sample | Failure
_LONG_ROW = 128  # From this many values on, copying each row beats indexing each value.
_VALUES_MEASURED = 16


class SparseRow(dict[str, Any]):
    """A row of JSON as it was written. Looking up a key that only other rows have gives `None`."""

    all_names: Mapping[str, None]

    def __missing__(self, name: str) -> None:
        if name not in self.all_names:
            raise KeyError(name)


def names_in(rows: Iterable[Any]) -> list[str]:
    """Returns the fields that any of these dict rows has, or knows of."""
    names: dict[str, object] = {}
    added: Mapping[str, None] = {}
    for row in rows:
        if type(row) is SparseRow and row.all_names is not added:
            added = row.all_names
            names.update(added)
        names.update(row)
    return list(names)


class StoredList(list[Any]):
    """A stored list that is no array: one of uneven lists, or an empty one of records or text."""


class WithNulls(list[Any]):
    """A stored list of integers or bools with a null among them, which no array can hold."""


@dataclass(frozen=True)
class PerSample:
    """Values that do not stack, such as strings, or whole rows that Python code has made."""

    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> PerSample:
        if isinstance(rows, slice):
            return PerSample(self.values[rows])
        return PerSample(list(map(self.values.__getitem__, rows.tolist())))

    @property
    def is_plain(self) -> bool:
        """Whether it has only strings, bytes and nulls, which need no conversion."""
        return set(map(type, self.values)) <= {str, bytes, type(None)}


@dataclass(frozen=True)
class Jagged:
    """Arrays of differing lengths, end to end. Row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, lengths: ArrayLike) -> Jagged:
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def of_vectors(cls, column: object) -> Jagged | None:
        vectors = vectors_in(column)
        return cls.of(np.concatenate(vectors), list(map(len, vectors))) if vectors else None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> Jagged:
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            return Jagged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[rows]
        return self.parts(starts, self.offsets[rows + 1] - starts)

    @property
    def form(self) -> object:
        return Jagged, _form(self.values)

    @classmethod
    def join(cls, parts: Sequence[Jagged], pool: BufferPool | None) -> Jagged:
        values = np.concatenate([part.values for part in parts])
        return cls.of(values, np.concatenate([part.lengths for part in parts]))

    def parts(self, starts: np.ndarray, lengths: np.ndarray) -> Jagged:
        """New rows, each a run of `values`."""
        if lengths.sum() > _LONG_ROW * len(lengths):
            runs = map(slice, starts.tolist(), (starts + lengths).tolist())
            return Jagged.of(np.concatenate([self.values[run] for run in runs]), lengths)
        shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Jagged.of(self.values[np.arange(len(shifts)) + shifts], lengths)


Column = np.ndarray | Jagged | PerSample


def vectors_in(column: object) -> list[np.ndarray] | None:
    """Its values, if they are plain one-dimensional arrays of one kind of number."""
    values = column.values if isinstance(column, PerSample) else []
    if set(map(type, values)) != {np.ndarray}:
        return None
    (dtype, axes), *others = set(map(attrgetter("dtype", "ndim"), values))
    return (
        None if others or axes != 1 or dtype.kind not in "biufc" or not dtype.isnative else values
    )


@dataclass(frozen=True)
class Columns:
    fields: Tree  # With `Column`s as leaves.
    length: int

    @classmethod
    def of_rows(cls, rows: Sequence[Row]) -> Columns:
        """Rows may differ in structure, so they stay whole until they are collated."""
        return cls(PerSample(list(rows)), len(rows))

    @property
    def is_flat(self) -> bool:
        """Whether all fields are in the tree, and none is inside a row's own list or dict."""
        leaves = tree.leaves(self.fields)
        return all(leaf.is_plain for _, leaf in leaves if isinstance(leaf, PerSample))

    def rows(self) -> list[Row]:
        return rows_of(self.fields, self.length)

    def approximate_bytes(self) -> int:
        """Returns the size of the values. That of Python objects is judged from a few of them."""
        return sum(_approximate_bytes(leaf) for _, leaf in tree.leaves(self.fields))

    def failures(self) -> dict[int, Failure]:
        """The bad samples, by row."""
        rows = self.fields.values if isinstance(self.fields, PerSample) else ()
        return {number: row for number, row in enumerate(rows) if isinstance(row, Failure)}

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice | np.ndarray) -> Columns:
        length = len(range(self.length)[rows] if isinstance(rows, slice) else rows)
        return Columns(_pick(self.fields, rows), length)


def field_names(samples: Columns) -> list[str]:
    """Returns the top-level fields that any of the samples has."""
    if isinstance(samples.fields, PerSample):
        return names_in(row for row in samples.fields.values if isinstance(row, dict))
    return list(samples.fields) if isinstance(samples.fields, dict) else []


def completed(samples: Columns, names: Iterable[str]) -> Columns:
    """Gives each dict sample a null for those of the `names` that it lacks."""
    nulls = dict.fromkeys(names)
    if isinstance(samples.fields, dict):
        null_columns = dict.fromkeys(nulls, PerSample([None] * len(samples)))
        return Columns(null_columns | samples.fields, len(samples))
    if not isinstance(samples.fields, PerSample):
        return samples
    wanted = nulls.keys()
    rows = list(samples.fields.values)
    for place, row in enumerate(rows):
        if type(row) is SparseRow or (type(row) is dict and not row.keys() >= wanted):
            rows[place] = nulls | row
    return Columns.of_rows(rows)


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


def join(
    parts: Sequence[Columns], pool: BufferPool | None = None, order: np.ndarray | None = None
) -> Columns:
    """Concatenates the parts. With `order`, keeps only those rows, in that order.

    Large results lie in the `pool`'s memory. No dtype changes here, or a batch's would depend on
    which other rows travelled with it.
    """
    if len(parts) == 1 and order is None:
        return parts[0]
    lengths = list(map(len, parts))
    total = sum(lengths)
    outputs = {}
    run = 1
    runs = order
    if order is not None:
        run = _run_length(order, total)
        runs = order if run == 1 else order[::run] // run
        if pool:
            outputs = _outputs_for(parts[0].fields, len(order), pool)

    def joined(nodes: list[Tree], path: tree.Path) -> Tree:
        first = nodes[0]
        if len(nodes) > 1 and not _have_one_form(nodes):
            leaf = PerSample([row for rows in map(rows_of, nodes, lengths) for row in rows])
        elif isinstance(first, np.ndarray):
            if runs is not None:
                return gather(nodes, runs, outputs.get(path), run)
            shape = first.shape[1:]
            out = pool.empty((total, *shape), first.dtype) if pool and shape else None
            return np.concatenate(nodes, out=out)
        elif tree.is_branch(first):
            names = [name for name, _ in tree.children(first)]
            children = [joined([node[name] for node in nodes], (*path, name)) for name in names]
            return tree.rebuild(first, children)
        else:
            leaf = first if len(nodes) == 1 else first.join(nodes, pool)
        return leaf if order is None else leaf[order]

    fields = joined([part.fields for part in parts], ())
    return Columns(fields, total if order is None else len(order))


def gather(
    arrays: Sequence[np.ndarray], rows: np.ndarray, out: np.ndarray | None = None, run: int = 1
) -> np.ndarray:
    """Takes rows of the concatenated arrays. With `run`, each number stands for so many rows."""
    # One column at a time, so that the concatenation is still in the CPU's cache.
    whole = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    shape = whole.shape[1:]
    if out is None:
        out = np.empty((len(rows) * run, *shape), whole.dtype)
    by_run = whole.reshape(len(whole) // run, run, *shape)
    # In its default mode, `take` would fill a temporary array first.
    by_run.take(rows, axis=0, out=out.reshape(len(rows), run, *shape), mode="clip")
    return out


def _outputs_for(fields: Tree, rows: int, pool: BufferPool) -> dict[tree.Path, np.ndarray]:
    """Returns an empty array of so many rows for each numeric column."""
    layouts = {
        path: ((rows, *leaf.shape[1:]), leaf.dtype)
        for path, leaf in tree.leaves(fields)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
    }
    return dict(zip(layouts, pool.empty_together(list(layouts.values())), strict=True))


def join_at(placed_parts: Iterable[tuple[np.ndarray, Columns]]) -> Columns:
    """Joins parts that each come with the places of their rows in the result."""
    all_places, parts = zip(*placed_parts, strict=True)
    places = np.concatenate(all_places)
    order = np.empty_like(places)
    order[places] = np.arange(len(places))
    return join(parts)[order]


def _approximate_bytes(value: object) -> int:
    if isinstance(value, Jagged):
        return value.values.nbytes
    if isinstance(value, PerSample):
        some = value.values[:: len(value) // _VALUES_MEASURED + 1]
        measured = sum(_approximate_bytes(leaf) for each in some for _, leaf in tree.leaves(each))
        return measured * len(value) // max(len(some), 1)
    return getattr(value, "nbytes", None) or sys.getsizeof(value)


def _run_length(order: np.ndarray, total: int) -> int:
    """`order` moves whole runs of this many of `total` rows, as when it interleaves lanes."""
    if len(order) < 2 or order[1] != order[0] + 1:
        return 1
    starts = np.flatnonzero(np.diff(order, prepend=-2) != 1)
    return int(np.gcd.reduce(np.concatenate([starts, order[starts], [len(order), total]])))


def _pick(node: Tree, rows: slice | np.ndarray) -> Tree:
    if isinstance(node, dict):
        return {name: _pick(child, rows) for name, child in node.items()}
    if isinstance(node, np.ndarray):  # `take` is twice as fast as indexing.
        return node[rows] if type(rows) is slice else node.take(rows, axis=0)
    if tree.is_branch(node):
        return tree.rebuild(node, [_pick(child, rows) for child in node])
    return node[rows]


def _have_one_form(nodes: list[Tree]) -> bool:
    forms = list(map(_form, nodes))
    return forms[0] is not None and forms.count(forms[0]) == len(forms)


def _form(node: Tree) -> object:
    """Nodes of one form can be joined as they are. Other kinds of leaf have `form` and `join`."""
    if isinstance(node, np.ndarray):
        return node.dtype, node.shape[1:]
    if isinstance(node, dict):
        return node.keys()
    return len(node) if isinstance(node, tuple | list) else getattr(node, "form", None)
