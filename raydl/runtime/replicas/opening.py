"""Chooses a shard's kind of prefetcher. Only the one for replicas needs Ray's pickler."""

from raydl.core import process_group
from raydl.order.base import Dispatcher
from raydl.runtime.link import CoordinatorLink
from raydl.runtime.metrics.counters import Metrics
from raydl.runtime.prefetcher import Prefetcher
from raydl.runtime.spec import ShardSpec


def prefetcher_for(
    spec: ShardSpec, dispatcher: Dispatcher, link: CoordinatorLink | None, metrics: Metrics
) -> Prefetcher:
    # Shards that were not split in one process know each other only through torch's store.
    is_named = spec.may_start_ray or process_group.store_for(spec.rank.world_size) is not None
    if spec.replicas_on_node() == 1 or not is_named:
        return Prefetcher(spec, dispatcher, link, metrics)
    from raydl.runtime.replicas.prefetcher import ReplicaPrefetcher

    return ReplicaPrefetcher(spec, dispatcher, link, metrics)
