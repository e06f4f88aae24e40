"""Refuses samplers of other loaders that keep to one rank's share of the data."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress

from raydl.errors import ArgumentError

_WORLD_SIZES = ("num_replicas", "world_size", "num_processes", "num_shards")
_RANKS = ("rank", "global_rank", "local_rank", "process_index", "shard_id", "shard_index")
_MOST_ITEMS = 64  # Of a list or dict of samplers. Longer ones hold indices.


def refuse_if_sharded(sampler: object, size: int) -> None:
    for part in _parts(sampler, set()):
        for name in _WORLD_SIZES:
            count = _integer(part, name) or 1
            if count > 1 and (name == "num_replicas" or _takes_a_share(part, size, count)):
                raise ArgumentError(
                    f"{type(part).__name__} has {name}={count}, so it would shard the data a "
                    f"second time, and only 1/{count} of it would be seen. raydl runs one sampler "
                    "for all ranks and slices each global batch itself, so leave out the sharding: "
                    f"build it with {name}=1 and rank 0, or use one of raydl.samplers."
                )


def _takes_a_share(part: object, size: int, count: int) -> bool:
    """Some samplers know the world's size only to arrange all the data for it."""
    if any(_integer(part, name) is not None for name in _RANKS):
        return True
    with suppress(TypeError, NotImplementedError, OverflowError):
        return isinstance(part, Sized) and abs(len(part) - size / count) < 1
    return False


def _integer(part: object, name: str) -> int | None:
    for spelling in (name, f"_{name}"):
        with suppress(Exception):  # A property may ask a process group that does not exist.
            if isinstance(value := getattr(part, spelling), numbers.Integral):
                return int(value)
    return None


def _parts(value: object, seen: set[int]) -> Iterator[object]:
    """A sampler and all that it wraps. Its dataset, known by `__getitem__`, is not among them."""
    if id(value) in seen:
        return
    is_outermost = not seen
    seen.add(id(value))
    inside: Iterable[object] = ()
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        inside = itertools.islice(items, _MOST_ITEMS)  # type: ignore[call-overload]
    elif is_outermost or _is_sampler(value):
        yield value
        inside = getattr(value, "__dict__", {}).values()
    for each in inside:
        yield from _parts(each, seen)


def _is_sampler(value: object) -> bool:
    kind = type(value)
    is_iterable = hasattr(kind, "__iter__") or hasattr(kind, "get_next_batch_indices")
    return is_iterable and not hasattr(kind, "__getitem__")
