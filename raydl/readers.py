from collections.abc import Mapping
from dataclasses import dataclass

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError

_SMALLEST_CACHE = 100_000
_MOST_DEFAULT_READERS = 8
_MOST_DEFAULT_GPU_READERS = 2  # Each has a CUDA context, which takes memory from the model.


@dataclass(frozen=True, kw_only=True)
class Readers:
    """Where a loader's work runs. None of it changes a batch or a saved state.

    Args:
        per_shard: Reader processes for each shard. By default a node's cores are shared among its
            shards. 0 reads in the calling process, where a debugger can follow.
        threads: Threads that decode and transform images in each reader.
        device: Where images are decoded and transformed: "cpu", "gpu", or "auto", which is the
            consumer's GPU if batches go to one and the transforms can run there.
        placement: "local" runs readers on the consumer's node and reserves nothing. "spread" runs
            them on any nodes that have `resources`.
        resources: What each "spread" reader reserves, such as `{"CPU": 4}`. One CPU by default.
        prefetch: Calls that each reader works ahead. A call is one batch, or several cheap ones.
        cache: Shared memory on each node for the source's decoded images, such as "8GB".
        timeout: Seconds without a batch until an error says what was awaited.

    Example:
        readers = raydl.Readers(per_shard=4, cache="8GB")
        raydl.Loader(photos, global_batch_size=256, transform=T.Decode(), readers=readers)
    """

    per_shard: int | None = None
    threads: int | None = None
    device: str = "auto"
    placement: str = "local"
    resources: Mapping[str, float] | None = None
    prefetch: int = 2
    cache: str | int | None = None
    timeout: float = 300

    def __post_init__(self) -> None:
        arguments.optional_integer("per_shard", self.per_shard)
        arguments.optional_integer("threads", self.threads, 1)
        arguments.choice("device", self.device, ("auto", "cpu", "gpu"))
        arguments.choice("placement", self.placement, ("local", "spread"))
        arguments.integer("prefetch", self.prefetch, 1)
        if not arguments.number("timeout", self.timeout, 0):
            raise ArgumentError("timeout must be above 0 seconds.")
        if self._cache_bytes and self.device == "gpu":
            raise ArgumentError('The cache is for CPU readers. Leave out cache, or device="gpu".')
        if self.resources is not None:
            self._check_resources()
        if self.device == "gpu" and self._is_spread and not self._reserved.get("GPU"):
            raise ArgumentError('Spread GPU readers need a share, like resources={"GPU": 0.5}.')

    def _check_resources(self) -> None:
        if not isinstance(self.resources, Mapping):
            raise ArgumentTypeError(f'resources must be like {{"CPU": 4}}, not {self.resources!r}.')
        for name, amount in self.resources.items():
            arguments.number(f"resources[{name!r}]", amount, 0)
        if self.placement == "local":
            raise ArgumentError('Local readers reserve nothing. Set placement="spread" as well.')

    @property
    def _cache_bytes(self) -> int:
        return (
            0 if self.cache is None else arguments.byte_size("cache", self.cache, _SMALLEST_CACHE)
        )

    @property
    def _is_spread(self) -> bool:
        return self.placement == "spread" and self.per_shard != 0

    @property
    def _reserved(self) -> dict[str, float]:
        """By each spread reader."""
        return dict(self.resources or {"CPU": 1})

    def _count(self, room: int, on_gpu: bool) -> int:
        """How many readers a shard gets that has `room` cores, or places for spread readers."""
        if self.per_shard is not None:
            return self.per_shard
        if on_gpu or self._is_spread:
            return min(room, _MOST_DEFAULT_GPU_READERS if on_gpu else _MOST_DEFAULT_READERS)
        # Processes scale best, but each holds its own copy of torch and DALI.
        return room // -(-room // _MOST_DEFAULT_READERS)

    def _threads(self, room: int, count: int) -> int:
        cores = int(self._reserved.get("CPU", 1)) if self._is_spread else room // count
        return self.threads or max(cores, 1)
