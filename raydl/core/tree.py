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
_CONTAINERS = (dict, tuple, list)


class _Wildcard(enum.IntEnum):
    EVERY_ITEM = -1

    def __str__(self) -> str:
        return "*"


# In a path, it stands for each position of a list. It equals no key, not even "*".
EVERY_ITEM = _Wildcard.EVERY_ITEM


def is_branch(node: object) -> bool:
    """A list of numbers or strings is one value, such as token IDs; other lists are structure."""
    if not isinstance(node, _CONTAINERS):
        return False
    if not isinstance(node, list):
        return True
    while isinstance(node, list | tuple) and node:
        node = node[0]
    return not (node is None or isinstance(node, numbers.Number | np.bool_ | str | list | tuple))


def children(branch: Any) -> Iterator[tuple[Any, Any]]:
    return iter(branch.items()) if isinstance(branch, dict) else enumerate(branch)


def rebuild(branch: object, values: list[Any]) -> Any:
    """A branch of the same kind and keys, with other values."""
    if isinstance(branch, dict):
        return dict(zip(branch, values, strict=True))
    if hasattr(branch, "_fields"):
        return type(branch)(*values)
    return tuple(values) if isinstance(branch, tuple) else values


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_branch(tree):
        yield path, tree
        return
    for name, child in children(tree):
        if isinstance(child, _CONTAINERS):
            yield from leaves(child, (*path, name))
        else:
            yield (*path, name), child


def map_leaves(tree: Tree, change: Callable[[Path, Any], Any], path: Path = ()) -> Tree:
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
    """A copy of the tree with `change` applied to the part at `path`."""
    if not path:
        return change(tree)
    parts = [update(c, path[1:], change) if name == path[0] else c for name, c in children(tree)]
    return rebuild(tree, parts)


def with_value(tree: Tree, path: Path, value: object) -> Tree:
    """Returns a copy of the tree with another value at `path`."""
    return update(tree, path, lambda _: value)


def combine(trees: list[Tree], merge: Callable[[Path, list[Any]], Any], path: Path = ()) -> Tree:
    """One tree from several of the same shape, by merging the leaves that stand at each place."""
    if not any(map(is_branch, trees)):
        return merge(path, trees)
    keys = [{name for name, _ in children(each)} if is_branch(each) else None for each in trees]
    if any(own != keys[0] for own in keys):
        raise ArgumentError(
            f"Samples differ in structure at {dotted(path) or 'the top'!r}: {keys}."
        )
    names = [name for name, _ in children(trees[0])]
    return rebuild(trees[0], [combine([t[n] for t in trees], merge, (*path, n)) for n in names])


def as_sample(value: object) -> Sample:
    """What a user's code returned, with a dict or a tuple at the top."""
    if isinstance(value, dict | tuple):
        return value
    if isinstance(value, Mapping):
        return dict(value)
    return tuple(value) if isinstance(value, list) and is_branch(value) else {"item": value}


def for_every_item(path: Path) -> Path:
    """Returns the path of the same field in every item of the lists on the way.

    `("boxes", 3, "size", 0)` gives `("boxes", EVERY_ITEM, "size")`. Positions at the end are
    dropped, since a list of numbers is one value. The first part stays: it may be of a tuple.
    """
    inner = [part if isinstance(part, str) else EVERY_ITEM for part in path[1:]]
    while inner and inner[-1] is EVERY_ITEM:
        inner.pop()
    return (*path[:1], *inner)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Fields:
    """The parts of a tree that a `field=` argument names.

    A name matches the end of a path, with or without its list positions: "image", "cams.image",
    "cams.*.image" and "cams.0.image" all match `sample["cams"][0]["image"]`. Where no field is
    called "image", that name stands for the video clips.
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
        """Those of the names that lead to `path`."""
        if path not in self._matches:
            spellings = {
                "." + dotted(path),
                "." + dotted(tuple(part for part in path if not isinstance(part, int))),
                "." + dotted(tuple("*" if isinstance(part, int) else part for part in path)),
            }
            if path == (0,):
                spellings.add(".image")  # As in the (image, label) pairs of torch datasets.
            self._matches[path] = tuple(
                name
                for name in self.names
                if name == dotted(path)
                or (not name.isdigit() and any(s.endswith("." + name) for s in spellings))
            )
        return self._matches[path]

    def covers(self, path: Path) -> bool:
        """Returns whether `path` is one of the named parts, or lies inside one."""
        return any(self.matching(path[:length]) for length in range(1, len(path) + 1))

    def may_overlap(self, other: "Fields") -> bool:
        """Whether one may name a part of what the other names, judging by the names alone."""
        ours, theirs = (
            {part for name in f.names for part in name.split(".")} for f in (self, other)
        )
        return not ours.isdisjoint(theirs)

    def replace(self, tree: Tree, change: Callable[[Path, Any], Any]) -> Tree:
        """A copy of the tree with `change` applied to each part named. Every name must exist."""
        found: set[str] = set()
        changed = self._replace(tree, change, (), found)
        if len(found) == len(self.names):
            return changed
        clips = [dotted(path) for path, leaf in leaves(tree) if getattr(leaf, "is_clip", False)]
        if not (clips and self.names == ("image",)):
            self.require(found, tree)
        return Fields(clips).replace(tree, change)

    def first(self, tree: Tree) -> Any:
        found: list[Any] = []
        self.replace(tree, lambda _, part: found.append(part))
        return found[0]

    def require(self, found: set[str], tree: Tree) -> None:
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
