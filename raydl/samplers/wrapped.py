"""Finds the samplers that a sampler holds, since a wrapper hides what they state."""

import itertools
from collections.abc import Iterable, Iterator

_MOST_ITEMS = 64  # Of a list or dict of samplers. Longer ones hold indices.
_METHODS_OF_SAMPLERS = ("__iter__", "get_next_batch_indices", "num_steps")


def with_inner_samplers(sampler: object) -> Iterator[object]:
    """Yields a sampler and all the samplers that it wraps."""
    return _samplers_in(sampler, seen=set())


def _samplers_in(value: object, seen: set[int]) -> Iterator[object]:
    if id(value) in seen:
        return
    is_outermost = not seen
    seen.add(id(value))
    held: Iterable[object] = ()
    if type(value) is dict:
        held = itertools.islice(value.values(), _MOST_ITEMS)
    elif type(value) is list or type(value) is tuple:
        held = value[:_MOST_ITEMS]
    elif is_outermost or _is_sampler(value):
        yield value
        held = getattr(value, "__dict__", {}).values()
    for each in held:
        yield from _samplers_in(each, seen)


def _is_sampler(value: object) -> bool:
    """A sampler's dataset may be iterable too, but it has `__getitem__`."""
    kind = type(value)
    draws = any(hasattr(kind, method) for method in _METHODS_OF_SAMPLERS)
    return draws and not hasattr(kind, "__getitem__")
