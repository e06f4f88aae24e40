"""Finds the labels that say what they are, but that no `Decode` has bound to an image.

These are torchvision's typed tensors, and Pillow images whose pixels are class numbers.
"""

import itertools
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from raydl.core import schema, tree, tv_tensors
from raydl.core.tree import Fields, Path, Tree
from raydl.imaging.encoded import mask_pixels
from raydl.imaging.lazy_image import LazyImage, Pixels

MAIN_IMAGE = Fields("image")
MASK_SCHEMA = schema.Array("uint8", (None, None))  # Of a mask that is an image or an image file.
_MASK_WORDS = {"mask", "label", "seg", "segment", "segmentation", "annotation", "trimap", "depth"}
_IMAGE_WORDS = {"image", "img", "photo", "picture", "pixel", "frame", "jpg", "gif"}
# Only as whole names, since "disparity_left" is no image.
_IMAGE_NAMES = {"x", "input", "lr", "hr", "left", "right", "anchor", "positive", "negative"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Converting these to RGB would lose their values: palette indices, bits and wide integers.
_LABEL_MODES = {"P", "1", "I", "I;16", "I;16L", "I;16B"}
_SCALARS = {int, float, bool, str}
_PLAIN = {*_SCALARS, bytes, type(None), np.ndarray}


class ClassNumbers(np.ndarray):
    """The values of a Pillow mask, which are thus still known to be a mask."""


def may_hold_labels(values: list[Any], also: type | tuple[()] = ()) -> bool:
    """A quick look at many samples, or at a column, that spares walking through each.

    Values of the type `also` count as labels too.
    """
    pillow = getattr(sys.modules.get("PIL.Image"), "Image", ())
    while values:
        kinds = set(map(type, values)) - _PLAIN
        below: list[Any] = []
        for kind in kinds:
            if issubclass(kind, (ClassNumbers, also)) or _is_typed_label(kind):
                return True
            if not issubclass(kind, (dict, tuple, list, pillow)):
                continue
            own: list[Any] = [value for value in values if type(value) is kind]
            if issubclass(kind, dict):
                below += itertools.chain.from_iterable(map(dict.values, own))
            elif issubclass(kind, tuple):
                below += itertools.chain.from_iterable(own)
            elif issubclass(kind, list):  # One of numbers or strings may be long.
                rest = (each for each in own if each and type(each[0]) not in _SCALARS)
                below += itertools.chain.from_iterable(filter(tree.is_branch, rest))
            elif not _LABEL_MODES.isdisjoint(image.mode for image in own):
                return True
        values = below
    return False


def labels_in(leaves: Mapping[Path, Any]) -> dict[Path, Any]:
    """Picks the loose labels from the leaves of one sample."""
    return {
        path: leaf
        for path, leaf in leaves.items()
        if _is_typed_label(type(leaf))
        or (isinstance(leaf, ClassNumbers) and leaf.ndim == 2)
        or _is_pillow_mask(path, leaves)
    }


def with_class_numbers(sample: Tree, fields: Fields | None = None) -> Tree:
    """Replaces the Pillow masks of a sample, or those within `fields`, by their values."""
    masks = labels_in(dict(tree.leaves(sample)))

    def numbers(path: Path, leaf: Any) -> Any:
        if path in masks and schema.is_pillow_image(leaf):
            return mask_pixels(leaf).view(ClassNumbers)
        return leaf

    if fields is None:
        return tree.map_leaves(sample, numbers)
    return fields.replace(sample, lambda path, part: tree.map_leaves(part, numbers, path))


def labelled_like(label: Any, values: np.ndarray) -> Any:
    """New values for a loose label must still say what they are."""
    if isinstance(label, ClassNumbers):
        return values.view(ClassNumbers)
    return tv_tensors.like(label, values)


def schema_of(sample: Tree, fields: Tree) -> Tree:
    """Corrects a schema, which takes every Pillow image of the sample for a photo."""
    masks = labels_in(dict(tree.leaves(sample)))

    def corrected(path: Path, leaf: Any) -> Any:
        return MASK_SCHEMA if path in masks and isinstance(leaf, schema.Image) else leaf

    return tree.map_leaves(fields, corrected)


def is_image(value: Any) -> bool:
    """Whether it is decoded pixels, or an array of their dtype and number of channels."""
    if isinstance(value, LazyImage | Pixels) or schema.is_pillow_image(value):
        return True
    typed_as = tv_tensors.kind_of(value)
    if typed_as in tv_tensors.LABELS or getattr(value, "ndim", 0) != 3:
        return False
    kind = schema.kind_of(value)
    if not (isinstance(kind, schema.Array) and kind.dtype in ("uint8", "uint16", "float32")):
        return False
    channels = value.shape[0] if schema.is_tensor(value) else min(value.shape[::2])
    return typed_as == "Image" or channels in (1, 3, 4)


def stated_size(label: Any) -> tuple[int, int] | None:
    """The height and width of the image that a loose label says it belongs to."""
    if schema.is_pillow_image(label):
        return label.height, label.width
    if isinstance(label, ClassNumbers):
        return label.shape[-2], label.shape[-1]
    return tv_tensors.canvas_of(label)


def name_of(path: Path) -> str:
    """The last part that is no position in a list."""
    return next((part for part in reversed(path) if isinstance(part, str)), "")


def _is_typed_label(cls: type) -> bool:
    return tv_tensors.kind_of_class(cls) in tv_tensors.LABELS


def _has_label_mode(value: Any) -> bool:
    return schema.is_pillow_image(value) and value.mode in _LABEL_MODES


def _is_pillow_mask(path: Path, leaves: Mapping[Path, Any]) -> bool:
    """Its field's name decides. Failing that, it is a mask if the sample has a photo for it."""
    image = leaves[path]
    if not _has_label_mode(image) or MAIN_IMAGE.matching(path):
        return False
    if _is_called(path, _MASK_WORDS):
        return True
    if _has_an_image_name(path) or image.format == "GIF":
        return False
    return any(_is_photo_for(path, other, leaves) for other in leaves if other != path)


def _is_photo_for(mask: Path, other: Path, leaves: Mapping[Path, Any]) -> bool:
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
    return name_of(path).lower() in _IMAGE_NAMES or _is_called(path, _IMAGE_WORDS)


def _is_called(path: Path, words: Iterable[str]) -> bool:
    own = {word.lower().removesuffix("s") for word in _WORD.findall(name_of(path))}
    return not own.isdisjoint(words)
