"""One consumer's share of a loader's work. It is plain data, so it can be sent anywhere."""

from dataclasses import dataclass

from raydl.batching.collation import Stage
from raydl.order.plan import Order
from raydl.order.slicing import Slice
from raydl.readers import Readers
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.setup import ReaderConfig


@dataclass(frozen=True)
class ShardSpec:
    pipeline: Pipeline
    order: Order
    readers: Readers
    part: Slice
    rank: int
    world_size: int
    shards_on_node: int
    coordinator: str | None  # The name of the split's actor; without one, the consumer plans.
    may_start_ray: bool = True
    name: str = "loader"  # In Ray's metrics.
    use_dali: bool = True
    gpu: str | None = None  # torch's name for the readers' GPU. The consumer fills it in.

    def setup(self, threads: int, stage: Stage) -> ReaderConfig:
        readers = self.readers
        return ReaderConfig(
            threads, stage, readers.timeout, self.gpu, readers._cache_bytes, self.use_dali
        )
