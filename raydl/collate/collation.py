"""A loader's `collate=` argument, applied to the tree of each sample."""

from collections.abc import Sequence
from typing import Any

from raydl import tree
from raydl.buffers import BufferPool
from raydl.collate.columns import Untouched
from raydl.collate.stacking import Mismatch, require_alike, stack
from raydl.errors import ArgumentTypeError
from raydl.transforms.pixels.picture import for_user
from raydl.tree import Path, Tree


class Collation:
    def __init__(self, collate: Any) -> None:
        if collate is not None and not callable(collate):
            raise ArgumentTypeError(f"collate must be a function of samples, not {collate!r}.")
        self.function = collate

    def __call__(self, samples: list[Tree], pool: BufferPool) -> Tree:
        if self.function:
            return Untouched(self.function([for_user(sample) for sample in samples]))
        return self._gather(samples, (), pool)

    def _gather(self, values: Sequence[Any], path: Path, pool: BufferPool) -> Tree:
        try:
            require_alike(
                values, _outline, "structure", "Keep such a field whole with collate.List()."
            )
            if not tree.is_branch(values[0]):
                return stack(values, pool)
        except Mismatch as error:
            where = f"in field {tree.dotted(path)!r} " if path else ""
            raise Mismatch(error.item, where + error.problem) from None
        gathered = [
            self._gather([value[name] for value in values], (*path, name), pool)
            for name, _ in tree.children(values[0])
        ]
        return tree.rebuild(values[0], gathered)


def _outline(node: Any) -> Any:
    if isinstance(node, dict):
        return set(node)
    return f"a sequence of {len(node)}" if tree.is_branch(node) else "a single value"
