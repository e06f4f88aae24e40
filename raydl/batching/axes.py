"""Collates the items of a list as further rows, and then folds those rows into an axis.

So each collator works on six cameras or two frames as it does on a single one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raydl.batching.arrays import is_empty_list
from raydl.batching.mismatch import Mismatch, require_alike
from raydl.batching.results import ImageBatch
from raydl.core import schema, tree
from raydl.core.columns import PerSample
from raydl.core.tree import Axis, Path, Tree
from raydl.imaging.lazy_image import Pixels
from raydl.imaging.stacked import is_stacked, unstacked


class Waiting(Axis):
    """Holds a sample's items of a piece, which are collated once the pieces are joined."""


class Position(NamedTuple):
    """Says where a value of a sample lies in the batch."""

    fields: list[Path]  # Those on the way to it, and last its own.
    item: int  # Along all its axes.
    items: int  # 0 if the sample does not fit the schema.


class FieldAxes:
    """Knows which parts of the samples become axes. `is_named(path)` tells what the user asked."""

    def __init__(self, is_named: Callable[[Path], object]) -> None:
        self.keys: dict[Path, list[str]] = {}  # Of each dict that is an axis, in order.
        self._is_named = is_named
        self._paths: dict[Path, Path] = {}  # From a field's in the batch to that in the schema.

    def learn(self, node: Tree, path: Path = (), is_within: bool = False) -> Tree:
        """Returns a schema with an `Axis` for each part that will be one."""
        if not tree.is_branch(node):
            return node
        is_an_item = is_within and isinstance(path[-1], int)
        is_named = not is_an_item and bool(self._is_named(path))
        if is_named and isinstance(node, dict):
            self.keys[path] = list(node)
        if is_named or (is_within and isinstance(node, list)):
            node = as_axis(node, None)
        parts = [
            self.learn(child, with_first_items((*path, name)), is_within or is_named)
            for name, child in tree.children(node)
        ]
        learnt = tree.rebuild(node, parts)

        item = learnt
        item_path = path
        while isinstance(item, Axis) and item:
            item = item[0]
            item_path += (0,)
        if item is not learnt and isinstance(item, dict):
            self._paths |= {(*path, name): (*item_path, name) for name in item}
        return learnt

    def path_of(self, parent: Path, name: str | int) -> Path:
        """Returns a field's path as in a sample, where the batch has lost an axis's positions."""
        path = (*parent, name)
        return self._paths.get(path, path)

    def position_of(self, sample: Tree, path: Path) -> Position:
        fields = [path[:1]]
        node = sample[path[0]]
        item = 0
        items = 1
        last_named = None
        for name in path[1:]:
            is_named = fields[-1] != last_named and bool(self._is_named(fields[-1]))
            if is_named:
                last_named = fields[-1]
            if is_named or isinstance(node, list if last_named else Axis):
                stated = self.keys.get(fields[-1]) if is_named else None
                names = stated or [own for own, _ in tree.children(node)]
                if name not in names:
                    return Position(fields, 0, 0)
                item = item * len(names) + names.index(name)
                items *= len(names)
            else:
                fields.append(self.path_of(fields[-1], name))
            node = node[name]
        return Position(fields, item, items)


def with_first_items(path: Path) -> Path:
    """Makes 0 of each list position, since a schema may show one item for a list of any length.

    The first part stays, since it may be a position in a tuple sample.
    """
    inner = (0 if isinstance(part, int) else part for part in path[1:])
    return (*path[:1], *inner)


def can_be_axis(node: Tree) -> bool:
    return tree.is_branch(node) or is_stacked(node) or is_empty_list(node)


def as_axis(node: Tree, names: Sequence[str] | None) -> Tree:
    """Makes an axis of a list, a tuple, a stacked array, or a dict in the order of `names`."""
    if isinstance(node, dict):
        return Axis(node[name] for name in names or node)
    return Axis(node) if isinstance(node, list | tuple) else unstacked(node)


def as_axes(nodes: list[Tree], names: Sequence[str] | None) -> list[Tree]:
    """Works as `as_axis` on each row. Without `names`, dicts must all be in one order."""
    if not all(isinstance(node, dict) for node in nodes):
        require_alike(nodes, lambda node: type(node).__name__, "type", "")
    elif names is None:
        require_alike(nodes, list, "the keys", "Give all samples the same, in one order.")
    else:
        for item, node in enumerate(nodes):
            if node.keys() != set(names):
                raise Mismatch(item, f"has the keys {list(node)}, but the source's has {names}.")
    first = nodes[0]
    if isinstance(first, dict) and len(set(map(_form_of_camera, first.values()))) > 1:
        raise Mismatch(
            0,
            f"has the keys {list(first)}, which hold different things. Images() stacks the values "
            "of a dict as cameras, so name the field that holds all cameras, or the image itself.",
        )
    return [as_axis(node, names) for node in nodes]


def _form_of_camera(value: Tree) -> object:
    return value.is_photo if isinstance(value, Pixels) else type(value)


def flattened(rows: list[Tree]) -> PerSample:
    """Returns the items of all rows, which must have equally many."""
    require_alike(
        rows,
        aspect=lambda row: len(row) if isinstance(row, list) else "no",
        what="an item count of",
        fix="Only lists of one length stack. collate.List() keeps others.",
    )
    if not rows[0]:
        raise Mismatch(0, "has no items to stack. collate.List() keeps empty lists.")
    return PerSample([item for row in rows for item in row])


def folded(collated: Tree, rows: int, count: int, kind: type[list[Tree]]) -> Tree:
    """Undoes `flattened` on what has been collated. What is no array goes into lists of a kind."""

    def fold(_: Path, leaf: Tree) -> Tree:
        if isinstance(leaf, ImageBatch):
            return replace(leaf, axes=(count, *leaf.axes))
        if isinstance(leaf, PerSample):
            starts = range(0, len(leaf), count)
            return PerSample([kind(leaf.values[start : start + count]) for start in starts])
        is_array = isinstance(leaf, np.ndarray) or schema.is_tensor(leaf)
        if is_array and leaf.shape[:1] == (rows * count,):
            return leaf.reshape(rows, count, *leaf.shape[1:])
        return leaf

    return tree.map_leaves(collated, fold)
