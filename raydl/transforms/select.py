from raydl.core import tree
from raydl.core.schema import Schema
from raydl.core.tree import Fields, Path, Tree
from raydl.transforms.internal.rearrangement import Rearrangement


class Select(Rearrangement):
    """Keep only these fields, where they are.

    Example:
        T.Select(["cams.image", "cams.boxes", "scene"])
    """

    def __init__(self, field: object, *more: str | int) -> None:
        self.field = Fields([field, *more] if more else field)

    def _check(self, fields: Schema) -> Schema:
        self.field.first(fields)
        return self._kept(fields, ())

    def _kept(self, node: object, path: Path) -> Tree:
        if path and self.field.matching(path):
            return node
        if not tree.is_branch(node):
            return _NOTHING
        parts = ((name, self._kept(child, (*path, name))) for name, child in tree.children(node))
        kept = {name: part for name, part in parts if part is not _NOTHING}
        if not kept:
            return _NOTHING
        if isinstance(node, dict):
            return kept
        if isinstance(node, tuple):
            return tuple(kept.values())
        return tree.rebuild(node, list(kept.values()))


_NOTHING = object()
