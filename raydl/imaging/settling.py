"""Renders the pictures of many samples together, and puts each result in its place."""

from collections.abc import Callable, Iterator
from typing import Any

from raydl.core import tree
from raydl.core.columns import Columns, PerSample
from raydl.core.failure import Failure
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.followers import Follower, Masks, are_entries, restacked
from raydl.imaging.picture import Picture, Render
from raydl.imaging.stacks import Stacks


def settle(
    samples: list[Any],
    render: Render,
    fields: Fields | None = None,
    then: Callable[[Tree, Tree], Any] = lambda before, after: after,
    stacks: Stacks | None = None,
) -> list[Any]:
    """Each part that `fields` names, or each whole sample, becomes `then(before, after)`."""

    def in_parts(sample: Tree, change: Callable[[Tree], Any]) -> Tree:
        return fields.replace(sample, lambda _, part: change(part)) if fields else change(sample)

    def pictures_of(row: int, sample: Tree) -> list[Picture] | Failure:
        if isinstance(sample, Failure):
            return sample
        found: list[Picture] = []

        def add(part: Tree) -> None:
            for path, picture in pictures_in(part):
                found.append(picture.into(stacks.slots(path)[row]) if stacks else picture)

        try:
            in_parts(sample, add)
        except ArgumentError as error:
            return Failure(error)
        return found

    pictures = [pictures_of(row, sample) for row, sample in enumerate(samples)]
    flat = [picture for own in pictures if isinstance(own, list) for picture in own]
    results = iter(render(flat) if flat else ())

    def finished(sample: Tree, own: list[Picture] | Failure) -> Tree:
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
            value = node.result() if isinstance(node, Follower) else node
            return next(pixels) if isinstance(value, Picture) else value

        try:
            return in_parts(sample, lambda part: then(part, final(part)))
        except ArgumentError as error:
            return Failure(error)

    return list(map(finished, samples, pictures))


def realize(samples: list[Any], render: Render, fields: Fields) -> list[Any]:
    """The pictures that `fields` names stay pictures, but of their rendered pixels."""

    def again(_: Path, pair: list[Any]) -> Any:
        return pair[0].rendered_as(pair[1]) if isinstance(pair[0], Picture) else pair[0]

    return settle(samples, render, fields, lambda *both: tree.combine(list(both), again))


def settle_columns(samples: Columns, render: Render, stacks: Stacks | None) -> Columns:
    """For samples in which a column holds only pictures, or none."""
    failures: dict[int, Failure] = {}

    def rendered(path: Path, column: Tree) -> Tree:
        if not (isinstance(column, PerSample) and isinstance(column.values[0], Picture)):
            return column
        pictures = column.values
        results = render(
            list(map(Picture.into, pictures, stacks.slots(path))) if stacks else pictures
        )
        for row, result in enumerate(results):
            if isinstance(result, Failure):
                failures.setdefault(row, result)
        return PerSample(results)

    settled = Columns(tree.map_leaves(samples.fields, rendered), len(samples))
    if not failures:
        return settled
    return Columns.of_rows([failures.get(n, row) for n, row in enumerate(settled.rows())])


def pictures_in(part: Tree) -> list[tuple[Path, Picture]]:
    values = (
        (path, leaf.value if isinstance(leaf, Follower) else leaf)
        for path, leaf in tree.leaves(part)
    )
    return [(path, value) for path, value in values if isinstance(value, Picture)]
