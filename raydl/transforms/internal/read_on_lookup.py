"""Lets a user's function see bytes where a built-in source has left a video unread.

The source's samples hold bytes, as far as users know. So the function gets a dict that reads the
file when the field is looked up, and a function that only passes the field on reads nothing.
"""

from collections.abc import Callable, ItemsView, ValuesView
from typing import Any

from raydl.core import tree
from raydl.core.tree import Tree
from raydl.storage.lazy_file import LazyFile


class _ReadOnLookup(dict[Any, Any]):
    """`{**sample}` and `dict(sample)` bypass these methods, and copy the file unread.

    A function that takes the field from such a copy gets no bytes. `Map` then calls it again.
    """

    def __getitem__(self, name: object) -> Any:
        value = super().__getitem__(name)
        if isinstance(value, LazyFile):
            value = self[name] = value.read()
        return value

    def get(self, name: object, default: object = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: object, *default: object) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def setdefault(self, name: object, default: object = None) -> Any:
        self.get(name)
        return super().setdefault(name, default)

    def popitem(self) -> tuple[Any, Any]:
        self.get(next(reversed(self), None))
        return super().popitem()

    def values(self) -> ValuesView[Any]:  # type: ignore[override]
        return ValuesView(self)

    def items(self) -> ItemsView[Any, Any]:  # type: ignore[override]
        return ItemsView(self)

    def copy(self) -> "_ReadOnLookup":
        return _ReadOnLookup(self)

    def __or__(self, other: Any) -> Any:
        return _ReadOnLookup(super().__or__(other))

    __copy__ = copy

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (list(self.items()),)


def call(function: Callable[[Tree], Tree], value: Tree) -> Tree:
    """Calls the function on a sample, or on a part of one, that may hold `LazyFile`s."""
    if not tree.holds([value], LazyFile):
        return function(value)
    return _with_plain_dicts(function(_for_function(value)))


def _for_function(node: Tree) -> Tree:
    if isinstance(node, LazyFile):  # No lookup leads to it.
        return node.read()
    if not tree.holds([node], LazyFile):
        return node
    if not isinstance(node, dict):
        return tree.rebuild(node, list(map(_for_function, node)))
    fields = _ReadOnLookup(node)
    for name, child in node.items():
        if not isinstance(child, LazyFile):
            fields[name] = _for_function(child)
    return fields


def _with_plain_dicts(node: Tree) -> Tree:
    if isinstance(node, _ReadOnLookup):
        node = dict(node)
    if not tree.is_branch(node):
        return node
    return tree.rebuild(node, [_with_plain_dicts(child) for _, child in tree.children(node)])
