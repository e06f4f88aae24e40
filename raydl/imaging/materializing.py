"""Renders the lazy images of many samples together, and puts each result in its place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from raydl.core import tree
from raydl.core.columns import Columns, PerSample, Row
from raydl.core.failure import Failure
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.bound_field import BoundField, are_entries
from raydl.imaging.labels.masks import Masks
from raydl.imaging.lazy_image import MASK, MASKS, LazyImage, Pixels, Render
from raydl.imaging.stacks import Stacks


@dataclass(frozen=True)
class Rendered:
    """Holds a part of a sample before and after rendering, so its labels can be bound again."""

    before: Tree
    after: Tree

    @property
    def is_clip(self) -> bool:
        return getattr(self.before, "is_clip", False)


def materialize(
    samples: list[Tree],
    render: Render,
    fields: Fields | None = None,
    then: Callable[[Tree, Tree], Tree] = lambda before, after: after,
    stacks: Stacks | None = None,
) -> list[Tree]:
    """Turns lazy images into `Pixels`, and bound fields into plain values.

    Args:
        fields: The parts of each sample to work on. By default, the whole sample is one part.
        then: Gets a part before and after, and returns what takes its place.
        stacks: The batch's buffers, into which the images may be rendered directly.
    """

    def for_each_part(sample: Tree, change: Callable[[Tree], Tree]) -> Tree:
        if fields is None:
            return change(sample)
        return fields.replace(sample, lambda _, part: change(part))

    def images_of(row: int, sample: Tree) -> list[LazyImage] | Failure:
        if isinstance(sample, Failure):
            return sample
        found: list[LazyImage] = []

        def collect(part: Tree) -> None:
            for path, image in lazy_images_in(part):
                if stacks:
                    place = stacks.place_of(part, path)
                    image = image.into(stacks.slot(place, row, image.frame_count))
                found.append(image)

        try:
            for_each_part(sample, collect)
        except ArgumentError as error:
            return Failure(error)
        return found

    images_by_row = [images_of(row, sample) for row, sample in enumerate(samples)]
    all_images = [image for own in images_by_row if isinstance(own, list) for image in own]
    results = iter(render(all_images) if all_images else ())

    def finish(sample: Tree, images: list[LazyImage] | Failure) -> Tree:
        if isinstance(images, Failure):
            return images
        own_results = [next(results) for _ in images]
        for result in own_results:
            if isinstance(result, Failure):
                return result
        pixels: Iterator[Tree] = iter(own_results)
        try:
            return for_each_part(sample, lambda part: then(part, _with_pixels(part, pixels)))
        except ArgumentError as error:
            return Failure(error)

    return list(map(finish, samples, images_by_row))


def render_in_place(samples: list[Tree], render: Render, fields: Fields) -> list[Row]:
    """Renders the images that `fields` names. They stay lazy images, of their rendered pixels."""

    def keep_lazy(_: Path, pair: list[Tree]) -> Tree:
        before, after = pair
        return before.rendered_as(after) if isinstance(before, LazyImage) else before

    def combine(before: Tree, after: Tree) -> Tree:
        return tree.combine([before, after], keep_lazy)

    return materialize(samples, render, fields, then=combine)


def materialize_columns(samples: Columns, render: Render, stacks: Stacks | None) -> Columns:
    """Works as `materialize`, on columns that each hold only lazy images or none."""
    failures: dict[int, Failure] = {}

    def render_column(path: Path, column: Tree) -> Tree:
        if not (isinstance(column, PerSample) and isinstance(column.values[0], LazyImage)):
            return column
        images = column.values
        if stacks:
            place = stacks.place_of(samples.fields, path)
            images = [
                image.into(stacks.slot(place, row, image.frame_count))
                for row, image in enumerate(images)
            ]
        results = render(images)
        for row, result in enumerate(results):
            if isinstance(result, Failure):
                failures.setdefault(row, result)
        return PerSample(results)

    rendered = Columns(tree.map_leaves(samples.fields, render_column), len(samples))
    if not failures:
        return rendered
    return Columns.of_rows([failures.get(n, row) for n, row in enumerate(rendered.rows())])


def lazy_images_in(part: Tree) -> list[tuple[Path, LazyImage]]:
    """Returns the images and bound masks of a sample, in the order in which they are rendered."""
    found = []
    for path, leaf in tree.leaves(part):
        value = leaf.value if isinstance(leaf, BoundField) else leaf
        if isinstance(value, LazyImage):
            found.append((path, value))
    return found


def _with_pixels(node: Tree, pixels: Iterator[Pixels]) -> Tree:
    """Returns the plain form of a node. Each lazy image in it takes the next of `pixels`."""
    if tree.is_branch(node):
        children = [_with_pixels(child, pixels) for _, child in tree.children(node)]
        if are_entries(node) and not isinstance(node, tree.Axis):
            return _stack_if_even(children)
        return tree.rebuild(node, children)
    if isinstance(node, Masks):
        return node.rendered_value(next(pixels))
    if isinstance(node, BoundField):
        node = node.user_value()
    if isinstance(node, LazyImage):
        return next(pixels)
    return node


def _stack_if_even(entries: list[Tree]) -> Tree:
    """Makes one array again of a label's entries for several images, if they have one shape."""
    shapes = {entry.shape if isinstance(entry, Pixels) else np.shape(entry) for entry in entries}
    if len(shapes) > 1:
        return entries
    first = entries[0]
    if isinstance(first, Pixels) and first.mode == MASK:
        return Pixels(np.concatenate([entry.array for entry in entries], axis=2), mode=MASKS)
    if isinstance(first, np.ndarray):
        return np.stack(entries)
    return entries
