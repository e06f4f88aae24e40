"""Refuses a sampler of another library that keeps to one rank's share of the data.

The loader would divide that share among the ranks again, and the rest would never be seen.
"""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress

from raydl.errors import ArgumentError

_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "num_processes", "num_shards")
_RANK_NAMES = ("rank", "global_rank", "local_rank", "process_index", "shard_id", "shard_index")
_MOST_ITEMS = 64  # Of a list or dict of samplers. Longer ones hold indices.


def refuse_if_sharded(sampler: object, source_size: int) -> None:
    for part in _with_inner_samplers(sampler, seen=set()):
        for name in _WORLD_SIZE_NAMES:
            count = _integer_attribute(part, name)
            if count is None or count <= 1:
                continue
            # torch's own name always means sharding. Some samplers know the world's size by another
            # name only to arrange all the data for it.
            if name == "num_replicas" or _has_rank(part) or _has_length(part, source_size / count):
                raise ArgumentError(
                    f"{type(part).__name__} has {name}={count}, so it would shard the data a "
                    f"second time, and only 1/{count} of it would be seen. raydl runs one sampler "
                    "for all ranks and slices each global batch itself, so leave out the sharding: "
                    f"build it with {name}=1 and rank 0, or use one of raydl.samplers."
                )


def _has_rank(sampler: object) -> bool:
    return any(_integer_attribute(sampler, name) is not None for name in _RANK_NAMES)


def _has_length(sampler: object, length: float) -> bool:
    """Returns whether the sampler's length is this one, rounded either way."""
    with suppress(TypeError, NotImplementedError, OverflowError):
        return isinstance(sampler, Sized) and abs(len(sampler) - length) < 1
    return False


def _integer_attribute(sampler: object, name: str) -> int | None:
    for spelling in (name, f"_{name}"):
        with suppress(Exception):  # A property may ask a process group that does not exist.
            value = getattr(sampler, spelling)
            if isinstance(value, numbers.Integral):
                return int(value)
    return None


def _with_inner_samplers(value: object, seen: set[int]) -> Iterator[object]:
    """Yields a sampler and all the samplers that it wraps."""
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
        yield from _with_inner_samplers(each, seen)


def _is_sampler(value: object) -> bool:
    """A sampler's dataset may be iterable too, but it has `__getitem__`."""
    kind = type(value)
    is_iterable = hasattr(kind, "__iter__") or hasattr(kind, "get_next_batch_indices")
    return is_iterable and not hasattr(kind, "__getitem__")
