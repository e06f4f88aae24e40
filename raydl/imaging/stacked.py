"""An array of several images, such as (cameras, C, H, W), is a list of them that stacks again."""

from functools import cache

import numpy as np

from raydl.core import schema, tree, tv_tensors
from raydl.core.tree import Axis, Fields, Path, Tree


def is_stacked(value: Tree) -> bool:
    """Returns whether a value, or a schema's leaf, has more axes than an image."""
    if not (isinstance(value, np.ndarray | schema.Array) or schema.is_tensor(value)):
        return False
    return len(value.shape) > 3 and tv_tensors.kind_of(value) not in tv_tensors.LABELS


def unstacked(value: Tree) -> Tree:
    """Returns an `Axis` for each leading axis of a stacked array, and other values as they are."""
    if not is_stacked(value):
        return value
    if isinstance(value, schema.Array):
        count, *shape = value.shape
        return Axis([unstacked(schema.Array(value.dtype, tuple(shape)))] * (count or 1))
    if tv_tensors.kind_of(value):  # Its type says that the channels come first.
        from torchvision.tv_tensors import Image

        return Axis(unstacked(Image(item)) for item in value)
    return Axis(map(unstacked, value))


def with_images_unstacked(fields: Fields, sample: Tree) -> Tree:
    """Applies `unstacked` to all that `fields` names in a sample or a schema."""

    def unstack(_: Path, part: Tree) -> Tree:
        return tree.map_leaves(part, lambda _, leaf: unstacked(leaf))

    return fields.replace(sample, unstack)


def stacked_if_even(items: Axis) -> Tree:
    """Returns one array or tensor of the items, if they are such and alike."""
    are_tensors = all(map(schema.is_tensor, items))
    are_arrays = all(isinstance(item, np.ndarray) for item in items)
    if (are_tensors or are_arrays) and len({(item.shape, item.dtype) for item in items}) == 1:
        return _stack_tensors(items) if are_tensors else np.stack(items)
    if tree.is_branch(items) and any(schema.is_tensor(leaf) for _, leaf in tree.leaves(items)):
        _show_axes_to_torch()
    return items


def _stack_tensors(items: list[Tree]) -> Tree:
    import torch

    if tv_tensors.kind_of(items[0]) == "BoundingBoxes":  # Their type allows no further axis.
        _show_axes_to_torch()
        return items
    stacked: Tree = torch.stack(items)
    return tv_tensors.like(items[0], stacked)


@cache
def _show_axes_to_torch() -> None:
    """Otherwise, torchvision's transforms would not look into a subclass of `list`."""
    from torch.utils import _pytree

    _pytree.register_pytree_node(
        Axis, lambda items: (list(items), None), lambda items, _: Axis(items)
    )
