"""Finds the fields with an entry for each box, where `Decode(per_box=...)` has not named them."""

from functools import partial

from raydl.core import tree
from raydl.core.tree import Tree
from raydl.imaging.labels.bound_field import BoundField, LostBinding, PerBoxValues, is_label
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.masks import Masks

_USUAL_NAMES = ("labels", "area", "iscrowd")  # Those of torchvision's detection datasets.


def mark_per_box_fields(sample: Tree, typed_only: bool = False) -> Tree:
    """Marks the fields beside boxes that have an entry for each by torchvision's conventions."""
    for path, leaf in list(tree.leaves(sample)):
        if not isinstance(leaf, Boxes) or leaf.value.ndim != 2:
            continue
        if leaf.typed_original is not None or not typed_only:
            sample = tree.update(sample, path[:-1], partial(_mark_siblings, leaf))
    return sample


def require_per_box_fields(sample: Tree, boxes: Boxes) -> None:
    """Before the number of boxes changes, refuses what look like their classes but would stay."""
    leaves = dict(tree.leaves(sample))
    count = len(boxes.value)
    if not count or any(_is_plain_per_box_field(leaf, boxes) for leaf in leaves.values()):
        return
    for path, leaf in leaves.items():
        if length_of(leaf) == count and length_of(leaf[0]) is None:
            raise LostBinding(
                f"{tree.dotted(path)!r} seems to have an entry for each box, and would no longer "
                "fit them. Name it in Decode(boxes=..., per_box=...)."
            )


def length_of(value: Tree) -> int | None:
    """Returns the length of an array, or of a list of numbers or strings. Otherwise `None`."""
    is_list = isinstance(value, list) and not tree.is_branch(value)
    if is_list or getattr(value, "ndim", 0) > 0:
        return len(value)
    return None


def _is_plain_per_box_field(leaf: object, boxes: Boxes) -> bool:
    if not is_label(leaf) or leaf.image_id != boxes.image_id:
        return False
    return leaf.per_box and leaf.typed_original is None


def _mark_siblings(boxes: Boxes, parent: Tree) -> Tree:
    siblings = dict(tree.children(parent))
    for name, value in siblings.items():
        if isinstance(value, BoundField):
            if value.image_id == boxes.image_id and _has_an_entry_for_each_box(name, value, boxes):
                siblings[name] = value.copy_with(per_box=True)
            continue
        stands_for_labels = "labels" not in siblings and str(name).endswith("_labels")
        if (name in _USUAL_NAMES or stands_for_labels) and length_of(value) == len(boxes.value):
            siblings[name] = PerBoxValues(value, boxes.image_id, boxes.size, per_box=True)
    return tree.rebuild(parent, list(siblings.values()))


def _has_an_entry_for_each_box(name: str | int, label: BoundField, boxes: Boxes) -> bool:
    count = len(boxes.value)
    if isinstance(label, Keypoints):
        return label.value.ndim == 3 and len(label.value) == count
    if not (isinstance(label, Masks) and label.is_stack and len(label.planes) == count):
        return False
    # A single plane may as well hold the classes of the whole image.
    return name == "masks" or (label.typed_original is not None and count != 1)
