"""Finds the labels that say what they are, but that no step has bound to an image yet.

These are torchvision's typed tensors, and Pillow images whose pixels are class numbers.
"""

import itertools
import re
import sys
from collections.abc import Iterable, Mapping

import numpy as np

from raydl.core import schema, tree, tv_tensors
from raydl.core.tree import Fields, Path, Tree
from raydl.imaging.encoded import mask_pixels
from raydl.imaging.lazy_image import LazyImage, Pixels
from raydl.imaging.ops import Size

MAIN_IMAGE = Fields("image")
MASK_SCHEMA = schema.Array("uint8", (None, None))  # Of a mask that is an image or an image file.

_MASK_WORDS = {"mask", "label", "seg", "segment", "segmentation", "annotation", "trimap", "depth"}
_IMAGE_WORDS = {"image", "img", "photo", "picture", "pixel", "frame", "jpg", "gif"}
# These count only as whole names, since "disparity_left" is no photo.
_IMAGE_NAMES = {"x", "input", "lr", "hr", "left", "right", "anchor", "positive", "negative"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Converting these to RGB would lose their values: palette indices, bits and wide integers.
_LABEL_MODES = {"P", "1", "I", "I;16", "I;16L", "I;16B"}
_SCALAR_TYPES = {int, float, bool, str}
_PLAIN_TYPES = {*_SCALAR_TYPES, bytes, type(None), np.ndarray}


class ClassNumbers(np.ndarray):
    """Holds the values of a Pillow mask. Its type shows that they are still a mask."""


def may_hold_labels(values: list[Tree], also: type | tuple[()] = ()) -> bool:
    """Looks quickly at many samples, or at a column. `False` spares walking through each.

    It goes down one level of all values at a time. Values of the type `also` count as labels.
    """
    pillow_image = getattr(sys.modules.get("PIL.Image"), "Image", ())
    while values:
        next_level: list[Tree] = []
        for kind in set(map(type, values)) - _PLAIN_TYPES:
            if issubclass(kind, (ClassNumbers, also)) or _is_typed_label(kind):
                return True
            if not issubclass(kind, (dict, tuple, list, pillow_image)):
                continue
            of_this_kind: list[Tree] = [value for value in values if type(value) is kind]
            if issubclass(kind, (dict, tuple, list)):
                next_level += _children_of_all(kind, of_this_kind)
            elif not _LABEL_MODES.isdisjoint(image.mode for image in of_this_kind):
                return True
        values = next_level
    return False


def labels_in(leaves: Mapping[Path, Tree]) -> dict[Path, Tree]:
    """Picks the unbound labels from the leaves of one sample."""
    return {
        path: leaf
        for path, leaf in leaves.items()
        if _is_typed_label(type(leaf))
        or (isinstance(leaf, ClassNumbers) and leaf.ndim == 2)
        or _is_pillow_mask(path, leaves)
    }


def with_class_numbers(sample: Tree, fields: Fields | None = None) -> Tree:
    """Replaces the Pillow masks of a sample, or those within `fields`, by their values."""
    labels = labels_in(dict(tree.leaves(sample)))

    def convert(path: Path, leaf: Tree) -> Tree:
        if path in labels and schema.is_pillow_image(leaf):
            return mask_pixels(leaf).view(ClassNumbers)
        return leaf

    if fields is None:
        return tree.map_leaves(sample, convert)
    return fields.replace(sample, lambda path, part: tree.map_leaves(part, convert, path))


def labelled_like(label: object, values: np.ndarray) -> Tree:
    """Gives new values the type of an unbound label, so that they still say what they are."""
    if isinstance(label, ClassNumbers):
        return values.view(ClassNumbers)
    return tv_tensors.like(label, values)


def schema_of(sample: Tree, fields: Tree) -> Tree:
    """Corrects a schema, which takes every Pillow image of the sample for a photo."""
    labels = labels_in(dict(tree.leaves(sample)))

    def correct(path: Path, leaf: schema.Leaf) -> schema.Leaf:
        if path in labels and isinstance(leaf, schema.Image):
            return MASK_SCHEMA
        return leaf

    return tree.map_leaves(fields, correct)


def is_image(value: Tree) -> bool:
    """Returns whether it is a decoded image, or an array with the dtype and channels of one."""
    if isinstance(value, LazyImage | Pixels) or schema.is_pillow_image(value):
        return True
    typed_as = tv_tensors.kind_of(value)
    if typed_as in tv_tensors.LABELS or getattr(value, "ndim", 0) != 3:
        return False
    kind = schema.kind_of(value)
    if not (isinstance(kind, schema.Array) and kind.dtype in ("uint8", "uint16", "float32")):
        return False
    if typed_as == "Image":
        return True
    if schema.is_tensor(value):
        return value.shape[0] in (1, 3, 4)
    return min(value.shape[0], value.shape[2]) in (1, 3, 4)


def stated_size(label: Tree) -> Size | None:
    """Returns the size of the image that an unbound label says it belongs to."""
    if schema.is_pillow_image(label):
        return label.height, label.width
    if isinstance(label, ClassNumbers):
        return label.shape[-2], label.shape[-1]
    return tv_tensors.canvas_of(label)


def name_of(path: Path) -> str:
    """Returns the last part of a path that is no position in a list, or else ""."""
    return next((part for part in reversed(path) if isinstance(part, str)), "")


def leaves_within(sample: Tree, fields: Fields) -> dict[Path, Tree]:
    """Returns the leaves of the parts that `fields` names."""
    leaves: dict[Path, Tree] = {}
    fields.replace(sample, lambda path, part: leaves.update(tree.leaves(part, path)))
    return leaves


def _children_of_all(kind: type, branches: list[Tree]) -> Iterable[Tree]:
    if issubclass(kind, dict):
        return itertools.chain.from_iterable(map(dict.values, branches))
    if issubclass(kind, tuple):
        return itertools.chain.from_iterable(branches)
    # A list of numbers or strings may be long, and its first item tells quickly.
    nested = (each for each in branches if each and type(each[0]) not in _SCALAR_TYPES)
    return itertools.chain.from_iterable(filter(tree.is_branch, nested))


def _is_typed_label(cls: type) -> bool:
    return tv_tensors.kind_of_class(cls) in tv_tensors.LABELS


def _has_label_mode(value: Tree) -> bool:
    return schema.is_pillow_image(value) and value.mode in _LABEL_MODES


def _is_pillow_mask(path: Path, leaves: Mapping[Path, Tree]) -> bool:
    """The field's name decides. Failing that, it is a mask if the sample has a photo for it."""
    image = leaves[path]
    if not _has_label_mode(image) or MAIN_IMAGE.matching(path):
        return False
    if _name_has_any_of(path, _MASK_WORDS):
        return True
    if _has_an_image_name(path) or image.format == "GIF":
        return False
    return any(_is_photo_for(path, other, leaves) for other in leaves if other != path)


def _is_photo_for(mask: Path, other: Path, leaves: Mapping[Path, Tree]) -> bool:
    if not is_image(leaves[other]):
        return False
    is_same_list = mask[:-1] == other[:-1] and len(mask) > 1 and isinstance(mask[-1], int)
    if is_same_list:  # As the frames of a sequence are.
        return False
    if not _has_label_mode(leaves[other]):
        return True
    is_named_photo = bool(MAIN_IMAGE.matching(other)) or _has_an_image_name(other)
    return is_named_photo and leaves[mask].mode == "P"


def _has_an_image_name(path: Path) -> bool:
    return name_of(path).lower() in _IMAGE_NAMES or _name_has_any_of(path, _IMAGE_WORDS)


def _name_has_any_of(path: Path, words: Iterable[str]) -> bool:
    own_words = {word.lower().removesuffix("s") for word in _WORD.findall(name_of(path))}
    return not own_words.isdisjoint(words)
