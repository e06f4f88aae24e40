"""Keeps a loader and the training function on the same objects, in a Ray Train worker too.

Ray pickles the function apart from the shards. A dataset that the function has captured, in its
closure, its config or a global, would arrive as a second copy, and a change to it would reach no
reader. So such a loader also travels with the function, and takes over the worker's shard.
"""

import enum
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydl.core import holdings
from raydl.storage import pickling


def with_shared_loaders(
    run: Callable[[], object], function: object, config: object, loaders: Mapping[str, Any]
) -> Callable[[], object]:
    """Returns what a worker calls in place of `run`, which is Ray's call of `function(config)`."""
    captured = _captured_by(function, config)
    module_datasets = _datasets_in_module_of(function, loaders)
    known = {*captured, *map(id, module_datasets.values())}
    sharing = {
        name: loader
        for name, loader in loaders.items()
        if id(loader) in known or not known.isdisjoint(_held_by(loader))
    }
    if not sharing:
        return run
    # A loader makes a pickle of its own, in which nothing can be shared.
    captured_loaders = {name: each for name, each in sharing.items() if id(each) in captured}
    references = [value for value in captured.values() if holdings.package_of(value) != "raydl"]
    pickled = pickling.Pickled.of(_Cargo(sharing, module_datasets), references)
    names = list(loaders)

    def train() -> object:
        _take_over(pickled, names, captured_loaders, function)
        return run()

    train.__name__ = getattr(run, "__name__", train.__name__)  # Ray's dashboard shows it.
    return train


@dataclass
class _Cargo:
    loaders: dict[str, Any]  # By their keys in `datasets=`.
    module_datasets: dict[str, object]  # By their names in the function's module.


def _take_over(
    pickled: pickling.Pickled, names: list[str], captured_loaders: dict[str, Any], function: Any
) -> None:
    import ray.train

    from raydl.integrations.ray_data.shard import Shard

    # The shards come first, because each pickle of a script's class replaces its methods.
    shards = {name: ray.train.get_dataset_shard(name) for name in names}
    cargo: _Cargo = pickled.load()
    for name, loader in cargo.loaders.items():
        if isinstance(shard := shards[name], Shard):
            loader._take_over(shard)  # noqa: SLF001
        if name in captured_loaders:
            vars(captured_loaders[name]).update(vars(loader))
    if cargo.module_datasets:
        function.__globals__.update(cargo.module_datasets)


def _captured_by(function: object, config: object) -> dict[int, object]:
    """Returns the changeable objects that Ray will pickle with the function, by their IDs."""
    held = holdings.walk((function, config), stops_at=_travels_by_name)
    return {id(value): value for _, value in held if _is_changeable(value)}


def _held_by(loader: Any) -> dict[int, object]:
    held = holdings.walk(loader._user_objects(), stops_at=_travels_by_name)  # noqa: SLF001
    return {id(value): value for _, value in held}


def _datasets_in_module_of(function: object, loaders: Mapping[str, Any]) -> dict[str, object]:
    """Returns the loaders' datasets that a worker would build anew, as it imports the function."""
    if not (isinstance(function, types.FunctionType) and _travels_by_name(function)):
        return {}
    held = {number for loader in loaders.values() for number in _held_by(loader)}
    return {
        name: value
        for name, value in function.__globals__.items()
        if id(value) in held and holdings.is_dataset(value)
    }


def _travels_by_name(value: object) -> bool:
    """Tells whether the value is a function or a class that a worker imports."""
    if not isinstance(value, type | types.FunctionType) or "<" in value.__qualname__:
        return False
    return value.__module__ != "__main__" and value.__module__ in sys.modules


def _is_changeable(value: object) -> bool:
    """An array does not count, because it reaches a worker read-only."""
    if isinstance(value, type | types.FunctionType | types.ModuleType | enum.Enum | np.ndarray):
        return False
    return isinstance(value, dict | list | set) or bool(holdings.attributes_of(value))
