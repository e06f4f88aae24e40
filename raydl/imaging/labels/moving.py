"""Gives each bound field of a sample the geometric operations that its image has been given."""

from collections.abc import Hashable
from dataclasses import replace

from raydl.core import tree
from raydl.core.tree import Path, Tree
from raydl.imaging import ops
from raydl.imaging.labels.bound_field import (
    BoundField,
    LostBinding,
    ReturnedImage,
    is_label,
    named_as_an_image,
)
from raydl.imaging.lazy_image import LazyImage
from raydl.imaging.stacked import is_stacked, unstacked

Moves = dict[Hashable, list[ops.Geometric]]  # By the id of the image that was moved.

_UNKNOWN_IMAGE = "unknown"  # The id of an image that any of the sample's labels may belong to.


def as_lazy_image(value: object) -> LazyImage:
    """Returns the image that an image step finds in a field. Refuses a label."""
    if not isinstance(value, BoundField):
        return LazyImage.of(value)
    if not isinstance(value, ReturnedImage):
        value.require_movable()
        raise named_as_an_image()
    image = LazyImage.of(value.value)
    return replace(image, image_id=id_of_returned(value, image.size))


def unstacked_image(value: Tree) -> Tree:
    """Works as `unstacked`. Nobody knows whose labels belong to each of a `Map`'s new images."""
    if not (isinstance(value, ReturnedImage) and is_stacked(value.value)):
        return unstacked(value)
    return tree.map_leaves(unstacked(value.value), lambda _, image: ReturnedImage(image))


def id_of_returned(image: ReturnedImage, size: ops.Size) -> Hashable:
    """Returns the id that a returned image goes on with, now that its size is known."""
    if image.image_id and size == image.size:
        return image.image_id
    return _UNKNOWN_IMAGE


def as_copy(value: object, copy_name: Hashable) -> object:
    """Gives a copy of an image or label a new id, so that each copy moves by itself."""
    if isinstance(value, LazyImage):
        return replace(value, image_id=_id_of_copy(value.image_id, copy_name))
    if not isinstance(value, BoundField):
        return value
    other_images = tuple(
        other._replace(image_id=_id_of_copy(other.image_id, copy_name))
        for other in value.other_images
    )
    image_id = _id_of_copy(value.image_id, copy_name)
    return value.copy_with(image_id=image_id, other_images=other_images)


def move_labels(sample: Tree, moves: Moves) -> Tree:
    """Returns the sample with each bound field moved as its image was."""
    if moves.get(_UNKNOWN_IMAGE):
        require_known_labels(_UNKNOWN_IMAGE, sample)

    def move(path: Path, leaf: object) -> object:
        if not isinstance(leaf, BoundField):
            return leaf
        if leaf.other_images:
            return _move_shared_field(path, leaf, moves)
        for op in moves.get(leaf.image_id, ()):
            leaf = leaf.moved_by(op)
        return leaf

    return tree.map_leaves(sample, move)


def require_known_labels(image_id: Hashable, sample: Tree) -> None:
    """Refuses to move an image if nobody knows which of the sample's labels belong to it."""
    if image_id == _UNKNOWN_IMAGE and any(is_label(leaf) for _, leaf in tree.leaves(sample)):
        raise LostBinding(
            "a Map has returned several images or one of another size, and it is unclear which "
            'labels belong to this one. Say where the image went, as in Map(fn, renames={"image": '
            '"pixels"}), or use Views, or put that Map after the geometric steps.'
        )


def _move_shared_field(path: Path, field: BoundField, moves: Moves) -> BoundField:
    """Moves a field that serves several images, which must all have moved alike."""
    own_ops = moves.get(field.image_id, [])
    for other in field.other_images:
        their_ops = moves.get(other.image_id, [])
        if repr(their_ops) != repr(own_ops) or (own_ops and other.size != field.size):
            field.require_movable()
            raise LostBinding(
                f"{tree.dotted(path)!r} serves several images, which differ in size or move "
                "differently. Give it one entry for each image, or name their list in shared=."
            )
    if not own_ops:
        return field
    for op in own_ops:
        field = field.moved_by(op)
    other_images = tuple(other._replace(size=field.size) for other in field.other_images)
    return field.copy_with(other_images=other_images)


def _id_of_copy(image_id: Hashable, copy_name: Hashable) -> Hashable:
    if image_id in (None, _UNKNOWN_IMAGE):
        return image_id
    return (image_id, copy_name)
