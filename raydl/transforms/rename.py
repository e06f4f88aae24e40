from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from raydl.core import arguments, tree
from raydl.core.columns import Jagged
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.imaging.labels.moving import as_copy
from raydl.transforms.internal.rearrangement import Rearrangement

Name = TypeVar("Name", bound=str | int)  # A field's name, or a position in a tuple.


class Rename(Rearrangement):
    """Give fields new names. A list of names makes copies, which later steps treat apart.

    The nth copy of a box or mask follows the nth copy of its image. Naming all positions of a
    tuple makes it a dict. Where several fields get one name, a sample needs only one of them.

    Example:
        [T.Decode(), T.Rename({"image": ["weak", "strong"]}), T.ColorJitter(0.8, field="strong")]
    """

    def __init__(self, names: Mapping[Name, str | Sequence[str]]) -> None:
        if not isinstance(names, Mapping) or not names:
            raise ArgumentTypeError(f'Rename takes a dict like {{"old": "new"}}, not {names!r}.')
        self.names = {str(old): arguments.names("A new name", new) for old, new in names.items()}
        self._fields = Fields(list(self.names))

    def _check(self, fields: Schema) -> Schema:
        found: set[str] = set()
        renamed = self._renamed(fields, (), found)
        given = {self.names[old] for old in found}
        self._fields.require({old for old, new in self.names.items() if new in given}, fields)
        return renamed

    def _renamed(self, node: Tree, path: Path, found: set[str]) -> Tree:
        if not tree.is_branch(node):
            return node
        parts: list[tuple[str | int, Tree]] = []
        for old, child in tree.children(node):
            here = (*path, old)
            # The items of a renamed list match its name too, but have none of their own.
            inherited = self._fields.matching(path) if path and isinstance(old, int) else ()
            matches = [name for name in self._fields.matching(here) if name not in inherited]
            found.update(matches)
            child = self._renamed(child, here, found)
            new_names = self.names[matches[0]] if matches else (old,)
            for number, name in enumerate(new_names):
                parts.append((name, _copy(child, number) if number else child))
        names = [name for name, _ in parts]
        if not isinstance(node, dict) and names == list(range(len(node))):
            return tree.rebuild(node, [part for _, part in parts])
        if len(set(names)) < len(names):
            raise ArgumentError(f"two fields would have one name: {arguments.listed(names, 40)}.")
        if not isinstance(node, dict) and not all(isinstance(name, str) for name in names):
            raise ArgumentError(f"a tuple of {len(node)} needs a name for each of its positions.")
        return dict(parts)


def _copy(part: Tree, number: int) -> Tree:
    """Returns the nth copy of a field, which later steps can change without changing the others."""

    def copy_leaf(_: Path, leaf: object) -> object:
        if isinstance(leaf, Jagged):
            return Jagged(leaf.values.copy(), leaf.offsets.copy())
        if isinstance(leaf, np.ndarray):
            return leaf.copy()
        return as_copy(leaf, number)

    return tree.map_leaves(part, copy_leaf)
