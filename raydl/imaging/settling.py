"""Renders the pictures of many samples together, and puts each result in its place."""

from collections.abc import Callable
from typing import Any

from raydl.core import tree
from raydl.core.failure import Failure
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.followers import Follower
from raydl.imaging.picture import Picture, Render


def settle(
    samples: list[Any],
    render: Render,
    fields: Fields | None = None,
    then: Callable[[Tree, Tree], Any] = lambda before, after: after,
) -> list[Any]:
    """Each part that `fields` names, or each whole sample, becomes `then(before, after)`."""

    def in_parts(sample: Tree, change: Callable[[Tree], Any]) -> Tree:
        return fields.replace(sample, lambda _, part: change(part)) if fields else change(sample)

    def pictures_of(sample: Tree) -> list[Picture] | Failure:
        found: list[Any] = []
        try:
            in_parts(sample, lambda part: found.extend(leaf for _, leaf in tree.leaves(part)))
        except ArgumentError as error:
            return Failure(error)
        values = (leaf.value if isinstance(leaf, Follower) else leaf for leaf in found)
        return [value for value in values if isinstance(value, Picture)]

    pictures = [
        sample if isinstance(sample, Failure) else pictures_of(sample) for sample in samples
    ]
    flat = [picture for own in pictures if isinstance(own, list) for picture in own]
    results = dict(zip(map(id, flat), render(flat) if flat else [], strict=True))

    def final(_: Path, leaf: object) -> Any:
        value = leaf.result() if isinstance(leaf, Follower) else leaf
        return results[id(value)] if isinstance(value, Picture) else value

    def finished(sample: Tree, own: list[Picture] | Failure) -> Tree:
        outcomes = [own] if isinstance(own, Failure) else [results[id(each)] for each in own]
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                return outcome
        try:
            return in_parts(sample, lambda part: then(part, tree.map_leaves(part, final)))
        except ArgumentError as error:
            return Failure(error)

    return list(map(finished, samples, pictures))
