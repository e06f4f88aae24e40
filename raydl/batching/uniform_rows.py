"""Stacks many small samples at once, where all have the same fields, dtypes and shapes.

That is what a user's dataset mostly gives. The columns are those that collating each step would
give, at a fraction of the cost.
"""

import math
import sys
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from raydl.core.tree import Tree

_MOST_ITEMS = 1 << 13  # A larger value is copied straight into its batch.
_DTYPE_OF_NUMBER = {bool: np.bool_, int: np.int64, float: np.float64}
_dtype = attrgetter("dtype")


class _NotUniform(Exception):
    pass


def stack_if_uniform(rows: list[Any]) -> Tree | None:
    """Returns a tree of arrays that is shaped like a sample, or `None`."""
    try:
        return _stack(rows)
    except _NotUniform:
        return None


def _stack(values: list[Any]) -> Tree:
    kind = _the_only(set(map(type, values)))
    first = values[0]
    if kind is dict or kind is tuple:
        return _stack_children(values)
    if kind in _DTYPE_OF_NUMBER:
        try:
            return np.array(values, _DTYPE_OF_NUMBER[kind])
        except OverflowError:
            raise _NotUniform from None

    torch = sys.modules.get("torch")
    is_tensor = torch is not None and kind is torch.Tensor
    is_numpy = kind is np.ndarray or issubclass(kind, np.number | np.bool_)
    if not (is_tensor or is_numpy) or math.prod(first.shape) > _MOST_ITEMS:
        raise _NotUniform
    dtype = _the_only(set(map(_dtype, values)))
    if is_numpy and not (dtype.kind in "biufc" and dtype.isnative):
        raise _NotUniform
    try:
        if torch and is_tensor:
            return np.ascontiguousarray(torch.stack(values).numpy(force=True))
        return np.array(values, dtype)
    except (RuntimeError, TypeError, ValueError):  # The shapes differ, or NumPy lacks the dtype.
        raise _NotUniform from None


def _stack_children(values: list[Any]) -> Tree:
    first = values[0]
    if not _the_only(set(map(len, values))):
        raise _NotUniform
    if isinstance(first, tuple):
        return tuple(_stack(list(map(itemgetter(place), values))) for place in range(len(first)))
    _the_only(set(map(tuple, values)))  # A batch has the order of keys of its first sample.
    return {name: _stack(list(map(itemgetter(name), values))) for name in first}


def _the_only(found: set[Any]) -> Any:
    if len(found) != 1:
        raise _NotUniform
    return found.pop()
