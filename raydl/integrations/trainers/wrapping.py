"""What the glue for every trainer needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raydl.runtime.consumer import Consumer


class Wrapper(NamedTuple):
    owner: object  # A class or a module.
    name: str
    function: Callable[..., Any]  # It gets the original method first.


def wrap(wrappers: Sequence[Wrapper]) -> None:
    """Installs all, or raises `AttributeError` and installs none."""
    originals = [getattr(each.owner, each.name) for each in wrappers]
    for wrapper, original in zip(wrappers, originals, strict=True):
        setattr(wrapper.owner, wrapper.name, _wrapped(original, wrapper.function))


def _wrapped(original: Any, function: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return function(original, *arguments, **options)

    return wrapped


def consumer_of(batches: object) -> Consumer | None:
    """Of a loader, a shard or its passes. `None` for anything else."""
    parts = getattr(batches, "__dict__", {}).values()
    return next((part for part in parts if isinstance(part, Consumer)), None)
