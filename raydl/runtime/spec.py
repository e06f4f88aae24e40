"""One shard's share of a loader's work. It is plain data, so it can be sent anywhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from raydl.batching.collation import Phase
from raydl.order.base import Order, Rank
from raydl.readers import Readers
from raydl.runtime.gpu import Gpu
from raydl.runtime.micro_batching import MicroBatching
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.session import is_client, ray_session

if TYPE_CHECKING:
    from raydl.runtime.pools.base import Pool


@dataclass(frozen=True)
class ReaderConfig:
    """Says how one reader works. The pipeline alone decides what it produces."""

    readers: Readers
    threads: int
    phase: Phase
    gpu: Gpu | None
    use_dali: bool
    micro_batching: MicroBatching | None = None


@dataclass(frozen=True)
class ShardSpec:
    """Says what a shard delivers, and where its work runs."""

    pipeline: Pipeline
    readers: Readers
    rank: Rank
    shards_on_node: int = 1
    coordinator: str | None = None  # The name of the split's actor, if it has one.
    may_start_ray: bool = True
    name: str = "loader"  # In Ray's metrics.
    use_dali: bool = True
    gpu: Gpu | None = None  # The readers'. The consumer fills it in.
    pool_factory: "Callable[[ShardSpec], Pool] | None" = None  # For `testing.check`'s own readers.
    micro_batching: MicroBatching | None = None
    shared_as: str = ""  # A name that the shard's replicas have too, if they may share readers.
    replicas_here: int | None = None  # The ranks on its node that have its slice, if that is known.

    @property
    def order(self) -> Order:
        return self.pipeline.order

    def replicas_on_node(self) -> int:
        """Returns how many ranks share this one's readers. A GPU's pixels would not be shared."""
        rank = self.rank
        if not self.shared_as or rank.replicas == 1 or self.readers.per_shard == 0 or self.gpu:
            return 1
        if self.replicas_here:
            return self.replicas_here
        # Launchers number the ranks of a node consecutively.
        node = rank.number // self.shards_on_node
        slices_here = sum(each // self.shards_on_node == node for each in rank.data_parallel_group)
        return min(self.shards_on_node // slices_here, rank.replicas)

    def uses_ray(self) -> bool:
        """Returns whether reader processes would be actors, and not children of this process."""
        if is_client():  # Local readers belong on this machine, which is no node of the cluster.
            return self.readers.placement != "local"
        return self.may_start_ray or ray_session() is not None

    def as_it_can_run(self) -> "ShardSpec":
        """Returns the spec with local readers if there is no Ray to spread them over nodes."""
        if self.readers.placement == "local" or self.uses_ray():
            return self
        return replace(self, readers=replace(self.readers, placement="local", resources=None))

    def reader_config(self, threads: int, phase: Phase) -> ReaderConfig:
        return ReaderConfig(
            self.readers, threads, phase, self.gpu, self.use_dali, self.micro_batching
        )
