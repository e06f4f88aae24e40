"""Seeds the Albumentations pipelines that a user's dataset or function holds.

Each has a random generator of its own, which `seed_globals` does not reach. Left alone, all
readers would draw the same numbers, in an order that depends on how many there are.
"""

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

_DEPTH = 8  # Enough for a function that holds a `Subset` of a `ConcatDataset` of datasets.
_MOST_OBJECTS = 20_000
_LONGEST_CONTAINER = 256  # A longer one holds data.


class OwnGenerators:
    """It looks for the pipelines at its first use in each process."""

    def __init__(self, holder: object) -> None:
        self._holder = holder
        self._pipelines: list[Any] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return OwnGenerators, (self._holder,)

    def __bool__(self) -> bool:
        return bool(self._found())

    def seed(self, key: int) -> None:
        for number, pipeline in enumerate(self._found()):
            pipeline.set_random_seed((key >> 1) ^ number)

    def _found(self) -> list[Any]:
        if "albumentations" not in sys.modules:
            return []
        if self._pipelines is None:
            self._pipelines = _pipelines_in(self._holder)
        return self._pipelines


def _pipelines_in(holder: object) -> list[Any]:
    library = sys.modules["albumentations"]
    found: list[Any] = []
    seen: set[int] = set()
    level = [holder]
    for _ in range(_DEPTH):
        below: list[object] = []
        for each in level[:_MOST_OBJECTS]:
            if id(each) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, library.BaseCompose | library.BasicTransform):
                found.append(each)
            else:
                below += _held_by(each)
        level = below
    return [each for each in found if hasattr(each, "set_random_seed")]  # From version 2 on.


def _held_by(value: Any) -> Iterable[object]:
    if isinstance(value, dict | list | tuple):
        if len(value) > _LONGEST_CONTAINER:
            return ()
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, types.FunctionType):
        return _used_by(value)
    if isinstance(value, type | types.ModuleType):
        return ()
    methods = (getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__call__"))
    functions = [each for each in methods if isinstance(each, types.FunctionType)]
    return *getattr(value, "__dict__", {}).values(), *functions


def _used_by(function: types.FunctionType) -> list[object]:
    names = function.__code__.co_names
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    used += function.__defaults__ or ()
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    return used
