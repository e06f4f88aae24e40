"""Binds typed tensors and Pillow masks to their images, just before a step moves those.

Such labels say what they are, so no `Decode` has to name them. Each follows the nearest image.
"""

from collections.abc import Mapping
from dataclasses import replace

from raydl.core import arguments, schema, tree, tv_tensors
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels import unbound
from raydl.imaging.labels.binding import bind_to_images
from raydl.imaging.labels.bound_field import (
    PALETTE_PHOTOS,
    BoundField,
    ImageRef,
    LostBinding,
    is_label,
    named_as_an_image,
    prefixed,
)
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.masks import Masks
from raydl.imaging.labels.moving import as_lazy_image
from raydl.imaging.labels.per_box import mark_per_box_fields
from raydl.imaging.lazy_image import LazyImage, is_no_images
from raydl.imaging.ops import Size
from raydl.imaging.stacked import with_images_unstacked


def auto_bind(sample: Tree, fields: Fields | None) -> Tree:
    """Binds the labels of the images that `fields` names. With `None`, it binds those of all."""
    if fields:
        sample = with_images_unstacked(fields, sample)
    leaves = dict(tree.leaves(sample))
    labels = unbound.labels_in(leaves)
    if not labels:
        return sample
    if fields is None:
        named = [path for path, leaf in leaves.items() if unbound.is_image(leaf)]
    else:
        named = list(unbound.leaves_within(sample, fields))
        if named and all(path in labels for path in named):
            raise prefixed(f"field {tree.dotted(named[0])!r}", named_as_an_image())

    images = {}
    for path in named:
        leaf = leaves[path]
        if not (path in labels or is_label(leaf) or is_no_images(leaf)):
            images[path] = as_lazy_image(leaf)
    sample = tree.map_leaves(sample, images.get)
    refs = {path: ImageRef(own.image_id or object(), own.size) for path, own in images.items()}
    return auto_bind_to(sample, refs)


def auto_bind_to(sample: Tree, images: Mapping[Path, ImageRef]) -> Tree:
    """Binds the labels of these lazy images. Only those that have labels get their `image_id`."""
    leaves = dict(tree.leaves(sample))
    labels = unbound.labels_in(leaves)
    sizes = _sizes_of_all_images(leaves, labels, images)
    changed: dict[Path, BoundField | LazyImage] = {}
    for path, label in labels.items():
        owners = _nearest_images(path, label, sizes)
        if not any(owner in images for owner in owners):
            continue
        if not all(owner in images for owner in owners):
            raise LostBinding(
                f"{tree.dotted(path)!r} may belong to any of "
                f"{arguments.listed(list(map(tree.dotted, owners)))}. Bind it to one, as in "
                "Decode(field=..., boxes=..., masks=..., keypoints=...)."
            )
        try:
            changed[path] = _bind(label, [images[owner] for owner in owners])
        except ArgumentError as error:
            raise prefixed(f"field {tree.dotted(path)!r}", error) from None
        for owner in owners:
            changed[owner] = replace(leaves[owner], image_id=images[owner].image_id)
    sample = tree.map_leaves(sample, changed.get)
    return mark_per_box_fields(sample, typed_only=True)


def _bind(label: Tree, images: list[ImageRef]) -> BoundField:
    kind = tv_tensors.kind_of(label)
    if kind == "BoundingBoxes":
        return bind_to_images(Boxes(), label, images)
    if kind == "KeyPoints":
        return bind_to_images(Keypoints(), label, images)
    try:
        return bind_to_images(Masks(), label, images)
    except ArgumentError as error:
        # The user has never asked to bind this mask, so the message says how to prevent it.
        message = (
            f"{error} Give it the image's size, or make it a plain array, which no step moves."
        )
        if schema.is_pillow_image(label) and label.mode == "P":
            message += f" {PALETTE_PHOTOS}"
        raise ArgumentError(message) from None


def _sizes_of_all_images(
    leaves: Mapping[Path, Tree], labels: Mapping[Path, Tree], images: Mapping[Path, ImageRef]
) -> dict[Path, Size | None]:
    """Includes the images that the step leaves alone, since a label may belong to one of those."""
    image_names = {unbound.name_of(path) for path in images} - {""} | {"image"}
    sizes: dict[Path, Size | None] = {}
    for path, leaf in leaves.items():
        if path in images:
            sizes[path] = images[path].size
        elif path not in labels and _is_an_image_field(path, leaf, image_names):
            sizes[path] = _size_of(leaf)
    return sizes


def _is_an_image_field(path: Path, leaf: object, image_names: set[str]) -> bool:
    """A file or a plain array counts only if its field has an image's name."""
    if isinstance(leaf, LazyImage) or schema.is_pillow_image(leaf):
        return True
    if tv_tensors.kind_of(leaf) == "Image":
        return True
    is_named = unbound.name_of(path) in image_names or bool(unbound.MAIN_IMAGE.matching(path))
    return is_named and (isinstance(leaf, bytes) or unbound.is_image(leaf))


def _size_of(image: object) -> Size | None:
    if isinstance(image, bytes):
        return None
    return unbound.stated_size(image) or LazyImage.of(image).size


def _nearest_images(path: Path, label: object, sizes: Mapping[Path, Size | None]) -> list[Path]:
    """Finds the images that lie nearest to a label in the tree.

    Among several, the position in a list decides, then the size, and then the name "image".
    """
    depth = max((tree.shared_depth(path, image) for image in sizes), default=0)
    nearest = [image for image in sizes if tree.shared_depth(path, image) == depth]
    stated_size = unbound.stated_size(label)

    def has_the_same_position(image: Path) -> bool:
        position = image[depth + 1 :]
        return bool(position) and path[depth + 1 :][: len(position)] == position

    def has_the_stated_size(image: Path) -> bool:
        return sizes[image] == stated_size

    def is_called_image(image: Path) -> bool:
        return bool(unbound.MAIN_IMAGE.matching(image))

    for test in (has_the_same_position, has_the_stated_size, is_called_image):
        nearest = list(filter(test, nearest)) or nearest
    return nearest
