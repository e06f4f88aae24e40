"""Finds and replaces the parts of a sample by their paths. Fields that lie near belong together."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from raydl.core import tree
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentError
from raydl.imaging.labels.bound_field import prefixed

Parts = dict[Path, Tree]

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class naming:
    """Puts a field's name in front of the errors that are raised within a `with` block."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ArgumentError):
            raise prefixed(f"field {tree.dotted(self._path)!r}", error) from None


def of_kind(leaves: Mapping[Path, Tree], kind: type) -> Parts:
    return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, kind)}


def with_parts(branch: Tree, parts: Mapping[Path, Tree]) -> Tree:
    """Works as `tree.with_value` for each part, but copies each branch on the way only once."""
    if not parts:
        return branch
    children = dict(tree.children(branch))
    deeper: dict[str | int, Parts] = {}
    for path, part in parts.items():
        if len(path) == 1:
            children[path[0]] = part
        else:
            deeper.setdefault(path[0], {})[path[1:]] = part
    for name, own in deeper.items():
        children[name] = with_parts(children[name], own)
    return children if isinstance(branch, dict) else tree.rebuild(branch, list(children.values()))


def first_leaf(part: Tree) -> Tree:
    while tree.is_branch(part):
        part = next((child for _, child in tree.children(part)), None)
    return part


def nearest(path: Path, others: Collection[Path]) -> tuple[Path, ...]:
    """Returns those of the other paths that part from it last, and then go least deep."""
    return _nearest(path, tuple(others))


@lru_cache(maxsize=4096)  # All samples have much the same paths.
def _nearest(path: Path, others: tuple[Path, ...]) -> tuple[Path, ...]:
    def distance(other: Path) -> tuple[int, int]:
        names = [part for part in other if isinstance(part, str)]
        return -tree.shared_depth(path, other), len(names)

    least = min(map(distance, others), default=None)
    return tuple(other for other in others if distance(other) == least)


@lru_cache(maxsize=1024)
def words_of(path: Path) -> frozenset[str]:
    """Returns the words in a path's names, in lower case and without a last "s"."""
    words = _WORD.findall(tree.dotted(path))
    return frozenset(word.lower().removesuffix("s") for word in words)
