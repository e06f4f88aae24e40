"""Binds images and labels again after a user's function, which is given plain values.

The first rule that applies says where an image or a bound field has gone:

1. Where `Map(renames=...)` says.
2. It has stayed, if the result still has a value at its path.
3. A label is each new field that has exactly its values. An image is the only new image.

If a label is still missing, any other new array may be that label in another form. Such an array
is delivered as it is, but a step that would have to move it raises an error.
"""

from collections.abc import Hashable, Iterator, Mapping
from functools import partial

import numpy as np

from raydl.core import arguments, schema, tree, tv_tensors
from raydl.core.tree import Axis, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels.bound_field import (
    BoundField,
    ImageRef,
    LostBinding,
    PerBoxValues,
    ReturnedImage,
    are_entries,
)
from raydl.imaging.labels.coordinates import Coordinates
from raydl.imaging.labels.per_box import length_of
from raydl.imaging.labels.unbound import is_image
from raydl.imaging.lazy_image import LazyImage, Pixels
from raydl.imaging.ops import Size
from raydl.imaging.stacked import is_stacked

Image = LazyImage | ReturnedImage
Label = BoundField | list[BoundField]  # A list has an entry for each image or frame.
Renames = Mapping[str, str | None]  # From one dotted path to another, or to `None` if dropped.


def check_renames(renames: object) -> Renames:
    """Checks the argument of `Map`. A position in a tuple may be given as a number."""
    if renames is None:
        return {}
    if not isinstance(renames, Mapping) or not all(map(_is_new_name, renames.values())):
        raise ArgumentTypeError(
            f'renames takes a dict like {{"boxes": "corners", "masks": None}}, not {renames!r}.'
        )
    return {str(old): None if new is None else str(new) for old, new in renames.items()}


def rebind(before: Tree, rendered: Tree, result: Tree, whole: bool, renames: Renames) -> Tree:
    """Returns a function's result with lazy images and bound fields in it.

    Args:
        before: The sample, or the part of it that the function works on, before rendering.
        rendered: The same after rendering. The function was given a copy of this.
        whole: Whether that is the whole sample, so that the function could move the labels too.
    """
    parts = dict(images_and_labels(before))
    declared = _declared_paths(renames, rendered, result)
    result = _with_axes_again(before, rendered, result, declared)
    images: dict[Path, Image] = {}  # These two are by their paths in the result.
    labels: dict[Path, Label] = {}
    missing: dict[Path, Image | Label] = {}
    for path, part in parts.items():
        new_path = _follow(path, declared)
        if new_path is None:
            continue
        if not tree.has(result, new_path):
            missing[path] = part
        elif not isinstance(part, Image):
            labels[new_path] = part
        elif tree.is_branch(tree.get(result, new_path)):
            missing[path] = part
        else:
            images[new_path] = part

    sizes: dict[Hashable, Size] = {}
    for path, image in images.items():
        result = tree.update(result, path, partial(_rebind_image, image, whole, sizes))
    for path, label in labels.items():
        result = tree.update(result, path, partial(_rebind_label, label, sizes))
    if any(_is_bound(part) for part in missing.values()):
        found = _NewFields(rendered, set(parts), result, sizes).find(missing)
        result = tree.map_leaves(result, found.get)
    return result


def images_and_labels(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Image | Label]]:
    """Yields the lazy images and bound fields of a sample, with their paths."""
    if isinstance(node, LazyImage | BoundField) or are_entries(node):
        yield path, node
    elif tree.is_branch(node):
        for name, child in tree.children(node):
            yield from images_and_labels(child, (*path, name))


def with_new_pixels(old: LazyImage, pixels: np.ndarray, may_resize: bool) -> LazyImage:
    """Returns an image of the HWC pixels that a user's code has made, with the old one's labels."""
    if pixels.ndim not in (3, 3 + old.is_clip):
        raise ArgumentError(f"expected an HWC image, but got shape {pixels.shape}.")
    size = (pixels.shape[-3], pixels.shape[-2])
    if old.image_id and size != old.size and not may_resize:
        raise ArgumentError(
            "it changed the size of an image whose boxes or masks cannot follow. Use raydl's "
            "geometric transforms, or a Map over the whole sample that moves them too."
        )
    kind = schema.Image(pixels.shape[-1], pixels.dtype.name)
    image = LazyImage(pixels, old.origin_mode, size, kind, image_id=old.image_id)
    image.original_size = old.original_size or old.size
    return image


def _is_new_name(name: object) -> bool:
    return name is None or isinstance(name, str | int)


def _declared_paths(renames: Renames, given: Tree, result: Tree) -> dict[Path, Path | None]:
    paths: dict[Path, Path | None] = {}
    for old_name, new_name in renames.items():
        old_path = _path_of(old_name, given, "is given")
        paths[old_path] = None if new_name is None else _path_of(new_name, result, "returns")
    return paths


def _path_of(name: str, sample: Tree, verb: str) -> Path:
    """Finds the leaf or branch that has a dotted name."""
    paths = [path for path, _ in tree.leaves(sample)]
    for path in paths:
        for depth in range(1, len(path) + 1):
            if tree.dotted(path[:depth]) == name:
                return path[:depth]
    raise LostBinding(
        f"renames names {name!r}, but the fields that the function {verb} are "
        f"{arguments.listed(list(map(tree.dotted, paths)), 40)}."
    )


def _follow(path: Path, declared: Mapping[Path, Path | None]) -> Path | None:
    """Returns the path that a field has if it, or a branch that holds it, is renamed."""
    for depth in range(len(path), 0, -1):
        if path[:depth] in declared:
            start = declared[path[:depth]]
            return None if start is None else start + path[depth:]
    return path


def _with_axes_again(
    before: Tree, rendered: Tree, result: Tree, declared: Mapping[Path, Path | None], at: Path = ()
) -> Tree:
    """Makes an `Axis` again of what stands in the place of one: a list, or a stacked array.

    A plain list of images with labels becomes one too, if the function has stacked it.
    """
    if not (tree.is_branch(before) or isinstance(before, Axis)):
        return result
    path = _follow(at, declared)
    if isinstance(before, list) and path is not None and tree.has(result, path):
        result = tree.update(result, path, partial(_as_axis, before, rendered))
    if tree.is_branch(before) and not are_entries(before):
        for name, child in tree.children(before):
            if isinstance(child, dict | tuple | list):
                result = _with_axes_again(child, rendered[name], result, declared, (*at, name))
    return result


def _as_axis(before: list[Tree], rendered: Tree, value: Tree) -> Tree:
    is_axis = isinstance(before, Axis)
    if isinstance(value, list):
        return Axis(value) if is_axis else value
    parts = [part for _, part in images_and_labels(before)]
    if not parts or length_of(value) != len(before):
        return value
    if not (is_axis or (schema.is_tensor(value) and is_stacked(value) and _is_bound(parts[0]))):
        return value
    item_path, item = next(tree.leaves(rendered))
    if isinstance(item, Pixels) and item.is_photo:
        has_the_axes = getattr(value, "ndim", 0) == len(item_path) + len(item.shape)
        return Axis(value) if has_the_axes else value
    return value if are_entries(before) else Axis(value)


def _rebind_image(old: Image, whole: bool, sizes: dict[Hashable, Size], value: Tree) -> Tree:
    """Takes what stands in an image's place for that image, and notes its size in `sizes`."""
    if isinstance(old, LazyImage) and (is_image(value) or _is_clip_like(old, value)):
        image = with_new_pixels(old, _channels_last(value), may_resize=whole)
        sizes[old.image_id] = image.size
        return image
    if _is_bound(old) and (_has_pixels(value) or isinstance(value, bytes)):
        return ReturnedImage(value, old.image_id, old.size)
    return value


def _rebind_label(old: Label, sizes: Mapping[Hashable, Size], value: Tree) -> Label:
    def rebind_one(field: BoundField, new_value: object) -> BoundField:
        size = sizes.get(field.image_id) or tv_tensors.canvas_of(new_value) or field.size
        return field.copy_with(size=size).rebind(new_value)

    if isinstance(old, list):
        pairs = zip(old, value, strict=True)
        return tree.rebuild(old, [rebind_one(field, entry) for field, entry in pairs])
    return rebind_one(old, value)


class _NewFields:
    """Searches the arrays that a function has added for the images and labels that it removed."""

    def __init__(
        self, given: Tree, bound_paths: set[Path], result: Tree, sizes: Mapping[Hashable, Size]
    ) -> None:
        self._given = dict(tree.leaves(given))
        self._bound_paths = bound_paths
        self._sizes = sizes
        self._found: dict[Path, BoundField] = {}
        self._unexplained = {
            path: leaf
            for path, leaf in tree.leaves(result)
            if _is_array(leaf) and path not in self._given
        }

    def find(self, missing: Mapping[Path, Image | Label]) -> dict[Path, BoundField]:
        """Returns a bound field for each new path that holds, or may hold, a missing part."""
        images = [part for part in missing.values() if isinstance(part, Image) and _is_bound(part)]
        labels = {path: part for path, part in missing.items() if not isinstance(part, Image)}
        lost = self._find_copies(labels)
        if images:
            self._find_images(images)
        if lost:
            self._set_aside_other_fields()
            self._mark_as_doubtful(lost)
        return self._found

    def _explain(self, path: Path, field: BoundField) -> None:
        self._found[path] = field
        del self._unexplained[path]

    def _find_copies(self, labels: Mapping[Path, Label]) -> dict[Path, Label]:
        """Binds the new fields that equal a label. Returns the labels that have no such copy."""
        fields = {
            path: label
            for path, label in labels.items()
            if isinstance(label, BoundField) and not self._image_was_resized(label)
        }
        values = {path: _as_array(self._given.get(path)) for path in fields}
        lost = dict(labels)
        for new_path, leaf in list(self._unexplained.items()):
            array = _as_array(leaf)
            equal = [path for path in values if _is_copy(fields[path], values[path], array)]
            # Two cameras may have one matrix, and then its values do not tell whose this is.
            is_ambiguous = array.size and len({fields[path].image_id for path in equal}) > 1
            if equal and not is_ambiguous:
                self._explain(new_path, fields[equal[0]].rebind(leaf))
                for path in equal:
                    lost.pop(path, None)
        return lost

    def _image_was_resized(self, label: BoundField) -> bool:
        return self._sizes.get(label.image_id, label.size) != label.size

    def _find_images(self, images: list[Image]) -> None:
        paths = [path for path, leaf in self._unexplained.items() if is_image(leaf)]
        if not paths:  # It may have an unusual dtype or number of channels, or be stacked.
            leaves = self._unexplained.items()
            paths = [path for path, leaf in leaves if _has_pixels(leaf) or is_stacked(leaf)]
        image_id = images[0].image_id if len(paths) == len(images) == 1 else None
        for path in paths:
            self._explain(path, ReturnedImage(self._unexplained[path], image_id, images[0].size))

    def _set_aside_other_fields(self) -> None:
        """Leaves out typed labels, which say what they are, and copies of unbound fields."""
        plain_values = [
            _as_array(leaf)
            for path, leaf in self._given.items()
            if _is_array(leaf) and not {path, path[:-1]} & self._bound_paths
        ]
        for path, leaf in list(self._unexplained.items()):
            array = _as_array(leaf)
            is_copy = any(np.array_equal(array, values) for values in plain_values)
            if is_copy or tv_tensors.kind_of(leaf) in tv_tensors.LABELS:
                del self._unexplained[path]

    def _mark_as_doubtful(self, lost: Mapping[Path, Label]) -> None:
        for path, leaf in list(self._unexplained.items()):
            possible = {at: label for at, label in lost.items() if _may_have_become(label, leaf)}
            if possible:
                self._explain(path, _doubtful_field(path, leaf, possible))


def _may_have_become(label: Label, leaf: object) -> bool:
    """Coordinates and masks can take any form. A value for each box keeps its length."""
    if isinstance(label, PerBoxValues):
        return length_of(leaf) == length_of(label.value)
    is_text = _as_array(leaf).dtype.kind in "SU"
    return not is_text


def _doubtful_field(path: Path, value: object, possible: Mapping[Path, Label]) -> BoundField:
    fields: list[BoundField] = []
    for label in possible.values():
        fields += label if isinstance(label, list) else [label]
    names = [tree.dotted(at) for at in possible]
    old_name = names[0]
    new_name = tree.dotted(path)
    doubt = (
        f"a Map has removed {arguments.listed(names)} and added {new_name!r}, which has other "
        "values, so it is unclear whether that must follow the image. Say where each went, as in "
        f"Map(fn, renames={{{old_name!r}: {new_name!r}}}), with None for a field that is dropped. "
        "Or put that Map after the geometric steps."
    )
    never_moves = all(isinstance(field, PerBoxValues) for field in fields)
    kind = PerBoxValues if never_moves else BoundField
    images = {field.image_id: ImageRef(field.image_id, field.size) for field in fields}
    first, *others = images.values()
    return kind(
        value,
        first.image_id,
        first.size,
        per_box=any(field.per_box for field in fields),
        other_images=() if never_moves else tuple(others),
        doubt=doubt,
    )


def _is_bound(part: Image | Label) -> bool:
    return not isinstance(part, LazyImage) or part.image_id is not None


def _is_copy(label: BoundField, values: np.ndarray, other: np.ndarray) -> bool:
    # Coordinates of another dtype would be delivered as floats again.
    if isinstance(label, Coordinates) and other.dtype != values.dtype:
        return False
    return np.array_equal(values, other)


def _as_array(leaf: object) -> np.ndarray:
    if isinstance(leaf, Pixels):
        return leaf.chw()
    try:
        return np.asarray(leaf)
    except (TypeError, ValueError):  # It is ragged, or has a dtype that NumPy lacks.
        return np.array(None)


def _is_array(leaf: object) -> bool:
    return length_of(leaf) is not None or schema.is_pillow_image(leaf)


def _has_pixels(leaf: object) -> bool:
    """Returns whether an image step could take it for an image."""
    if tv_tensors.kind_of(leaf) in tv_tensors.LABELS:
        return False
    return getattr(leaf, "ndim", 0) in (2, 3) or schema.is_pillow_image(leaf)


def _is_clip_like(old: LazyImage, value: Tree) -> bool:
    has_frames = old.is_clip and schema.is_tensor(value) and value.ndim == 4 and len(value) > 0
    return has_frames and is_image(value[0])


def _channels_last(image: Tree) -> np.ndarray:
    if schema.is_tensor(image):
        return np.moveaxis(image.numpy(force=True), -3, -1)
    return np.asarray(LazyImage.of(image).origin)
