from collections.abc import Mapping
from dataclasses import dataclass

from raydl import arguments
from raydl.errors import ArgumentError, ArgumentTypeError

_MOST_DEFAULT_READERS = 8


@dataclass(frozen=True, kw_only=True)
class Readers:
    """Where a loader's work runs. None of it changes a batch or a saved state.

    Args:
        per_shard: Reader processes for each shard. By default a node's cores are shared among its
            shards. 0 reads in the calling process, where a debugger can follow.
        threads: Threads that decode and transform images in each reader.
        device: "cpu", or "auto", which means the same while there are no GPU readers.
        placement: "local" runs readers on the consumer's node and reserves nothing. "spread" runs
            them on any nodes that have `resources`.
        resources: What each "spread" reader reserves, such as `{"CPU": 4}`. One CPU by default.
        prefetch: Calls that each reader works ahead. A call is one batch, or several cheap ones.
        timeout: Seconds without a batch until an error says what was awaited.

    Example:
        raydl.Loader(photos, global_batch_size=256, readers=raydl.Readers(per_shard=4))
    """

    per_shard: int | None = None
    threads: int | None = None
    device: str = "auto"
    placement: str = "local"
    resources: Mapping[str, float] | None = None
    prefetch: int = 2
    timeout: float = 300

    def __post_init__(self) -> None:
        arguments.optional_integer("per_shard", self.per_shard)
        arguments.optional_integer("threads", self.threads, 1)
        arguments.choice("device", self.device, ("auto", "cpu"))
        arguments.choice("placement", self.placement, ("local", "spread"))
        arguments.integer("prefetch", self.prefetch, 1)
        if not arguments.number("timeout", self.timeout, 0):
            raise ArgumentError("timeout must be above 0 seconds.")
        if self.resources is None:
            return
        if not isinstance(self.resources, Mapping):
            raise ArgumentTypeError(f'resources must be like {{"CPU": 4}}, not {self.resources!r}.')
        for name, amount in self.resources.items():
            arguments.number(f"resources[{name!r}]", amount, 0)
        if self.placement == "local":
            raise ArgumentError('Local readers reserve nothing. Set placement="spread" as well.')

    def _layout(self, cores: int) -> tuple[int, int]:
        """How many readers, with how many threads each, for a shard that has this many cores."""
        count = self.per_shard
        if count is None:
            # Processes scale best, but each holds its own copy of torch and DALI.
            count = cores // -(-cores // _MOST_DEFAULT_READERS)
        if self.placement == "spread" and count:
            return count, self.threads or max(int((self.resources or {}).get("CPU", 1)), 1)
        return count, self.threads or max(cores // max(count, 1), 1)
