"""One consumer's share of a loader's work. It is plain data, so it can be sent anywhere."""

from dataclasses import dataclass

from raydl.collate.collation import Stage
from raydl.reading.recipe import Recipe
from raydl.reading.setup import Setup
from raydl.runtime.settings import Readers
from raydl.samplers.plan import Order
from raydl.samplers.slicing import Slice


@dataclass(frozen=True)
class Assignment:
    recipe: Recipe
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

    def setup(self, threads: int, stage: Stage) -> Setup:
        readers = self.readers
        return Setup(threads, stage, readers.timeout, self.gpu, readers._cache_bytes, self.use_dali)
