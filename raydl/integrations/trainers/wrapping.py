"""What the glue for every trainer needs."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.runtime.consumer import Consumer

_shards: WeakKeyDictionary[Any, dict[tuple[int, int], Any]] = WeakKeyDictionary()


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> bool:
    """`wrapper` gets the original method first. False if this version has no such method."""
    if (original := getattr(owner, name, None)) is None:
        return False

    @functools.wraps(original)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)
    return True


def consumer_of(batches: object) -> Consumer | None:
    """Of a loader, a shard or its passes. `None` for anything else."""
    parts = getattr(batches, "__dict__", {}).values()
    return next((part for part in parts if isinstance(part, Consumer)), None)


def for_rank(batches: Any, rank: int, world_size: int) -> Any:
    """A whole loader becomes this rank's shard. A shard is never sliced again."""
    is_whole = isinstance(batches, TrainDataset)
    return _shard(batches, rank, world_size) if is_whole and world_size > 1 else batches


def on_device(batches: Any, device: Any) -> Any:
    """Those of `iter_torch_batches` have their device already."""
    if isinstance(batches, TrainDataset) and device.type != "cpu":
        batches = _shard(batches, 0, 1)
    is_shard = hasattr(batches, "iter_torch_batches")
    return batches.iter_torch_batches(device=device) if is_shard else batches


def _shard(loader: Any, rank: int, world_size: int) -> Any:
    """The same each time, so that it keeps its readers and its position."""
    own = _shards.setdefault(loader, {})
    if (rank, world_size) not in own:
        own[rank, world_size] = (
            loader.shard(rank, world_size) if world_size > 1 else loader.iterator()
        )
        if (consumer := consumer_of(loader)) and not consumer.tracker.is_untouched:
            own[rank, world_size].load_state_dict(loader.state_dict())
    return own[rank, world_size]
