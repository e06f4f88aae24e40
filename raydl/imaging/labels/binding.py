"""Binds boxes, masks, keypoints and cameras to the images that they lie beside."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments, schema, tree
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging import options
from raydl.imaging.labels import coordinates, unbound
from raydl.imaging.labels.bound_field import (
    BoundField,
    Boxes,
    Intrinsics,
    Keypoints,
    Masks,
    prefixed,
)
from raydl.imaging.ops import Geometric, Size

Names = str | Sequence[str] | None


class ImageRef(NamedTuple):
    name: Hashable  # Its image's `image_id`.
    size: Size
    upright: tuple[Geometric, ...] = ()  # The turn that its EXIF orientation is about to cause.


def bound_to(
    leader: ImageRef, template: BoundField, value: object, others: Sequence[ImageRef] = ()
) -> BoundField:
    """Binds a value to an image, and to `others` that must then move as that does."""
    template = template.copy_with(
        image_id=leader.name,
        size=leader.size,
        others=tuple((other.name, other.size) for other in others),
    )
    canvas = unbound.stated_size(value)
    turned = reduce(lambda size, op: op.output_size(size), leader.upright, leader.size)
    if canvas != turned or canvas == leader.size:
        return template.starting_with(value)
    # It says that it was drawn on the upright image. Each step of the turn is its own inverse.
    bound = replace(template, size=turned).starting_with(value)
    return reduce(BoundField.after, reversed(leader.upright), bound)


class Binding:
    """`templates` has a follower without a value for each field name. Boxes are bound first."""

    def __init__(self, templates: Mapping[str, BoundField]) -> None:
        ordered = sorted(templates.items(), key=lambda item: not isinstance(item[1], Boxes))
        self._templates = {name: (Fields(name), template) for name, template in ordered}

    @classmethod
    def named(
        cls,
        boxes: str | None,
        box_format: str,
        per_box: Names,
        masks: Names,
        keypoints: Names,
        intrinsics: Names,
        mask_fill: float,
        flip_pairs: object,
        keypoint_format: str = "xy",
    ) -> "Binding":
        """From the arguments of `Decode`."""
        box_format = arguments.choice("box_format", box_format, coordinates.BOX_FORMATS)
        arguments.choice("keypoint_format", keypoint_format, coordinates.KEYPOINT_FORMATS)
        kinds = {
            BoundField: arguments.names("per_box", per_box or ()),
            Boxes: arguments.names("boxes", boxes or ()),
            Masks: arguments.names("masks", masks or ()),
            Keypoints: arguments.names("keypoints", keypoints or ()),
            Intrinsics: arguments.names("intrinsics", intrinsics or ()),
        }
        if len(kinds[Boxes]) > 1 or (per_box and not boxes):
            raise ArgumentError("boxes must name one field, and per_box needs it.")
        pairs = _pairs(flip_pairs)
        if pairs and not keypoints:
            raise ArgumentError("flip_pairs needs keypoints.")
        settings: dict[str, Any] = {
            "box_format": box_format,
            "keypoint_format": keypoint_format,
            "mask_fill": arguments.number("mask_fill", mask_fill),
            "flip_pairs": pairs,
        }
        return cls(
            {
                name: kind(None, None, (0, 0), name in kinds[BoundField], **settings)
                for kind, names in kinds.items()
                for name in names
            }
        )

    def __bool__(self) -> bool:
        return bool(self._templates)

    def check(self, fields: Tree, parts: list[Path]) -> Tree:
        for path in parts:
            for name, (_, template) in self._templates.items():
                fields = self._replace_sibling(fields, path, name, partial(_as_bound, template))
        return fields

    def bind(
        self,
        sample: Tree,
        parts: list[Path],
        leaders: Mapping[Path, ImageRef],
        per_frame: Collection[str] = (),
    ) -> Tree:
        """`parts` are the images or lists of them, and `leaders` has each single image."""
        for path in sorted(parts, key=len, reverse=True):  # So that each takes what lies nearest.
            own = {at[len(path) :]: each for at, each in leaders.items() if at[: len(path)] == path}
            beside = [leaders[at] for at in parts if at[:-1] == path[:-1] and at in leaders]
            are_boxes_split: list[bool] = []
            for name, (_, template) in self._templates.items():
                bind = partial(_bound, template, own, beside, are_boxes_split)
                if name in per_frame:
                    bind = partial(_bound_to_frames, template, leaders[path])
                sample = self._replace_sibling(sample, path, name, bind)
        return sample

    def _replace_sibling(
        self, sample: Tree, path: Path, name: str, change: Callable[[Any], Any]
    ) -> Tree:
        def in_parent(parent: Tree) -> Tree:
            if isinstance(parent, dict) and name in parent:
                return {**parent, name: change(parent[name])}
            return self._templates[name][0].replace(parent, lambda _, value: change(value))

        try:
            return tree.update(sample, path[:-1], in_parent)
        except ArgumentError as error:
            raise prefixed(f"{name!r} beside {tree.dotted(path)!r}", error) from None


def _bound(
    template: BoundField,
    own: dict[Path, ImageRef],
    beside: list[ImageRef],
    are_boxes_split: list[bool],
    value: Any,
) -> Tree:
    """With an entry for each image, each follows its own. Otherwise the images must move alike."""
    if not own or isinstance(next(tree.leaves(value), (0, 0))[1], BoundField):
        return value

    leaders = list(own.values())
    if isinstance(value, dict) and {(name,) for name in value} == own.keys():
        are_boxes_split.append(isinstance(template, Boxes))
        return {name: bound_to(own[(name,)], template, entry) for name, entry in value.items()}
    # For separate fields, only boxes and matrices show by their shape that there is one for each.
    each = beside if () in own and isinstance(template, Boxes | Intrinsics) else leaders
    if template.per_box and not isinstance(template, Boxes):
        each = beside if () in own else leaders
        is_split = any(are_boxes_split) and len(value) == len(each)
    else:
        is_split = len(each) > 1 and _has_one_for_each(template, value, len(each))
    if not is_split:
        return bound_to(leaders[0], template, value, leaders[1:])
    are_boxes_split.append(isinstance(template, Boxes))
    template = replace(template, is_entry=True)
    return [bound_to(leader, template, entry) for leader, entry in zip(each, value, strict=True)]


def _bound_to_frames(template: BoundField, leader: ImageRef, entries: Any) -> Tree:
    bound = replace(template, image_id=leader.name, size=leader.size, is_entry=True)
    return list(map(bound.starting_with, entries))


def _has_one_for_each(template: BoundField, value: Any, count: int) -> bool:
    def is_whole(entry: Any) -> bool:
        if isinstance(entry, bytes | dict) or schema.is_pillow_image(entry):
            return isinstance(template, Masks)
        return np.ndim(entry) >= 2 or np.shape(entry) == (0,)

    is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) == count and all(map(is_whole, value))


def _as_bound(template: BoundField, leaf: Tree) -> Tree:
    """Boxes and points come in any number, and `Padded` pads the axes that may vary."""
    is_file = leaf == schema.BYTES or (isinstance(leaf, dict) and leaf.keys() == {"bytes", "path"})
    if isinstance(template, Masks):
        if is_file or isinstance(leaf, schema.Image):
            return unbound.MASK_SCHEMA
        if tree.is_branch(leaf):
            return tree.rebuild(leaf, [_as_bound(template, own) for _, own in tree.children(leaf)])
    is_array = isinstance(leaf, schema.Array) and leaf.shape not in ((), (0,))
    return schema.Array(leaf.dtype, (None, *leaf.shape[1:])) if is_array else leaf


def _pairs(given: object) -> tuple[tuple[int, int], ...]:
    pairs = [options.several(pair) for pair in ([] if given is None else options.several(given))]
    points = [arguments.integer("flip_pairs", point) for pair in pairs for point in pair]
    if any(len(pair) != 2 for pair in pairs) or len(set(points)) < len(points):
        raise ArgumentError(f"flip_pairs must be pairs that name no point twice, not {given!r}.")
    return tuple(zip(points[::2], points[1::2], strict=True))
