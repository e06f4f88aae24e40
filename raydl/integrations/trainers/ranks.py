"""Gives each of a trainer's processes its slice, by the trainer's own layout."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import ArgumentError
from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.integrations.trainers.wrapping import consumer_of
from raydl.order.plan import Plan
from raydl.runtime.consumer import Consumer


class Layout(NamedTuple):
    """The place of this process among a trainer's processes."""

    rank: int = 0
    world_size: int = 1
    replicas: int = 1  # Neighbours that hold parts of one model, and so need the same rows.

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.replicas

    @property
    def is_first_replica(self) -> bool:
        return self.rank % self.replicas == 0


def for_rank(batches: Any, layout: Layout, device_type: str = "cpu") -> Any:
    """Returns this rank's shard of a whole loader. A shard is never sliced again."""
    if isinstance(batches, TrainDataset):
        return _of_loader(batches, layout, device_type)
    own = consumer_of(batches).spec.rank
    if own.world_size == layout.world_size and own.part.count != layout.data_parallel_size:
        raise _contradiction(own.world_size // own.part.count, layout)
    return batches


def share_the_node(batches: object, ranks_on_node: int) -> None:
    """Limits the shard's readers to their part of the node's cores and memory."""
    consumer = consumer_of(batches)
    consumer.spec = replace(consumer.spec, shards_on_node=ranks_on_node)


def on_device(batches: Any, device: object) -> Any:
    """Returns a shard's batches on the device. Other batches have their device already."""
    if hasattr(batches, "iter_torch_batches"):
        return batches.iter_torch_batches(device=device)
    return batches


def require_the_order_of_the_data(consumer: Consumer) -> None:
    """Refuses a loader for predictions, which a script will match with the data by position."""
    order = consumer.spec.order
    part = consumer.spec.rank.part
    if part.count > 1 and part.slicing == "strided":
        advice = 'Pass slicing="contiguous".'
    elif order.has_indices and not _is_ascending(Plan(order.sampling(), 0, drop=False)):
        advice = "Pass sampler=samplers.Sequential()."
    elif not order.has_indices and (order.shuffles or order.lanes > 1):
        advice = "Give the stream shuffle_buffer=0 and lanes=1."
    else:
        return
    raise ArgumentError(f"This loader would give predictions out of the data's order. {advice}")


def _is_ascending(plan: Plan) -> bool:
    last = -1
    for indices in plan:
        if (np.diff(indices, prepend=last) <= 0).any():
            return False
        last = indices[-1]
    return True


def _of_loader(loader: Any, layout: Layout, device_type: str) -> Any:
    """Returns the same shard each time, so that it keeps its readers and its position."""
    if layout.world_size > 1 and loader._replicas not in (1, layout.replicas):
        raise _contradiction(loader._replicas, layout)
    known = loader._trainer_shard
    if known is None and layout.world_size == 1 and device_type == "cpu":
        return loader
    if known is not None and _layout_of(known) == layout:
        return known
    if layout.world_size == 1:
        shard = loader.iterator()
    else:
        shard = loader._separate_shard(layout.rank, layout.world_size, layout.replicas)
    # A mere look at a batch does not count, because often only one rank takes it.
    if known is not None or consumer_of(loader).tracker.was_ever_set:
        shard.load_state_dict(loader.state_dict())
    loader._trainer_shard = shard
    return shard


def _layout_of(shard: object) -> Layout:
    rank = consumer_of(shard).spec.rank
    return Layout(rank.number, rank.world_size, rank.world_size // rank.part.count)


def _contradiction(replicas: int, layout: Layout) -> ArgumentError:
    return ArgumentError(
        f"The loader has replicas={replicas}, but the trainer divides its {layout.world_size} "
        f"processes into {layout.data_parallel_size} data-parallel ranks. Build the loader with "
        f"replicas={layout.replicas}."
    )
