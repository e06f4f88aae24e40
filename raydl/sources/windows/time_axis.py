"""Joins the values of consecutive steps along a new axis, which nested values get at the leaves."""

import numbers
from collections.abc import Sequence

import numpy as np

from raydl.core import exact, schema, tree, tv_tensors
from raydl.core.columns import Column, Jagged, PerSample, rows_of
from raydl.core.tree import Axis, Path, Tree
from raydl.errors import DataError
from raydl.imaging import encoded
from raydl.sources.frames.undecoded import Frame, FrameWindow


def of_columns(node: Tree, steps: int, path: Path) -> Tree:
    """Makes one row of every `steps` rows. Numbers are only given another shape."""

    def folded(inner: Path, column: Column) -> Column:
        if isinstance(column, Jagged) and (column.lengths == column.lengths[0]).all():
            column = column.values.reshape(len(column), column.lengths[0], *column.values.shape[1:])
        if isinstance(column, np.ndarray):
            return column.reshape(len(column) // steps, steps, *column.shape[1:])
        values = rows_of(column, len(column))
        starts = range(0, len(values), steps)
        return PerSample([of_values(values[start : start + steps], inner) for start in starts])

    return tree.map_leaves(node, folded, path)


def of_values(values: Sequence[Tree], path: Path) -> Tree:
    """Joins one field of one window. Raises `DataError` if its steps differ in structure."""
    values = list(map(encoded.unwrapped, values))
    if not any(map(tree.is_branch, values)):
        return _of_leaves(values)
    outlines = list(map(_outline, values))
    for outline in outlines:
        if outline != outlines[0]:
            raise DataError(
                f"field {tree.dotted(path)!r} is {outlines[0]} in one row of its window, and "
                f"{outline} in another. Store what varies in number as one array or list of "
                "numbers, such as boxes of shape (N, 4)"
            )
    names = [name for name, _ in tree.children(values[0])]
    children = [of_values([value[name] for value in values], (*path, name)) for name in names]
    return tree.rebuild(values[0], children)


def of_schema(node: Tree, steps: int) -> Tree:
    def with_axis(_: Path, kind: schema.Leaf) -> Tree:
        if isinstance(kind, schema.Array):
            return schema.Window(kind.dtype, (steps, *kind.shape))
        if kind == schema.BYTES or isinstance(kind, schema.Image):
            return Axis([kind] * steps)
        return schema.UNKNOWN

    return tree.map_leaves(encoded.unwrapped(node), with_axis)


def _outline(value: Tree) -> str:
    if isinstance(value, dict):
        return f"a dict of {sorted(map(str, value))}"
    if tree.is_branch(value):
        return f"a list of {len(value)}"
    return "empty or a single value"


def _of_leaves(values: list[Tree]) -> Tree:
    if all(isinstance(value, Frame) for value in values):
        return FrameWindow(values)
    if all(isinstance(value, numbers.Number | None) for value in values) and None in values:
        return values  # Collation knows whether the source's nulls are NaN.
    kinds = list(map(schema.kind_of, values))
    arrays = [kind for kind in kinds if isinstance(kind, schema.Array)]
    # Typed labels must keep their types, by which they follow their images.
    if len(arrays) < len(values) or any(map(tv_tensors.kind_of, values)):
        return Axis(values)
    if len({kind.shape for kind in arrays}) > 1:
        return values
    if all(map(schema.is_tensor, values)):
        import torch

        return torch.stack(values)
    try:
        return exact.as_array(values)
    except exact.Rounded as error:
        raise DataError(f"its window has no common type: {error}") from None
