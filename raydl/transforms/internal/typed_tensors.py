"""Hands bound fields to torchvision's v2 transforms as the typed tensors that those move.

A user's function gets boxes and keypoints as NumPy arrays, and may pass them on to a v2 transform
at any depth. So they are converted on their way into one, by a hook that lasts for the call.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raydl.core import tree, tv_tensors
from raydl.core.tree import Tree
from raydl.imaging.labels import coordinates
from raydl.imaging.labels.bound_field import (
    BoundField,
    Boxes,
    Intrinsics,
    Keypoints,
    LostBinding,
    Masks,
)
from raydl.imaging.labels.rebinding import Marked, marked_parts
from raydl.imaging.lazy_image import LazyImage

_V1 = "torchvision.transforms.transforms"
_V2 = "torchvision.transforms.v2"
# Those of the first API that move pixels. A step that changes their number is noticed anyway.
_V1_MOVES = {
    "ElasticTransform",
    "RandAugment",
    "AugMix",
    "AutoAugment",
    "RandomAffine",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomPerspective",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomVerticalFlip",
    "TrivialAugmentWide",
}


def moves_pixels(function: object) -> bool:
    """Whether it is a geometric v2 transform, or one that holds such a transform."""
    if not _is_v2(function):
        return False
    return _is_geometric(function) or any(map(moves_pixels, getattr(function, "transforms", ())))


@contextlib.contextmanager
def typed_on_entry(before: Tree, given: Tree) -> Iterator[None]:
    """`given` is `before` as the user's function sees it."""
    marked = list(marked_parts(before)) if _V2 in sys.modules else []
    if all(isinstance(old, LazyImage) for _, old in marked):
        yield
        return
    known = {id(tree.get(given, path)): old for path, old in marked}
    fills: set[float] = set()  # Those of the masks that torchvision has been given.

    def convert(module: object, inputs: tuple[Any, ...]) -> Any:
        if not _is_v2(module):
            return None
        passed = [known[id(part)] for part in _parts(inputs) if id(part) in known]
        fills.update(old.mask_fill for old in passed if isinstance(old, Masks) and old.mask_fill)
        has_typed_masks = any(tv_tensors.kind_of(part) == "Mask" for part in _parts(inputs))
        if has_typed_masks or any(isinstance(old, Masks) for old in passed):
            _require_the_fill(module, fills)
        if all(isinstance(old, LazyImage) for old in passed):  # The function moves the rest itself.
            return None
        if moves_pixels(module) and any(map(_cannot_follow, passed)):
            raise LostBinding(
                "torchvision cannot move camera matrices, flip_pairs or the labels of a list of "
                "images. Use raydl's own geometric transforms."
            )
        return tree.map_leaves(inputs, lambda _, leaf: _typed(known.get(id(leaf)), leaf))

    with _before_each_module(convert):
        yield


def refusing_moves() -> contextlib.AbstractContextManager[None]:
    """For a function that sees an image without the labels that are bound to it."""

    def refuse(module: object, inputs: tuple[Any, ...]) -> None:
        kind = type(module)
        is_v1_move = kind.__module__.startswith("torchvision.") and kind.__name__ in _V1_MOVES
        if is_v1_move or _is_geometric(module):
            raise LostBinding(
                f"its {kind.__name__} would move the image without its boxes, masks or keypoints. "
                "Use raydl's own geometric transforms, or give Map one of torchvision's v2 itself."
            )

    return _before_each_module(refuse) if _V1 in sys.modules else contextlib.nullcontext()


def _before_each_module(hook: Callable[[object, tuple[Any, ...]], Any]) -> Any:
    """Returns a context in which this thread's torch modules go through `hook`."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    thread = threading.get_ident()

    def in_this_thread(module: object, inputs: tuple[Any, ...]) -> Any:
        return hook(module, inputs) if threading.get_ident() == thread else None

    return register_module_forward_pre_hook(in_this_thread)


def _is_v2(function: object) -> bool:
    return _V2 in sys.modules and isinstance(function, sys.modules[_V2].Transform)


def _is_geometric(function: object) -> bool:
    homes = (f"{_V2}._geometry", f"{_V2}._auto_augment")
    return any(kind.__module__ in homes for kind in type(function).__mro__)


def _require_the_fill(module: Any, mask_fills: set[float]) -> None:
    """torchvision labels the pixels that it adds with its own `fill`."""
    if not (mask_fills and _is_geometric(module) and hasattr(module, "fill")):
        return
    never_pads = getattr(module, "padding", 1) is None and not module.pad_if_needed
    if never_pads or getattr(module, "padding_mode", "constant") != "constant":
        return
    fill = module.fill
    if isinstance(fill, dict):
        fill = fill.get(sys.modules["torchvision.tv_tensors"].Mask, fill.get("others"))
    for wanted in mask_fills:
        if np.any(np.asarray(fill) != wanted):
            raise LostBinding(
                f"{type(module).__name__} would fill masks with {fill}, but mask_fill is "
                f'{wanted:g}. Give it fill={{tv_tensors.Mask: {wanted:g}, "others": 0}}.'
            )


def _parts(node: Tree) -> Iterator[Tree]:
    yield node
    for _, child in tree.children(node) if tree.is_branch(node) else ():
        yield from _parts(child)


def _cannot_follow(old: Marked) -> bool:
    return isinstance(old, list | Intrinsics) or (
        isinstance(old, Keypoints) and bool(old.flip_pairs)
    )


def _key_points_class() -> Any:
    found = getattr(sys.modules["torchvision.tv_tensors"], "KeyPoints", None)
    if found is None:
        raise LostBinding(
            "this torchvision cannot move keypoints. Upgrade it to 0.23, or use raydl's transforms."
        )
    return found


def _typed(old: Marked | None, value: Any) -> Any:
    import torch
    from torchvision.tv_tensors import BoundingBoxes, Image, Mask, Video

    if tv_tensors.kind_of(value):
        return value
    if isinstance(old, LazyImage):
        return (Video if old.is_clip else Image)(value)
    if isinstance(old, Boxes):
        old.require_certainty()
        order = coordinates.order_of(old.box_format).replace("yxyx", "xyxy")
        if order != old.box_format:
            corners = coordinates.to_corners(value, old.box_format, old.size)
            value = coordinates.from_corners(corners, order, old.size).astype(value.dtype)
        return BoundingBoxes(value, format=order.upper(), canvas_size=old.size)
    if isinstance(old, Masks):
        return Mask(value)
    if isinstance(old, Keypoints) and not old.flip_pairs:
        points = value[..., :2]
        if coordinates.is_normalized(old.keypoint_format):
            points = (points * old.size[::-1]).astype(value.dtype)
        return _key_points_class()(points - tv_tensors.HALF_A_PIXEL, canvas_size=old.size)
    if type(old) is BoundField and np.asarray(value).dtype.kind in "biuf":
        return torch.as_tensor(
            value, dtype=torch.int64 if np.size(value) == 0 and isinstance(value, list) else None
        )
    return value
