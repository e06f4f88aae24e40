"""Gives bound labels to torchvision's transforms as typed tensors, and refuses what cannot follow.

If `Map` is given a transform that is torchvision's own throughout, all is known before the call:
its steps are checked, and its input is converted.

A user's own function gets boxes and keypoints as NumPy arrays, and may pass them on to a transform
that it makes on the spot. Only a hook on torch's modules can see that call. The hook exists while
such a function works on a sample with labels, and does nothing in other threads.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import numpy as np

from raydl.core import tree, tv_tensors
from raydl.core.tree import Path, Tree
from raydl.imaging.labels import formats
from raydl.imaging.labels.bound_field import LostBinding, PerBoxValues, is_label
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.crop_corner import CropCorner, cannot_follow
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.masks import Masks
from raydl.imaging.labels.rebinding import Image, Label, images_and_labels
from raydl.imaging.lazy_image import LazyImage

_PACKAGE = "torchvision.transforms"
_V2 = "torchvision.transforms.v2"
# The transforms of the first API that move pixels. A change of size is noticed anyway.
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
    """Returns whether it is a geometric v2 transform, or a v2 transform that holds one."""
    return _is_v2(function) and any(map(_is_geometric_v2, _steps_of(function)))


@contextlib.contextmanager
def argument_for(
    function: object, before: Tree, given: Tree, has_labels_outside: bool
) -> Iterator[Tree]:
    """Yields what to call a user's function with. The call must be made inside the context.

    Args:
        before: A sample or a part of one, with its lazy images and bound fields.
        given: The same in plain values.
        has_labels_outside: Whether an image in that part has labels that the function cannot see.
    """
    if _PACKAGE not in sys.modules:
        yield given
        return
    bridge = _Bridge(before, given, has_labels_outside)
    if not (bridge.has_labels or has_labels_outside):
        yield given
    elif all(map(_is_torchvisions_own, _steps_of(function))):
        yield bridge.prepare(list(_steps_of(function)), given)
    else:
        with _before_each_module(lambda module, inputs: bridge.prepare([module], inputs)):
            yield given


class _Bridge:
    """Knows the bound field behind each plain value that a user's function was given."""

    def __init__(self, before: Tree, given: Tree, has_labels_outside: bool) -> None:
        parts = images_and_labels(before)
        self._parts_by_id = dict(_by_id_of_value(given, path, part) for path, part in parts)
        self._has_labels_outside = has_labels_outside
        self._mask_fills: set[float] = set()  # Those of the masks that torchvision has been given.
        self.has_labels = any(not isinstance(part, Image) for part in self._parts_by_id.values())

    def prepare(self, steps: list[object], inputs: Tree) -> Tree:
        """Returns the inputs as these steps need them. Refuses steps that would lose a label."""
        if self._has_labels_outside:
            for step in steps:
                _refuse_a_move(step)
        if not any(map(_is_v2, steps)):
            return inputs

        nodes = list(_nodes_of(inputs))
        parts = (self._parts_by_id.get(id(node)) for node in nodes)
        labels = [part for part in parts if part is not None and not isinstance(part, Image)]
        masks = [label for label in labels if isinstance(label, Masks)]
        self._mask_fills.update(label.mask_fill for label in masks if label.states_its_fill)
        if masks or any(tv_tensors.kind_of(node) == "Mask" for node in nodes):
            for step in steps:
                _require_the_fill(step, self._mask_fills)
        if not labels:  # The function moves them itself.
            return inputs
        if any(map(moves_pixels, steps)):
            for label in labels:
                _require_that_it_can_follow(label)
        return tree.map_leaves(inputs, lambda _, leaf: self._typed(leaf))

    def _typed(self, value: Tree) -> Tree:
        import torch
        from torchvision import tv_tensors as types

        part = self._parts_by_id.get(id(value))
        if tv_tensors.kind_of(value):
            return value
        if isinstance(part, LazyImage):
            return types.Video(value) if part.is_clip else types.Image(value)
        if isinstance(part, Boxes):
            return _typed_boxes(part, value)
        if isinstance(part, Masks):
            return types.Mask(value)
        if isinstance(part, Keypoints) and not part.flip_pairs:
            return _typed_keypoints(part, value)
        if isinstance(part, PerBoxValues) and np.asarray(value).dtype.kind in "biuf":
            is_empty_list = isinstance(value, list) and not np.size(value)
            return torch.as_tensor(value, dtype=torch.int64 if is_empty_list else None)
        return value


def _by_id_of_value(given: Tree, path: Path, part: Image | Label) -> tuple[int, Image | Label]:
    """The items of an `Axis` may have been stacked into one value."""
    while not tree.has(given, path):
        path = path[:-1]
        part = [part] if is_label(part) else part
    return id(tree.get(given, path)), part


def _typed_boxes(boxes: Boxes, value: np.ndarray) -> Tree:
    from torchvision.tv_tensors import BoundingBoxes

    boxes.require_movable()
    order = formats.order_of(boxes.box_format).replace("yxyx", "xyxy")
    if order != boxes.box_format:
        corners = formats.to_corners(value, boxes.box_format, boxes.size)
        value = formats.from_corners(corners, order, boxes.size).astype(value.dtype)
    return BoundingBoxes(value, format=order.upper(), canvas_size=boxes.size)


def _typed_keypoints(keypoints: Keypoints, value: np.ndarray) -> Tree:
    from torchvision import tv_tensors as types

    if not hasattr(types, "KeyPoints"):
        raise LostBinding(
            "this torchvision cannot move keypoints. Upgrade it to 0.23, or use raydl's transforms."
        )
    points = value[..., :2]
    if formats.is_normalized(keypoints.keypoint_format):
        points = (points * keypoints.size[::-1]).astype(value.dtype)
    return types.KeyPoints(points - tv_tensors.HALF_A_PIXEL, canvas_size=keypoints.size)


def _refuse_a_move(step: object) -> None:
    kind = type(step)
    is_v1_move = kind.__module__.startswith(_PACKAGE) and kind.__name__ in _V1_MOVES
    if is_v1_move or _is_geometric_v2(step):
        raise LostBinding(
            f"its {kind.__name__} would move the image without its boxes, masks or keypoints. "
            "Use raydl's own geometric transforms, or give Map one of torchvision's v2 itself."
        )


def _require_that_it_can_follow(label: Label) -> None:
    if isinstance(label, CropCorner):
        raise cannot_follow("torchvision")
    has_flip_pairs = isinstance(label, Keypoints) and label.flip_pairs
    if isinstance(label, list | Intrinsics) or has_flip_pairs:
        raise LostBinding(
            "torchvision cannot move camera matrices, flip_pairs or the labels of a list of "
            "images. Use raydl's own geometric transforms."
        )
    label.require_movable()


def _require_the_fill(step: Tree, mask_fills: set[float]) -> None:
    """torchvision labels the pixels that it adds with its own `fill`, which must be `mask_fill`."""
    if not (mask_fills and _is_geometric_v2(step) and hasattr(step, "fill")):
        return
    never_pads = getattr(step, "padding", 1) is None and not step.pad_if_needed
    if never_pads or getattr(step, "padding_mode", "constant") != "constant":
        return
    fill = step.fill
    if isinstance(fill, dict):
        fill = fill.get(sys.modules["torchvision.tv_tensors"].Mask, fill.get("others"))
    if len(np.unique(list(mask_fills))) > 1:
        raise LostBinding(
            f"{type(step).__name__} has one fill for all masks, but mask_fill gives them several. "
            "Use raydl's own geometric transforms."
        )
    for wanted in mask_fills:
        if fill is None or not np.allclose(fill, wanted, rtol=0, atol=0, equal_nan=True):
            raise LostBinding(
                f"{type(step).__name__} would fill masks with {fill}, but mask_fill is "
                f'{wanted:g}. Give it fill={{tv_tensors.Mask: {wanted:g}, "others": 0}}.'
            )


@contextlib.contextmanager
def _before_each_module(change: Callable[[object, Tree], Tree]) -> Iterator[None]:
    """Lets `change` replace the inputs of each torch module that this thread calls."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    thread = threading.get_ident()

    def hook(module: object, inputs: Tree) -> Tree:
        if threading.get_ident() != thread:
            return None
        return change(module, inputs)

    with register_module_forward_pre_hook(hook):
        yield


def _steps_of(function: object) -> Iterator[object]:
    """Yields a function, and if it is a container such as `Compose`, all that it holds."""
    yield function
    if _is_v2(function) or _is_torchvisions_own(function):
        for step in getattr(function, "transforms", ()):
            yield from _steps_of(step)


def _nodes_of(node: Tree) -> Iterator[Tree]:
    yield node
    if tree.is_branch(node):
        for _, child in tree.children(node):
            yield from _nodes_of(child)


def _is_torchvisions_own(step: object) -> bool:
    """A subclass is not, and neither is a `Lambda`, since both run a user's code."""
    kind = type(step)
    return kind.__module__.startswith(_PACKAGE) and kind.__name__ != "Lambda"


def _is_v2(step: object) -> bool:
    return _V2 in sys.modules and isinstance(step, sys.modules[_V2].Transform)


def _is_geometric_v2(step: object) -> bool:
    homes = (f"{_V2}._geometry", f"{_V2}._auto_augment")
    return any(kind.__module__ in homes for kind in type(step).__mro__)
