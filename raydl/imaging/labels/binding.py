"""Binds the fields that `Decode` and `DecodeVideo` name to the images that they lie beside."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from raydl.core import arguments, schema, tree
from raydl.core.tree import Axis, Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging import options
from raydl.imaging.labels import formats, unbound
from raydl.imaging.labels.bound_field import (
    BoundField,
    ImageRef,
    LostBinding,
    PerBoxValues,
    prefixed,
)
from raydl.imaging.labels.boxes import Boxes
from raydl.imaging.labels.intrinsics import Intrinsics
from raydl.imaging.labels.keypoints import Keypoints
from raydl.imaging.labels.masks import Masks

Names = str | Sequence[str] | None
MaskFill = float | Mapping[str, float]


class Binding:
    """Knows which fields hold labels of which kind. It is false if it has none to bind."""

    def __init__(self, templates: Mapping[str, BoundField]) -> None:
        # Boxes come first, since their shape tells how the `per_box` fields are laid out.
        names = sorted(templates, key=lambda name: not isinstance(templates[name], Boxes))
        self._templates = {name: templates[name] for name in names}
        self._fields = {name: Fields(name) for name in names}

    @classmethod
    def named(
        cls,
        boxes: str | None,
        box_format: str,
        per_box: Names,
        masks: Names,
        keypoints: Names,
        intrinsics: Names,
        mask_fill: MaskFill,
        flip_pairs: object,
        keypoint_format: str = "xy",
    ) -> Binding:
        """Checks the arguments of `Decode`, and makes a binding of them."""
        arguments.choice("box_format", box_format, formats.BOX_FORMATS)
        arguments.choice("keypoint_format", keypoint_format, formats.KEYPOINT_FORMATS)
        # A name that stands twice gets the later kind: masks may be `per_box` too.
        names_by_kind: dict[type[BoundField], tuple[str, ...]] = {
            PerBoxValues: arguments.names("per_box", per_box or ()),
            Boxes: arguments.names("boxes", boxes or ()),
            Masks: arguments.names("masks", masks or ()),
            Keypoints: arguments.names("keypoints", keypoints or ()),
            Intrinsics: arguments.names("intrinsics", intrinsics or ()),
        }
        if len(names_by_kind[Boxes]) > 1 or (per_box and not boxes):
            raise ArgumentError("boxes must name one field, and per_box needs it.")
        pairs = _parse_flip_pairs(flip_pairs)
        if pairs and not keypoints:
            raise ArgumentError("flip_pairs needs keypoints.")
        fills = _parse_fills(mask_fill, names_by_kind[Masks])

        templates = {}
        for kind, names in names_by_kind.items():
            for name in names:
                templates[name] = kind(
                    per_box=name in names_by_kind[PerBoxValues],
                    box_format=box_format,
                    keypoint_format=keypoint_format,
                    mask_fill=fills.get(name, 0),
                    states_its_fill=isinstance(mask_fill, Mapping) or bool(fills.get(name)),
                    flip_pairs=pairs,
                )
        if not isinstance(mask_fill, Mapping):
            _refuse_a_class_fill_for_depth(fills)
        return cls(templates)

    def __bool__(self) -> bool:
        return bool(self._templates)

    def check(self, fields: Tree, image_fields: list[Path]) -> Tree:
        """Returns the schema after binding. Raises `ArgumentError` if a field is missing."""
        for path in image_fields:
            for name, template in self._templates.items():
                fields = self._replace_sibling(fields, path, name, partial(_bound_schema, template))
        return fields

    def bind(
        self,
        sample: Tree,
        image_fields: list[Path],
        images: Mapping[Path, ImageRef],
        per_frame: Collection[str] = (),
    ) -> Tree:
        """Binds a sample's labels.

        Args:
            image_fields: The paths of the fields that hold an image, or a list or dict of images.
            images: Each single image, by its path.
            per_frame: The fields that have an entry for each frame of a clip.
        """
        # The deepest fields come first, so that each takes the labels that lie nearest to it.
        for path in sorted(image_fields, key=len, reverse=True):
            image_field = _ImageField(sample, path, image_fields, images)
            for name, template in self._templates.items():
                if name in per_frame:
                    bind = partial(_bind_to_frames, template, images[path])
                else:
                    bind = partial(image_field.bind, template)
                sample = self._replace_sibling(sample, path, name, bind)
        return sample

    def _replace_sibling(
        self, sample: Tree, path: Path, name: str, change: Callable[[Tree], Tree]
    ) -> Tree:
        """Changes the field `name` that lies beside `path`, or below one of its siblings."""

        def change_in(parent: Tree) -> Tree:
            if isinstance(parent, dict) and name in parent:
                return {**parent, name: change(parent[name])}
            return self._fields[name].replace(parent, lambda _, value: change(value))

        try:
            return tree.update(sample, path[:-1], change_in)
        except ArgumentError as error:
            raise prefixed(f"{name!r} beside {tree.dotted(path)!r}", error) from None


def bind_to_images(template: BoundField, value: object, images: Sequence[ImageRef]) -> BoundField:
    """Binds a value to the first of the images. The others must then move as that one does."""
    image = images[0]
    template = template.copy_with(
        image_id=image.image_id, size=image.size, other_images=tuple(images[1:])
    )
    upright_size = image.size
    for op in image.to_upright:
        upright_size = op.output_size(upright_size)
    if upright_size == image.size or unbound.stated_size(value) != upright_size:
        return template.bind(value)

    # Its size says that it was drawn on the upright image, so it is turned back to the stored one.
    bound = template.copy_with(size=upright_size).bind(value)
    for op in reversed(image.to_upright):  # Each of these operations undoes itself.
        bound = bound.moved_by(op)
    return bound


class _ImageField:
    """Binds labels to one field of a sample, which holds an image or a list or dict of images."""

    def __init__(
        self, sample: Tree, path: Path, image_fields: list[Path], images: Mapping[Path, ImageRef]
    ) -> None:
        self._is_square_window = path not in images and _is_square_window(tree.get(sample, path))
        depth = len(path)
        self._images = {at[depth:]: image for at, image in images.items() if at[:depth] == path}
        self._boxes_have_entries = False
        # A label may have an entry for each image of this field. Where that is a single image, it
        # may have one for each of the image fields that lie side by side, as "left" and "right" do.
        self._group = list(self._images.values())
        if path in images:
            siblings = [at for at in image_fields if at[:-1] == path[:-1]]
            self._group = [images[at] for at in siblings if at in images]

    def bind(self, template: BoundField, value: Tree) -> Tree:
        """Binds each entry to its own image, or else the whole value to all images."""
        if not self._images or _is_bound(value):
            return value
        if isinstance(value, dict) and {(name,) for name in value} == self._images.keys():
            self._boxes_have_entries |= isinstance(template, Boxes)
            return {
                name: bind_to_images(template, entry, [self._images[(name,)]])
                for name, entry in value.items()
            }
        if self._is_square_window:
            self._require_cameras_first(template, value)
        if not self._has_an_entry_for_each_image(template, value):
            return self._bind_along_lists(template, value, self._images)
        self._boxes_have_entries |= isinstance(template, Boxes)
        template = template.copy_with(is_entry=True)
        pairs = zip(value, self._group, strict=True)
        entries = [bind_to_images(template, entry, [image]) for entry, image in pairs]
        return Axis(entries) if isinstance(value, Axis) else entries

    def _require_cameras_first(self, template: BoundField, value: Tree) -> None:
        """A window's frames lie inside a list of cameras, but outside an array of them."""
        count = len({path[0] for path in self._images})
        is_list_of_cameras = type(value) is list and tree.is_branch(value)
        if is_list_of_cameras or not self._has_entries(template, value, count):
            return
        if all(self._has_entries(template, entry, count) for entry in value):
            raise LostBinding(
                f"with {count} cameras and {count} frames, it is unclear which of its axes is "
                "which. Store it as the images are, as a list with an array for each camera."
            )

    def _bind_along_lists(
        self, template: BoundField, value: Tree, images: Mapping[Path, ImageRef]
    ) -> Tree:
        """Binds a value that may have an entry for each item of one of the images' nested lists.

        So K of shape (cameras, 3, 3) serves all frames of each camera.
        """
        is_nested = any(len(path) > 1 for path in self._images)
        for groups in _groups_by_level(images) if is_nested else ():
            if not self._has_entries(template, value, len(groups)):
                continue
            self._boxes_have_entries |= isinstance(template, Boxes)
            template = template.copy_with(is_entry=True)
            pairs = zip(value, groups, strict=True)
            return Axis(self._bind_along_lists(template, entry, group) for entry, group in pairs)
        return bind_to_images(template, value, list(images.values()))

    def _has_entries(self, template: BoundField, value: Tree, count: int) -> bool:
        is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if not is_sequence or len(value) != count:
            return False
        if template.per_box and not isinstance(template, Boxes):
            has_lists = all(isinstance(entry, list) or np.ndim(entry) for entry in value)
            return self._boxes_have_entries and has_lists
        return all(_is_a_whole_label(template, entry) for entry in value)

    def _has_an_entry_for_each_image(self, template: BoundField, value: Tree) -> bool:
        count = len(self._group)
        if template.per_box and not isinstance(template, Boxes):
            return self._boxes_have_entries and len(value) == count
        # For separate fields, only boxes and matrices show by their shape that they have entries.
        if () in self._images and not isinstance(template, Boxes | Intrinsics):
            return False
        return (count > 1 or isinstance(value, Axis)) and self._has_entries(template, value, count)


def _is_square_window(images: Tree) -> bool:
    """Returns whether it is a list of cameras, each with as many frames as there are cameras."""
    if type(images) not in (list, tuple) or len(images) < 2:
        return False
    return all(isinstance(frames, Axis) and len(frames) == len(images) for frames in images)


def _groups_by_level(images: Mapping[Path, ImageRef]) -> Iterator[list[dict[Path, ImageRef]]]:
    """Groups the images by their item in each of their lists, from the outermost on."""
    for level in range(min(map(len, images))):
        groups: dict[str | int, dict[Path, ImageRef]] = {}
        for path, image in images.items():
            rest = path[:level] + path[level + 1 :]
            groups.setdefault(path[level], {})[rest] = image
        yield list(groups.values())


def _is_bound(value: Tree) -> bool:
    for _, first_leaf in tree.leaves(value):
        if isinstance(first_leaf, BoundField) and first_leaf.is_in_3d:
            raise LostBinding("a 3D step has named it too. Put Decode before that step.")
        return isinstance(first_leaf, BoundField)
    return False


def _is_a_whole_label(template: BoundField, entry: Tree) -> bool:
    """Returns whether an entry holds all labels of an image, and not just one box or row."""
    if isinstance(entry, bytes | dict) or schema.is_pillow_image(entry):
        return isinstance(template, Masks)
    has_entries = isinstance(entry, list) and tree.is_branch(entry)
    if has_entries and all(_is_a_whole_label(template, inner) for inner in entry):
        return True
    return np.ndim(entry) >= 2 or np.shape(entry) == (0,)


def _bind_to_frames(template: BoundField, clip: ImageRef, entries: Tree) -> Tree:
    template = template.copy_with(image_id=clip.image_id, size=clip.size, is_entry=True)
    return [template.bind(entry) for entry in entries]


def _bound_schema(template: BoundField, leaf: Tree) -> Tree:
    """Returns a label's schema after binding. Its first axis may vary, so `Padded` pads that."""
    if isinstance(template, Masks):
        is_wrapped_file = isinstance(leaf, dict) and leaf.keys() == {"bytes", "path"}
        if leaf == schema.BYTES or is_wrapped_file or isinstance(leaf, schema.Image):
            return unbound.MASK_SCHEMA
        if tree.is_branch(leaf):
            entries = [_bound_schema(template, entry) for _, entry in tree.children(leaf)]
            return tree.rebuild(leaf, entries)
    if isinstance(leaf, schema.Array) and leaf.shape not in ((), (0,)):
        return schema.Array(leaf.dtype, (None, *leaf.shape[1:]))
    return leaf


def _parse_fills(given: MaskFill, masks: Sequence[str]) -> dict[str, float]:
    """Returns each mask's fill. One that a dict leaves out has 0."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(masks, _parse_fill(given))
    if unknown := [name for name in given if name not in masks]:
        raise ArgumentError(
            f"mask_fill names {arguments.listed(unknown)}, but masks= has "
            f"{arguments.listed(masks) or 'none'}."
        )
    return {name: _parse_fill(given.get(name, 0)) for name in masks}


def _parse_fill(fill: object) -> float:
    is_nan = isinstance(fill, float | np.floating) and math.isnan(fill)
    return math.nan if is_nan else arguments.number("mask_fill", fill)


def _refuse_a_class_fill_for_depth(fills: Mapping[str, float]) -> None:
    depths = [name for name in fills if re.search("depth|disparity", name.lower())]
    if depths and len(depths) < len(fills) and fills[depths[0]] > 0:
        own = {name: 0 if name in depths else fill for name, fill in fills.items()}
        raise ArgumentError(
            f"mask_fill={fills[depths[0]]:g} would also pad {arguments.listed(depths)}, where it "
            f"looks like a distance. Give each mask its own, as in mask_fill={own}."
        )


def _parse_flip_pairs(given: object) -> tuple[tuple[int, int], ...]:
    if given is None:
        return ()
    pairs = [options.several(pair) for pair in options.several(given)]
    points = [arguments.integer("flip_pairs", point) for pair in pairs for point in pair]
    if any(len(pair) != 2 for pair in pairs) or len(set(points)) < len(points):
        raise ArgumentError(f"flip_pairs must be pairs that name no point twice, not {given!r}.")
    return tuple(zip(points[::2], points[1::2], strict=True))
