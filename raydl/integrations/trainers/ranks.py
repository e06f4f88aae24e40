"""Gives each of a trainer's processes its slice, by the trainer's own layout."""

from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from raydl.errors import ArgumentError
from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.integrations.trainers.wrapping import consumer_of
from raydl.order.plan import Plan
from raydl.runtime.consumer import Consumer


class Layout(NamedTuple):
    rank: int = 0
    world_size: int = 1
    replicas: int = 1  # Neighbours that hold parts of one model, and so need the same rows.

    @property
    def data_parallel_size(self) -> int:
        return self.world_size // self.replicas

    @property
    def is_first_replica(self) -> bool:
        return self.rank % self.replicas == 0


_shards: WeakKeyDictionary[Any, dict[Layout, Any]] = WeakKeyDictionary()


def for_rank(batches: Any, layout: Layout, device_type: str = "cpu") -> Any:
    """A whole loader becomes this rank's shard. A shard is never sliced again."""
    if isinstance(batches, TrainDataset):
        serves_as_it_is = layout.world_size == 1 and device_type == "cpu"
        return batches if serves_as_it_is else _shard(batches, layout)
    consumer = consumer_of(batches)
    assert consumer
    own = consumer.spec.rank
    if own.world_size == layout.world_size and own.part.count != layout.data_parallel_size:
        raise _contradiction(own.world_size // own.part.count, layout)
    return batches


def share_the_node(batches: Any, ranks_on_node: int) -> None:
    """The shard's readers take only their part of the node's cores and memory."""
    consumer = consumer_of(batches)
    assert consumer
    consumer.spec = replace(consumer.spec, shards_on_node=ranks_on_node)


def on_device(batches: Any, device: Any) -> Any:
    """Those of `iter_torch_batches` have their device already."""
    is_shard = hasattr(batches, "iter_torch_batches")
    return batches.iter_torch_batches(device=device) if is_shard else batches


def require_the_order_of_the_data(consumer: Consumer) -> None:
    """Predictions come back as a bare sequence, which its reader will match with the data's."""
    order = consumer.spec.order
    part = consumer.spec.rank.part
    if part.count > 1 and part.slicing == "strided":
        advice = 'Pass slicing="contiguous".'
    elif order.has_indices and not _rises(Plan(order.sampling(), 0, drop=False)):
        advice = "Pass sampler=samplers.Sequential()."
    elif not order.has_indices and (order.shuffles or order.lanes > 1):
        advice = "Give the stream shuffle_buffer=0 and lanes=1."
    else:
        return
    raise ArgumentError(f"This loader would give predictions out of the data's order. {advice}")


def _rises(plan: Plan) -> bool:
    last = -1
    for indices in plan:
        if (np.diff(indices, prepend=last) <= 0).any():
            return False
        last = indices[-1]
    return True


def _shard(loader: Any, layout: Layout) -> Any:
    """The same each time, so that it keeps its readers and its position."""
    own = _shards.setdefault(loader, {})
    if layout in own:
        return own[layout]
    if layout.world_size == 1:
        shard = loader.iterator()
    elif loader._replicas in (1, layout.replicas):
        shard = loader._separate_shard(*layout)
    else:
        raise _contradiction(loader._replicas, layout)
    if (consumer := consumer_of(loader)) and not consumer.tracker.is_untouched:
        shard.load_state_dict(loader.state_dict())
    own[layout] = shard
    return shard


def _contradiction(replicas: int, layout: Layout) -> ArgumentError:
    return ArgumentError(
        f"The loader has replicas={replicas}, but the trainer divides its {layout.world_size} "
        f"processes into {layout.data_parallel_size} data-parallel ranks. Build the loader with "
        f"replicas={layout.replicas}."
    )
