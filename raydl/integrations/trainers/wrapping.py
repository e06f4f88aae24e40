"""Wraps a trainer's methods, and tells raydl's batches from any other loader."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raydl.runtime.consumer import Consumer

Original = Callable[..., Any]  # A trainer's own method.


class Wrapper(NamedTuple):
    owner: object  # A class or a module.
    name: str
    function: Callable[..., Any]  # It gets the original method, and then that method's arguments.


def wrap(wrappers: Sequence[Wrapper]) -> None:
    """Installs all wrappers, or raises `AttributeError` and installs none."""
    originals = [getattr(each.owner, each.name) for each in wrappers]
    for wrapper, original in zip(wrappers, originals, strict=True):
        setattr(wrapper.owner, wrapper.name, _wrapped(original, wrapper.function))


def _wrapped(original: Original, function: Callable[..., Any]) -> Original:
    @functools.wraps(original)
    def wrapped(*arguments: object, **options: object) -> object:
        return function(original, *arguments, **options)

    return wrapped


def is_ours(batches: object) -> bool:
    """Tells whether this is a loader, a shard or a shard's passes."""
    return bool(_consumers_in(batches))


def consumer_of(batches: object) -> Consumer:
    """Returns the consumer behind a loader, a shard or a shard's passes."""
    return _consumers_in(batches)[0]


def _consumers_in(batches: object) -> list[Consumer]:
    return [part for part in getattr(batches, "__dict__", {}).values() if type(part) is Consumer]
