"""Binds loose labels to their images, just before a step moves those."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from raydl.core import arguments, schema, tree, tv_tensors
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.binding import ImageRef, bound_to
from raydl.imaging.labels.bound_field import (
    PALETTE_PHOTOS,
    BoundField,
    Boxes,
    Keypoints,
    LostBinding,
    Masks,
    as_lazy_image,
    is_label,
    named_as_an_image,
    prefixed,
)
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.imaging.ops import Size

_KINDS = {"BoundingBoxes": Boxes, "KeyPoints": Keypoints}
_PER_BOX_NAMES = ("labels", "area", "iscrowd")  # Those of torchvision's detection datasets.


def adopt(sample: Tree, fields: Fields | None) -> Tree:
    """Binds what belongs to the images that `fields` names, or to any image."""
    leaves = dict(tree.leaves(sample))
    labels = unbound.labels_in(leaves)
    if not labels:
        return sample
    if fields is None:
        named = [path for path, leaf in leaves.items() if unbound.is_image(leaf)]
    else:
        named = []
        fields.replace(sample, lambda at, part: named.extend(dict(tree.leaves(part, at))))
        if named and all(path in labels for path in named):
            raise prefixed(f"field {tree.dotted(named[0])!r}", named_as_an_image())
    images = {
        path: as_lazy_image(leaves[path])
        for path in named
        if path not in labels and not (is_label(leaves[path]) or is_no_images(leaves[path]))
    }
    leaders = {path: ImageRef(own.image_id or object(), own.size) for path, own in images.items()}
    for path, image in images.items():
        sample = tree.update(sample, path, lambda _, image=image: image)  # type: ignore[misc]
    return adopt_by(sample, leaders)


def adopt_by(sample: Tree, leaders: Mapping[Path, ImageRef]) -> Tree:
    """Binds what belongs to the images at these paths. Only those with labels get a `image_id`."""
    leaves = dict(tree.leaves(sample))
    labels = unbound.labels_in(leaves)
    names = {unbound.name_of(path) for path in leaders} | {"image"}
    images = {
        path: leaders[path].size if path in leaders else _size_of(leaf)
        for path, leaf in leaves.items()
        if path in leaders or (path not in labels and _is_rival(path, leaf, names))
    }
    changed: dict[Path, Any] = {}
    for path, label in labels.items():
        owners = _owners(path, label, images)
        if not any(owner in leaders for owner in owners):
            continue
        if not all(owner in leaders for owner in owners):
            raise LostBinding(
                f"{tree.dotted(path)!r} may belong to any of "
                f"{arguments.listed(list(map(tree.dotted, owners)))}. Bind it to one, as in "
                "Decode(field=..., boxes=..., masks=..., keypoints=...)."
            )
        kind = _KINDS.get(tv_tensors.kind_of(label) or "", Masks)
        first, *others = (leaders[owner] for owner in owners)
        try:
            changed[path] = bound_to(first, kind(None, None, (0, 0)), label, others)
        except ArgumentError as error:
            problem = _with_the_ways_on(error, label) if kind is Masks else error
            raise prefixed(f"field {tree.dotted(path)!r}", problem) from None
        changed |= {at: replace(leaves[at], image_id=leaders[at].name) for at in owners}
    sample = tree.map_leaves(sample, lambda path, leaf: changed.get(path, leaf))
    return with_per_box_fields(sample, lambda boxes: boxes.model is not None)


def with_per_box_fields(sample: Tree, applies: Callable[[Boxes], bool] = lambda _: True) -> Tree:
    """Marks the fields beside boxes that have an entry for each by torchvision's conventions."""
    for path, boxes in list(tree.leaves(sample)):
        if isinstance(boxes, Boxes) and boxes.value.ndim == 2 and applies(boxes):
            sample = tree.update(sample, path[:-1], partial(_marked_beside, boxes))
    return sample


def require_per_box_fields(sample: Tree, boxes: Boxes) -> None:
    """Before the number of boxes changes, refuses what look like their classes but would stay."""
    leaves = dict(tree.leaves(sample))
    bound = (leaf for leaf in leaves.values() if is_label(leaf) and leaf.image_id == boxes.image_id)
    count = len(boxes.value)
    if not count or any(each.per_box and each.model is None for each in bound):
        return
    for path, leaf in leaves.items():
        if _length(leaf) == count and _length(leaf[0]) is None:
            raise LostBinding(
                f"{tree.dotted(path)!r} seems to have an entry for each box, and would no longer "
                "fit them. Name it in Decode(boxes=..., per_box=...)."
            )


def _with_the_ways_on(error: ArgumentError, mask: Any) -> ArgumentError:
    """For a mask of another size than its image, which the user has never asked to bind."""
    message = f"{error} Give it the image's size, or make it a plain array, which no step moves."
    if schema.is_pillow_image(mask) and mask.mode == "P":
        message += f" {PALETTE_PHOTOS}"
    return ArgumentError(message)


def _marked_beside(boxes: Boxes, parent: Tree) -> Tree:
    names = [name for name, _ in tree.children(parent)]
    has_labels = "labels" in names

    def marked(name: object, value: Any) -> Any:
        if isinstance(value, BoundField):
            if value.per_box:
                return value
            is_per_box = value.image_id == boxes.image_id and _has_an_entry_a_box(
                name, value, boxes
            )
            return replace(value, per_box=True) if is_per_box else value
        is_usual = name in _PER_BOX_NAMES or (not has_labels and str(name).endswith("_labels"))
        if is_usual and _length(value) == len(boxes.value):
            return BoundField(value, boxes.image_id, boxes.size, per_box=True)
        return value

    return tree.rebuild(parent, [marked(name, value) for name, value in tree.children(parent)])


def _has_an_entry_a_box(name: object, label: BoundField, boxes: Boxes) -> bool:
    count = len(boxes.value)
    if isinstance(label, Keypoints):
        return label.value.ndim == 3 and len(label.value) == count
    if not isinstance(label, Masks) or label.count != count:
        return False
    # One plane may as well be the classes of the whole image.
    return name == "masks" or (label.model is not None and count != 1)


def _owners(path: Path, label: Any, images: Mapping[Path, Size | None]) -> list[Path]:
    """The nearest images in the tree. Position, size and name decide among those, in this order."""
    depth = max((_shared_depth(path, image) for image in images), default=0)
    owners = [image for image in images if _shared_depth(path, image) == depth]
    size = unbound.stated_size(label)

    def is_at_the_same_position(image: Path) -> bool:
        position = image[depth + 1 :]
        return bool(position) and path[depth + 1 :][: len(position)] == position

    def is_the_main_one(image: Path) -> bool:
        return bool(unbound.MAIN_IMAGE.matching(image))

    for test in (is_at_the_same_position, lambda image: images[image] == size, is_the_main_one):
        owners = list(filter(test, owners)) or owners
    return owners


def _shared_depth(first: Path, second: Path) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((depth for depth, (a, b) in pairs if a != b), 0)


def _is_rival(path: Path, leaf: Any, names: set[str]) -> bool:
    """Whether it is an image that the step leaves alone. A bare array needs an image's name."""
    if isinstance(leaf, LazyImage) or schema.is_pillow_image(leaf):
        return True
    if tv_tensors.kind_of(leaf) == "Image":
        return True
    is_named = unbound.name_of(path) in names - {""} or bool(unbound.MAIN_IMAGE.matching(path))
    return is_named and (isinstance(leaf, bytes) or unbound.is_image(leaf))


def _size_of(value: Any) -> Size | None:
    if isinstance(value, bytes):
        return None
    return unbound.stated_size(value) or LazyImage.of(value).size


def _length(value: Any) -> int | None:
    """Of an array, or of a list of numbers or strings."""
    is_list = isinstance(value, list) and not tree.is_branch(value)
    return len(value) if is_list or getattr(value, "ndim", 0) > 0 else None
