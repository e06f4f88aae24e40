"""Gives each of a trainer's processes its slice, by the trainer's own layout."""

from dataclasses import replace
from typing import Any

import numpy as np

from raydl.errors import ArgumentError
from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.integrations.trainers.wrapping import consumer_of
from raydl.order.mesh import Layout
from raydl.order.plan import Plan
from raydl.runtime.consumer import Consumer


def for_rank(batches: Any, layout: Layout, device_type: str = "cpu") -> Any:
    """Returns this rank's shard of a whole loader. A shard is never sliced again."""
    if isinstance(batches, TrainDataset):
        return _of_loader(batches, layout, device_type)
    own = _layout_of(batches)
    if own.mesh_group:
        _check_mesh(own, layout)
    elif own.world_size == layout.world_size and own.replicas != layout.replicas:
        raise _contradiction(own.replicas, layout)
    return batches


def is_first_replica(consumer: Consumer, layout: Layout) -> bool:
    own = consumer.spec.rank
    if own.mesh_group and own.world_size == layout.world_size:
        return 0 in own.mesh_group
    return layout.rank % layout.replicas == 0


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
    if part.count > 1 and part.slicing != "contiguous":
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
    if loader._mesh:
        _check_mesh(loader._mesh, layout)
        layout = loader._mesh
    elif layout.world_size > 1 and loader._replicas not in (1, layout.replicas):
        raise _contradiction(loader._replicas, layout)
    known = loader._trainer_shard
    if known is None and layout.world_size == 1 and device_type == "cpu":
        return loader
    if known is not None and (loader._mesh or _layout_of(known) == layout):
        return known
    shard = loader.iterator() if layout.world_size == 1 else loader._separate_shard(layout)
    # A mere look at a batch does not count, because often only one rank takes it.
    if known is not None or consumer_of(loader).tracker.was_ever_set:
        shard.load_state_dict(loader.state_dict())
    loader._trainer_shard = shard
    return shard


def _layout_of(shard: object) -> Layout:
    rank = consumer_of(shard).spec.rank
    return Layout(rank.number, rank.world_size, rank.replicas, rank.mesh_group)


def _check_mesh(mesh: Layout, trainer: Layout) -> None:
    """A trainer that has divided no model may still be given one that the script has divided."""
    if trainer.replicas == 1:
        return
    own = (mesh.data_parallel_rank, mesh.data_parallel_size)
    if own != (trainer.data_parallel_rank, trainer.data_parallel_size):
        raise ArgumentError(
            f"By the loader's mesh, this process is data-parallel rank {own[0]} of {own[1]}, but "
            f"by the trainer's it is {trainer.data_parallel_rank} of {trainer.data_parallel_size}. "
            "Give the loader the trainer's mesh, or none."
        )


def _contradiction(replicas: int, layout: Layout) -> ArgumentError:
    return ArgumentError(
        f"The loader has replicas={replicas}, but the trainer divides its {layout.world_size} "
        f"processes into {layout.data_parallel_size} data-parallel ranks. Build the loader with "
        f"replicas={layout.replicas}."
    )
