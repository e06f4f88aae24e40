"""A schema that a user states, and samples checked and cast to fit it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.core import arguments, schema, tree, tv_tensors
from raydl.core.tree import Path, Tree
from raydl.errors import ArgumentTypeError, DataError


@dataclass(frozen=True)
class _AnyNumberOf:
    item: Tree


class Declared:
    def __init__(self, stated: object) -> None:
        self._tree = _parse(stated if isinstance(stated, Mapping | tuple) else {"item": stated})

    @property
    def fields(self) -> Tree:
        """As transforms see it. A list of any length stands there with one item."""
        return _as_schema(self._tree)

    def conform(self, sample: Tree) -> Tree:
        return _conform(sample, self._tree, ())


def _parse(stated: object) -> Tree:
    if isinstance(stated, Mapping):
        return {name: _parse(part) for name, part in stated.items()}
    if isinstance(stated, list | tuple):
        parts = [_parse(part) for part in stated]
        if isinstance(stated, tuple):
            return tuple(parts)
        if not parts:
            raise ArgumentTypeError("An empty list in a schema says nothing. Write [int], say.")
        if (
            isinstance(parts[0], schema.Array)
            and not parts[0].shape
            and len(set(map(str, parts))) == 1
        ):
            return schema.Array(parts[0].dtype, (None if len(parts) == 1 else len(parts),))
        return _AnyNumberOf(parts[0]) if len(parts) == 1 else parts
    if isinstance(stated, schema.Array):
        return stated
    kinds = {str: schema.TEXT, bytes: schema.BYTES, object: schema.UNKNOWN}
    return kinds[stated] if isinstance(stated, type) and stated in kinds else schema.Array(stated)


def _as_schema(node: object) -> Tree:
    def expand(_: Path, leaf: object) -> Any:
        if not isinstance(leaf, _AnyNumberOf):
            return leaf
        return schema.UNKNOWN if leaf.item == schema.TEXT else [_as_schema(leaf.item)]

    return tree.map_leaves(node, expand)


def _conform(value: object, expected: object, path: Path) -> Any:
    def misfit(problem: str) -> DataError:
        return DataError(f"{f'field {tree.dotted(path)!r}' if path else 'it'} {problem}")

    if isinstance(expected, dict):
        if not isinstance(value, Mapping) or value.keys() != expected.keys():
            found = arguments.listed(value, 40) if isinstance(value, Mapping) else "no fields"
            raise misfit(f"has {found}, but the schema has {arguments.listed(expected, 40)}")
        return {name: _conform(value[name], part, (*path, name)) for name, part in expected.items()}
    if isinstance(expected, list | tuple | _AnyNumberOf):
        if not isinstance(value, list | tuple):
            raise misfit(f"is {schema.kind_of(value)}, but the schema has a sequence")
        parts = [expected.item] * len(value) if isinstance(expected, _AnyNumberOf) else expected
        if len(parts) != len(value):
            raise misfit(f"has {len(value)} items, but the schema has {len(parts)}")
        return tree.rebuild(parts, [_conform(value[n], p, (*path, n)) for n, p in enumerate(parts)])
    if isinstance(expected, schema.Array):
        try:
            return tv_tensors.like(value, _as_array(value, expected))
        except ValueError as error:
            raise misfit(f"does not fit the schema's {expected}: {error}") from None
    if expected not in (schema.UNKNOWN, schema.kind_of(value)):
        raise misfit(f"is {schema.kind_of(value)}, but the schema has {expected}")
    return value


def _as_array(value: object, expected: schema.Array) -> Any:
    array = schema.cast(value, expected.dtype, is_exact=True)
    if array.shape == (0,) and len(expected.shape) > 1:  # As `[]` stands for no boxes.
        array = np.reshape(array, (0, *(side or 0 for side in expected.shape[1:])))
    sides = zip(array.shape, expected.shape, strict=False)
    if array.ndim != len(expected.shape) or any(want not in (None, got) for got, want in sides):
        raise ValueError(f"its shape is {array.shape}")
    return array
