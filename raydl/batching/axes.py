"""Collates the items of a list as further rows, and then folds those rows into an axis.

So each collator works on six cameras or two frames as it does on a single one.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raydl.batching.mismatch import Mismatch, require_alike
from raydl.batching.results import ImageBatch
from raydl.core import schema, tree
from raydl.core.columns import PerSample
from raydl.core.tree import Axis, Path, Tree
from raydl.imaging.stacked import is_stacked, unstacked


class Waiting(Axis):
    """Holds a sample's items of a piece, which are collated once the pieces are joined."""


def can_be_axis(node: Tree) -> bool:
    return tree.is_branch(node) or is_stacked(node)


def as_axis(node: Tree, names: Sequence[str] | None) -> Tree:
    """Makes an axis of a list, a tuple, a stacked array, or a dict in the order of `names`."""
    if isinstance(node, dict):
        return Axis(node[name] for name in names or node)
    return Axis(node) if tree.is_branch(node) else unstacked(node)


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
    return [as_axis(node, names) for node in nodes]


def flattened(rows: list[Tree]) -> PerSample:
    """Returns the items of all rows, which must have equally many."""
    require_alike(
        rows,
        aspect=lambda row: len(row) if isinstance(row, list) else "no",
        what="an item count of",
        fix="Only lists of one length stack. collate.List() keeps others.",
    )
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
