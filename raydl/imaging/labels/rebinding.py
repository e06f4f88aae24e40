"""After a user's function, finds the images and bound fields again in what it returned."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from raydl.core import schema, tree, tv_tensors
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging import ops
from raydl.imaging.labels.bound_field import BoundField, Boxes, Lost, Masks, Stray, are_entries
from raydl.imaging.labels.unbound import is_image
from raydl.imaging.lazy_image import LazyImage, Pixels

Marked = LazyImage | BoundField | list[BoundField]


def rebind(before: Tree, rendered: Tree, result: Tree, whole: bool) -> Tree:
    """What is still in its place goes on as it was. `rendered` is what the function was given."""
    marked = dict(marked_parts(before))
    sizes: dict[Any, ops.Size] = {}

    def continued(path: Path, value: Any) -> Any:
        old = marked.get(path)
        if not isinstance(old, LazyImage) or not (is_image(value) or _is_clip(old, value)):
            return value
        is_chw = schema.is_tensor(value) and value.ndim > 2
        pixels = (
            np.moveaxis(value.numpy(force=True), -3, -1) if is_chw else LazyImage.of(value).origin
        )
        image = continued_as(old, np.asarray(pixels), may_resize=whole)
        sizes[old.image_id] = image.size
        return image

    def holding(old: Any, value: Any) -> Tree:
        if isinstance(old, list):
            return [holding(*pair) for pair in zip(old, value, strict=True)]
        size = sizes.get(old.image_id) or tv_tensors.canvas_of(value) or old.size
        return replace(old, size=size).returned_as(value)

    result = tree.map_leaves(result, continued)
    gone = {path: old for path, old in marked.items() if not tree.has(result, path)}
    if whole and gone and not all(isinstance(old, LazyImage) for old in marked.values()):
        result = _find_moved(gone, rendered, result, sizes)
    for path, old in marked.items():
        if not isinstance(old, LazyImage) and path not in gone:
            result = tree.update(result, path, partial(holding, old))
    return result


def marked_parts(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Marked]]:
    if isinstance(node, LazyImage | BoundField) or are_entries(node):
        yield path, node
    elif tree.is_branch(node):
        for name, child in tree.children(node):
            yield from marked_parts(child, (*path, name))


def continued_as(old: LazyImage, pixels: np.ndarray, may_resize: bool) -> LazyImage:
    if pixels.ndim not in (3, 3 + old.is_clip):
        raise ArgumentError(f"expected an HWC image, but got shape {pixels.shape}.")
    size = (pixels.shape[-3], pixels.shape[-2])
    if old.image_id and size != old.size and not may_resize:
        raise ArgumentError(
            "it changed the size of an image whose boxes or masks cannot follow. Use raydl's "
            "geometric transforms, or a Map over the whole sample that moves them too."
        )
    kind = schema.Image(pixels.shape[-1], pixels.dtype.name)
    return LazyImage(pixels, old.origin_mode, size, kind, image_id=old.image_id)


def _find_moved(
    gone: dict[Path, Marked], rendered: Tree, result: Tree, sizes: dict[Any, ops.Size]
) -> Tree:
    """A new field with a bound one's values is that field. One that is only like it may be, and so
    must not be left behind by a later step."""
    new = {
        path: leaf
        for path, leaf in tree.leaves(result)
        if not tree.has(rendered, path) and _may_be_marked(leaf)
    }
    found: dict[Path, Tree] = {}
    missing = []
    for where, old in gone.items():
        if isinstance(old, LazyImage):
            continue
        values, copies = _values(tree.get(rendered, where)), {}
        if isinstance(old, BoundField) and sizes.get(old.image_id, old.size) == old.size:
            copies = {p: old.returned_as(v) for p, v in new.items() if _is_copy(old, values, v)}
        found = copies | found
        if not copies:
            missing.append((where, old[0] if isinstance(old, list) else old, values))

    new_images = [path for path, leaf in new.items() if path not in found and is_image(leaf)]
    images = [old for old in gone.values() if isinstance(old, LazyImage) and old.image_id]
    for path in new_images if images else ():
        leader = images[0].image_id if len(new_images) == len(images) == 1 else None
        found[path] = Stray(new[path], leader, images[0].size)

    for where, old, values in missing:
        for path, leaf in new.items():
            if path not in found and _is_like(old, values, _values(leaf)):
                found[path] = Lost(
                    leaf, old.image_id, old.size, old.per_box, was=(where, type(old))
                )
    return tree.map_leaves(result, lambda path, leaf: found.get(path, leaf))


def _is_copy(old: BoundField, values: np.ndarray, leaf: object) -> bool:
    """Binding makes floats of coordinates, so only such floats can be bound as they are."""
    own = _values(leaf)
    keeps_its_type = type(old) in (BoundField, Masks) or own.dtype == values.dtype
    return keeps_its_type and np.array_equal(own, values)


def _is_like(old: BoundField, values: np.ndarray, other: np.ndarray) -> bool:
    if isinstance(old, Masks):
        return other.shape[-2:] == values.shape[-2:]
    if isinstance(old, Boxes):
        return other.ndim >= 2 and other.shape[-1] in (4, 5, 6)  # With a label or score, perhaps.
    return other.shape[:-1] == values.shape[:-1] if values.ndim > 1 else other.shape == values.shape


def _values(leaf: Any) -> np.ndarray:
    try:
        return leaf.chw() if isinstance(leaf, Pixels) else np.asarray(leaf)
    except (TypeError, ValueError):  # Ragged, or of a dtype that NumPy lacks.
        return np.array(None)


def _may_be_marked(leaf: object) -> bool:
    return (
        isinstance(leaf, list | np.ndarray)
        or schema.is_tensor(leaf)
        or schema.is_pillow_image(leaf)
    )


def _is_clip(old: LazyImage, value: Any) -> bool:
    has_frames = old.is_clip and schema.is_tensor(value) and value.ndim == 4 and len(value) > 0
    return has_frames and is_image(value[0])
