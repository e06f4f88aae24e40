"""Hands bound fields to torchvision's v2 transforms as the typed tensors that those move.

A user's function gets boxes and keypoints as NumPy arrays, and may pass them on to a v2 transform
at any depth. So they are converted on their way into one, by a hook that lasts for the call.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from raydl.core import tree
from raydl.core.tree import Tree
from raydl.imaging.followers import Boxes, Follower, Intrinsics, Keypoints, LostBinding, Masks
from raydl.imaging.picture import Picture
from raydl.imaging.rebinding import Marked, marked_parts

_V2 = "torchvision.transforms.v2"
_HALF_A_PIXEL = 0.5  # torchvision counts a keypoint from the middle of the first pixel.


def moves_pixels(function: object) -> bool:
    """Whether it is a geometric v2 transform, or one that holds such a transform."""
    if _V2 not in sys.modules or not isinstance(function, sys.modules[_V2].Transform):
        return False
    is_own = any(
        kind.__module__ in (f"{_V2}._geometry", f"{_V2}._auto_augment")
        for kind in type(function).__mro__
    )
    return is_own or any(map(moves_pixels, getattr(function, "transforms", ())))


@contextlib.contextmanager
def typed_on_entry(before: Tree, given: Tree) -> Iterator[None]:
    """`given` is `before` as the user's function sees it."""
    marked = list(marked_parts(before)) if _V2 in sys.modules else []
    if all(isinstance(old, Picture) for _, old in marked):
        yield
        return
    from torch.nn.modules.module import register_module_forward_pre_hook

    known, thread = {id(tree.get(given, path)): old for path, old in marked}, threading.get_ident()

    def convert(module: object, inputs: tuple[Any, ...]) -> Any:
        if threading.get_ident() != thread or not isinstance(module, sys.modules[_V2].Transform):
            return None
        passed = [known[id(part)] for part in _parts(inputs) if id(part) in known]
        if all(isinstance(old, Picture) for old in passed):  # The function moves the rest itself.
            return None
        if moves_pixels(module) and any(map(_cannot_follow, passed)):
            raise LostBinding(
                "torchvision cannot move camera matrices, flip_pairs or the labels of a list of "
                "images. Use raydl's own geometric transforms."
            )
        return tree.map_leaves(inputs, lambda _, leaf: _typed(known.get(id(leaf)), leaf))

    with register_module_forward_pre_hook(convert):
        yield


def untyped(before: Tree, result: Tree) -> Tree:
    """Keypoints get their origin back, and the columns that torchvision does not take."""
    for path, old in marked_parts(before) if _V2 in sys.modules else ():
        if isinstance(old, Keypoints) and tree.has(result, path):
            new = tree.get(result, path)
            if isinstance(new, sys.modules["torchvision.tv_tensors"].KeyPoints):
                points = np.concatenate([new.numpy() + _HALF_A_PIXEL, old.value[..., 2:]], axis=-1)
                result = tree.update(result, path, lambda _, points=points: points)  # type: ignore[misc]
    return result


def _parts(node: Tree) -> Iterator[Tree]:
    yield node
    for _, child in tree.children(node) if tree.is_branch(node) else ():
        yield from _parts(child)


def _cannot_follow(old: Marked) -> bool:
    return isinstance(old, list | Intrinsics) or (
        isinstance(old, Keypoints) and bool(old.flip_pairs)
    )


def _typed(old: Marked | None, value: Any) -> Any:
    import torch
    from torchvision import tv_tensors

    if isinstance(old, Picture):
        return (tv_tensors.Video if old.is_clip else tv_tensors.Image)(value)
    if isinstance(old, Boxes):
        return tv_tensors.BoundingBoxes(value, format=old.box_format.upper(), canvas_size=old.size)
    if isinstance(old, Masks):
        return tv_tensors.Mask(value)
    if isinstance(old, Keypoints) and not old.flip_pairs:
        return tv_tensors.KeyPoints(value[..., :2] - _HALF_A_PIXEL, canvas_size=old.size)
    if type(old) is Follower and np.asarray(value).dtype.kind in "biuf":
        return torch.as_tensor(
            value, dtype=torch.int64 if np.size(value) == 0 and isinstance(value, list) else None
        )
    return value
