"""Finds what a user's dataset or function holds, without running its code or reading its data."""

import dis
import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

_DEPTH = 12  # Enough for a step's option in a dataset in a `Subset` of a `ConcatDataset`.
_MOST_VALUES = 100_000
_LONGEST_CONTAINER = 256  # A longer one holds data, unless it is a list of datasets.
_MOST_DATASETS = 10_000
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
# Their objects change by themselves, and lead to everything else in the process.
_CLOSED_PACKAGES = frozenset(
    {"raydl", "ray", "logging", "threading", "pandas", "h5py", "fsspec", "pathlib"}
)
_ENTRY_POINTS = ("__getitem__", "__iter__", "__call__")
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Link(NamedTuple):
    """Says how one value holds another. A "variable" is one that a function or a class has."""

    kind: Literal["attribute", "item", "variable"]
    name: Any

    def __str__(self) -> str:
        return f"[{self.name!r}]" if self.kind == "item" else f".{self.name}"


Route = tuple[Link, ...]


def walk(
    holder: object, stops_at: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[Route, Any]]:
    """Yields the holder and all that it holds, nearest first. It looks into each value once."""
    waiting: deque[tuple[Route, Any]] = deque([((), holder)])
    seen: dict[int, object] = {}
    count = 0
    while waiting:
        route, value = waiting.popleft()
        yield route, value
        if type(value) in _SCALARS or id(value) in seen:
            continue
        seen[id(value)] = value
        if len(route) == _DEPTH or count > _MOST_VALUES:
            continue
        if stops_at(value) or holds_data(value) or package_of(value) in _CLOSED_PACKAGES:
            continue
        for link, held in held_by(value):
            waiting.append(((*route, link), held))
            count += 1


def is_plain(value: object) -> bool:
    """Tells whether the value is a number, a string or a short tuple of those."""
    if type(value) is tuple:
        return len(value) <= _LONGEST_CONTAINER and all(map(is_plain, value))
    return type(value) in _SCALARS


def holds_data(value: object) -> bool:
    """Tells whether the value is a container that is too long to look into."""
    if not isinstance(value, dict | list | tuple) or len(value) <= _LONGEST_CONTAINER:
        return False
    return isinstance(value, dict) or len(value) > _MOST_DATASETS or not is_dataset(value[0])


def is_dataset(value: object) -> bool:
    """Tells whether the value can be indexed, and is no string, container or array."""
    kind = type(value)
    is_a_value = issubclass(kind, str | bytes | list | tuple | Mapping) or hasattr(kind, "shape")
    return hasattr(kind, "__getitem__") and not is_a_value


def package_of(value: object) -> str:
    """Returns the top-level package that defines a function, a class or an object's class."""
    owner = value if isinstance(value, type | types.FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0]


def held_by(value: Any) -> list[tuple[Link, Any]]:
    """Returns what the value holds directly."""
    if isinstance(value, types.ModuleType):
        return []
    if isinstance(value, type):
        return _variables(_of_class(value))
    if isinstance(value, types.FunctionType):
        return _variables(_of_function(value))
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        owner = (Link("attribute", "__self__"), getattr(value, "__self__", None))
        return [owner, (Link("variable", "__func__"), value.__func__)]
    if isinstance(value, functools.partial):
        return [(Link("attribute", n), getattr(value, n)) for n in ("func", "args", "keywords")]
    held = [(Link("attribute", name), each) for name, each in attributes_of(value).items()]
    if isinstance(value, dict):
        held += [(Link("item", name), each) for name, each in list(dict.items(value))]
    elif isinstance(value, list | tuple):
        held += [(Link("item", place), each) for place, each in enumerate(value)]
    if package_of(value) != "builtins":
        held.append((Link("variable", "__class__"), type(value)))
    return held


def attributes_of(value: object) -> dict[str, Any]:
    """Returns a copy of the object's own attributes, with those in slots."""
    found: dict[str, Any] = {}
    for name in ("__dict__", *_slots_of(type(value))):  # type: ignore[arg-type]
        try:
            found[name] = object.__getattribute__(value, name)
        except AttributeError:
            continue
    return {**found.pop("__dict__", {}), **found}


@functools.lru_cache(256)
def _slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _variables(named: dict[str, Any]) -> list[tuple[Link, Any]]:
    return [(Link("variable", name), value) for name, value in named.items()]


def _of_class(kind: type) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        is_foreign = _is_from_a_library(base)
        for name, value in vars(base).items():
            if name in _ENTRY_POINTS or not (is_foreign or name.startswith(("__", "_abc_"))):
                found[name] = value
    return dict(sorted(found.items()))  # A class that was pickled has them in another order.


def _is_from_a_library(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or file.startswith(_LIBRARY_FOLDERS)


def _of_function(function: types.FunctionType) -> dict[str, Any]:
    known = function.__globals__
    used = {name: known[name] for name in _globals_in(function.__code__) if name in known}
    used["__defaults__"] = function.__defaults__
    used["__kwdefaults__"] = function.__kwdefaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            used[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    return used


@functools.lru_cache(1024)
def _globals_in(code: types.CodeType) -> list[str]:
    """Returns the globals that the code reads. `co_names` would include attributes' names too."""
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # A comprehension, or an inner function.
            names += _globals_in(constant)
    return names
