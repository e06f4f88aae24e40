"""Renders the images of many samples together, and puts each result in its place."""

from collections.abc import Callable, Iterator
from typing import Any

from raydl.core import tree
from raydl.core.columns import Columns, PerSample
from raydl.core.failure import Failure
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.bound_field import BoundField, Masks, are_entries, restacked
from raydl.imaging.lazy_image import LazyImage, Render
from raydl.imaging.stacks import Stacks


def materialize(
    samples: list[Any],
    render: Render,
    fields: Fields | None = None,
    then: Callable[[Tree, Tree], Any] = lambda before, after: after,
    stacks: Stacks | None = None,
) -> list[Any]:
    """Each part that `fields` names, or each whole sample, becomes `then(before, after)`."""

    def in_parts(sample: Tree, change: Callable[[Tree], Any]) -> Tree:
        return fields.replace(sample, lambda _, part: change(part)) if fields else change(sample)

    def images_of(row: int, sample: Tree) -> list[LazyImage] | Failure:
        if isinstance(sample, Failure):
            return sample
        found: list[LazyImage] = []

        def add(part: Tree) -> None:
            for path, image in lazy_images_in(part):
                found.append(image.into(stacks.slots(path)[row]) if stacks else image)

        try:
            in_parts(sample, add)
        except ArgumentError as error:
            return Failure(error)
        return found

    images = [images_of(row, sample) for row, sample in enumerate(samples)]
    flat = [image for own in images if isinstance(own, list) for image in own]
    results = iter(render(flat) if flat else ())

    def finished(sample: Tree, own: list[LazyImage] | Failure) -> Tree:
        outcomes = [own] if isinstance(own, Failure) else [next(results) for _ in own]
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                return outcome
        pixels: Iterator[Any] = iter(outcomes)

        def final(node: Tree) -> Tree:
            if tree.is_branch(node):
                parts = [final(child) for _, child in tree.children(node)]
                return restacked(parts) if are_entries(node) else tree.rebuild(node, parts)
            if isinstance(node, Masks):
                return node.finished(next(pixels))
            value = node.result() if isinstance(node, BoundField) else node
            return next(pixels) if isinstance(value, LazyImage) else value

        try:
            return in_parts(sample, lambda part: then(part, final(part)))
        except ArgumentError as error:
            return Failure(error)

    return list(map(finished, samples, images))


def render_in_place(samples: list[Any], render: Render, fields: Fields) -> list[Any]:
    """The images that `fields` names stay images, but of their rendered pixels."""

    def again(_: Path, pair: list[Any]) -> Any:
        return pair[0].rendered_as(pair[1]) if isinstance(pair[0], LazyImage) else pair[0]

    return materialize(samples, render, fields, lambda *both: tree.combine(list(both), again))


def materialize_columns(samples: Columns, render: Render, stacks: Stacks | None) -> Columns:
    """For samples in which a column holds only images, or none."""
    failures: dict[int, Failure] = {}

    def rendered(path: Path, column: Tree) -> Tree:
        if not (isinstance(column, PerSample) and isinstance(column.values[0], LazyImage)):
            return column
        images = column.values
        results = render(
            list(map(LazyImage.into, images, stacks.slots(path))) if stacks else images
        )
        for row, result in enumerate(results):
            if isinstance(result, Failure):
                failures.setdefault(row, result)
        return PerSample(results)

    settled = Columns(tree.map_leaves(samples.fields, rendered), len(samples))
    if not failures:
        return settled
    return Columns.of_rows([failures.get(n, row) for n, row in enumerate(settled.rows())])


def lazy_images_in(part: Tree) -> list[tuple[Path, LazyImage]]:
    values = (
        (path, leaf.value if isinstance(leaf, BoundField) else leaf)
        for path, leaf in tree.leaves(part)
    )
    return [(path, value) for path, value in values if isinstance(value, LazyImage)]
