"""Refuses a sampler of another library that keeps to one rank's share of the data.

The loader would divide that share among the ranks again, and the rest would never be seen.
"""

import numbers
from collections.abc import Sized
from contextlib import suppress

from raydl.errors import ArgumentError
from raydl.samplers.wrapped import with_inner_samplers

_WORLD_SIZE_NAMES = ("num_replicas", "world_size", "num_processes", "num_shards")
_RANK_NAMES = ("rank", "global_rank", "local_rank", "process_index", "shard_id", "shard_index")


def refuse_if_sharded(sampler: object, source_size: int) -> None:
    for part in with_inner_samplers(sampler):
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
