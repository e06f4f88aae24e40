"""Samples, schemas and batches are trees: nested dicts, tuples and lists with values as leaves."""

import enum
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from raydl.core.arguments import listed
from raydl.errors import ArgumentError, ArgumentTypeError

Path = tuple[str | int, ...]
Tree = Any  # Any part of one, down to a leaf.
Sample = dict[str, Any] | tuple[Any, ...]
_SAMPLES = (dict, tuple)
_CONTAINERS = (dict, tuple, list)


class _Wildcard(enum.IntEnum):
    EVERY_ITEM = -1

    def __str__(self) -> str:
        return "*"


# In a path, it stands for each position of a list. It equals no key, not even "*".
EVERY_ITEM = _Wildcard.EVERY_ITEM


class Axis(list[Any]):
    """A list whose items are stacked in a batch, as (batch, items, ...). Others stay lists."""


def is_branch(node: object) -> bool:
    """Returns whether a node has children. A list of numbers or strings is a single value."""
    if not isinstance(node, _CONTAINERS):
        return False
    if not isinstance(node, list):
        return True
    first = _first_item(node)
    return not (first is None or isinstance(first, numbers.Number | np.bool_ | str | list | tuple))


def _first_item(nested: Sequence[Any]) -> object:
    """Returns the first item of nested lists that is no list, or an empty list if there is none."""
    for item in nested:
        first = _first_item(item) if isinstance(item, list | tuple) else item
        if not isinstance(first, list | tuple):
            return first
    return nested


def children(branch: Tree) -> Iterator[tuple[Any, Tree]]:
    """Yields each child with its key or position."""
    return iter(branch.items()) if isinstance(branch, dict) else enumerate(branch)


def rebuild(branch: object, values: list[Tree]) -> Tree:
    """Returns a branch of the same type and keys, with other children."""
    if isinstance(branch, dict):
        return dict(zip(branch, values, strict=True))
    if hasattr(branch, "_fields"):
        return type(branch)(*values)
    if isinstance(branch, Axis):
        return type(branch)(values)
    return tuple(values) if isinstance(branch, tuple) else values


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf with its path."""
    if not is_branch(tree):
        yield path, tree
        return
    for name, child in children(tree):
        if isinstance(child, _CONTAINERS):
            yield from leaves(child, (*path, name))
        else:
            yield (*path, name), child


def map_leaves(tree: Tree, change: Callable[[Path, Any], Any], path: Path = ()) -> Tree:
    """Returns a copy of the tree with `change(path, leaf)` in the place of each leaf."""
    if isinstance(tree, dict):
        return {name: map_leaves(node, change, (*path, name)) for name, node in tree.items()}
    if isinstance(tree, _CONTAINERS) and is_branch(tree):
        return rebuild(tree, [map_leaves(node, change, (*path, n)) for n, node in enumerate(tree)])
    return change(path, tree)


def holds(trees: Sequence[Tree], kind: type) -> bool:
    """Returns whether any leaf of the trees is of this kind. It is quicker than walking each."""
    nodes = trees
    while nodes:
        types = set(map(type, nodes))
        if any(issubclass(each, kind) for each in types):
            return True
        below: list[Tree] = []
        for container in types:
            if not issubclass(container, _CONTAINERS):
                continue
            branches = nodes
            if len(types) > 1:
                branches = [node for node in nodes if type(node) is container]
            if issubclass(container, dict):
                below += itertools.chain.from_iterable(map(dict.values, branches))
            else:
                below += itertools.chain.from_iterable(filter(is_branch, branches))
        nodes = below
    return False


def has(tree: Tree, path: Path) -> bool:
    for name in path:
        if not is_branch(tree) or name not in dict(children(tree)):
            return False
        tree = tree[name]
    return True


def get(tree: Tree, path: Path) -> Tree:
    for name in path:
        tree = tree[name]
    return tree


def update(tree: Tree, path: Path, change: Callable[[Any], Any]) -> Tree:
    """Returns a copy of the tree with `change` applied to the part at `path`."""
    if not path:
        return change(tree)
    parts = [
        update(child, path[1:], change) if name == path[0] else child
        for name, child in children(tree)
    ]
    return rebuild(tree, parts)


def with_value(tree: Tree, path: Path, value: object) -> Tree:
    """Returns a copy of the tree with another value at `path`."""
    return update(tree, path, lambda _: value)


def combine(trees: list[Tree], merge: Callable[[Path, list[Any]], Any], path: Path = ()) -> Tree:
    """Makes one tree of several with the same shape, by merging the leaves at each path."""
    if not any(map(is_branch, trees)):
        return merge(path, trees)
    keys = list(map(_keys_of, trees))
    if any(own != keys[0] for own in keys):
        raise ArgumentError(
            f"Samples differ in structure at {dotted(path) or 'the top'!r}: {keys}."
        )
    parts = [
        combine([each[name] for each in trees], merge, (*path, name))
        for name, _ in children(trees[0])
    ]
    return rebuild(trees[0], parts)


def _keys_of(node: Tree) -> set[str | int] | None:
    return {name for name, _ in children(node)} if is_branch(node) else None


def as_sample(value: object) -> Sample:
    """Turns what a user's code has returned into a tree with a dict or a tuple at the top."""
    if isinstance(value, _SAMPLES):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list) and is_branch(value):
        return tuple(value)
    return {"item": value}


def for_every_item(path: Path) -> Path:
    """Returns the path of the same field in every item of the lists on the way.

    `("boxes", 3, "size", 0)` gives `("boxes", EVERY_ITEM, "size")`. Positions at the end are
    dropped, since a list of numbers is one value. The first part stays: it may be of a tuple.
    """
    inner = [part if isinstance(part, str) else EVERY_ITEM for part in path[1:]]
    while inner and inner[-1] is EVERY_ITEM:
        inner.pop()
    return (*path[:1], *inner)


def shared_depth(first: Path, second: Path) -> int:
    """Returns the depth at which two paths part."""
    for depth, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return depth
    return 0


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Fields:
    """The parts of a tree that a `field=` argument names.

    A name matches the end of a path, with or without its list positions: "image", "cams.image",
    "cams.*.image" and "cams.0.image" all match `sample["cams"][0]["image"]`. Where no field is
    called "image", that name stands for the video clips. It always stands for LeRobot's cameras.
    """

    def __init__(self, field: object) -> None:
        given = list(field) if isinstance(field, list | tuple) else [field]
        if not given or not all(isinstance(name, str | int) for name in given):
            raise ArgumentTypeError(
                f"field must be a name, a dotted path or a list of them, not {field!r}."
            )
        self.is_list = isinstance(field, list | tuple)
        self.names = tuple(map(str, given))
        self._matches: dict[Path, tuple[str, ...]] = {}

    def __repr__(self) -> str:
        return repr(self.names[0] if len(self.names) == 1 else list(self.names))

    def matching(self, path: Path) -> tuple[str, ...]:
        """Returns those of the names that lead to `path`."""
        if path not in self._matches:
            self._matches[path] = tuple(name for name in self.names if _leads_to(name, path))
        return self._matches[path]

    def covers(self, path: Path) -> bool:
        """Returns whether `path` is one of the named parts, or lies inside one."""
        return any(self.matching(path[:length]) for length in range(1, len(path) + 1))

    def may_overlap(self, other: "Fields") -> bool:
        """Returns whether both may name the same part, judging by the names alone."""
        ours = {part for name in self.names for part in name.split(".")}
        theirs = {part for name in other.names for part in name.split(".")}
        return not ours.isdisjoint(theirs)

    def replace(self, tree: Tree, change: Callable[[Path, Any], Any]) -> Tree:
        """Returns a copy with `change` applied to each named part. Every name must exist."""
        found: set[str] = set()
        changed = self._replace(tree, change, (), found)
        if len(found) == len(self.names):
            return changed
        clips = [dotted(path) for path, leaf in leaves(tree) if getattr(leaf, "is_clip", False)]
        if not (clips and self.names == ("image",)):
            self.require(found, tree)
        return Fields(clips).replace(tree, change)

    def first(self, tree: Tree) -> Tree:
        """Returns the first named part. Every name must exist."""
        found: list[Any] = []
        self.replace(tree, lambda _, part: found.append(part))
        return found[0]

    def require(self, found: set[str], tree: Tree) -> None:
        """Raises if any name is not among those `found` in the tree."""
        if missing := [name for name in self.names if name not in found]:
            existing = [dotted(path) for path, _ in leaves(tree)]
            raise ArgumentError(
                f"there is no field {listed(missing)}. The fields are {listed(existing, 40)}."
            )

    def _replace(
        self, branch: Tree, change: Callable[[Path, Any], Any], path: Path, found: set[str]
    ) -> Tree:
        parts = dict(children(branch))
        for name, child in parts.items():
            here = (*path, name)
            if names := self.matching(here):
                found.update(names)
                parts[name] = change(here, child)
            elif isinstance(child, _CONTAINERS) and is_branch(child):
                parts[name] = self._replace(child, change, here, found)
        return parts if isinstance(branch, dict) else rebuild(branch, list(parts.values()))


def _leads_to(name: str, path: Path) -> bool:
    if name == dotted(path):
        return True
    if name.isdigit():  # It is a position in a tuple sample, and not in every list.
        return False
    if name == "image" and path == (0,):  # As in the (image, label) pairs of torch datasets.
        return True
    if name in ("image", "observation.images") and _is_a_robots_camera(path[-1]):
        return True
    without_positions = tuple(part for part in path if not isinstance(part, int))
    with_stars = tuple("*" if isinstance(part, int) else part for part in path)
    spellings = (path, without_positions, with_stars)
    return any(f".{dotted(spelling)}".endswith(f".{name}") for spelling in spellings)


def _is_a_robots_camera(key: str | int) -> bool:
    """Goes by LeRobot's names. Depth must get no changes of colour, so it is named by itself."""
    if not (isinstance(key, str) and key.startswith("observation.images.")):
        return False
    return not (key.endswith("_is_pad") or "depth" in key.lower())
