"""`Readers`, the settings of where a loader's work runs, and the numbers that follow from them."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from raydl.core import arguments
from raydl.errors import ArgumentError, ArgumentTypeError

_SMALLEST_CACHE = 100_000
_SMALLEST_DISK_CACHE = 1_000_000
_DEFAULT_IDLE_SECONDS = 600
_MOST_DEFAULT_READERS = 8
_BYTES_A_READER = 1 << 30  # With torch and its prefetched batches, and as much again to spare.
_MOST_DEFAULT_GPU_READERS = 2  # Each has a CUDA context, which takes memory from the model.


@dataclass(frozen=True, kw_only=True)
class Readers:
    """Where a loader's work runs. None of it changes a batch or a saved state.

    Args:
        per_shard: Reader processes for each shard. By default the job's cores and free memory on
            a node are shared among its shards. 0 reads in the calling process, where a debugger
            can follow.
        threads: Threads that decode and transform images in each reader.
        device: Where images are decoded and transformed: "cpu", "gpu", or "auto", which is the
            consumer's GPU for JPEGs where there are at most 4 cores a GPU, and else the CPU.
        placement: "local" runs readers on the consumer's node and reserves nothing. "spread" runs
            them on any nodes that have `resources`.
        resources: What each "spread" reader reserves, such as `{"CPU": 4}`. One CPU by default.
        prefetch: Calls that each reader works ahead. A call is one batch, or several cheap ones.
        cache: Shared memory on each node for the source's decoded images and for the frames of
            its clips and windows, such as "8GB".
        disk_cache: Disk on each node for the bytes of remote files, such as "200GB". Later epochs
            and later jobs read them from there.
        disk_cache_dir: The folder for that, on a disk of the node's own. By default `/var/tmp`.
        timeout: Seconds without a batch until an error says what was awaited.
        idle_timeout: Seconds without a request for a batch until the readers end and free their
            memory. The next request starts them again, with the same batches. By default it is
            600, unless they hold a `cache` or are within a stream that would have to be replayed.
            `math.inf` keeps them.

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
    disk_cache: str | int | None = None
    disk_cache_dir: str | os.PathLike[str] | None = None
    timeout: float = 300
    idle_timeout: float | None = None

    def __post_init__(self) -> None:
        arguments.optional_integer("per_shard", self.per_shard)
        arguments.optional_integer("threads", self.threads, 1)
        arguments.choice("device", self.device, ("auto", "cpu", "gpu"))
        arguments.choice("placement", self.placement, ("local", "spread"))
        arguments.integer("prefetch", self.prefetch, 1)
        if not arguments.number("timeout", self.timeout, 0):
            raise ArgumentError("timeout must be above 0 seconds.")
        if self.idle_timeout is not None:
            self._check_idle_timeout()
        if cache_bytes(self) and self.device == "gpu":
            raise ArgumentError('The cache is for CPU readers. Leave out cache, or device="gpu".')
        disk_cache_bytes(self)
        if self.disk_cache_dir is not None:
            self._fix_disk_cache_dir()
        if self.resources is not None:
            self._check_resources()
        if self.device == "gpu" and is_spread(self) and not reserved(self).get("GPU"):
            raise ArgumentError('Spread GPU readers need a share, like resources={"GPU": 0.5}.')

    def _check_idle_timeout(self) -> None:
        if not arguments.number("idle_timeout", self.idle_timeout, 0):
            raise ArgumentError("idle_timeout must be above 0 seconds. math.inf keeps the readers.")

    def _fix_disk_cache_dir(self) -> None:
        """Makes the path absolute, so that it means the same in every reader."""
        folder = self.disk_cache_dir
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentTypeError(f"disk_cache_dir must be a path, not {folder!r}.")
        if not folder or "://" in str(folder):
            raise ArgumentError(f"disk_cache_dir must be a folder on each node, not {folder!r}.")
        if self.disk_cache is None:
            raise ArgumentError('disk_cache_dir needs a size as well, like disk_cache="200GB".')
        object.__setattr__(self, "disk_cache_dir", os.path.abspath(os.path.expanduser(folder)))

    def _check_resources(self) -> None:
        if not isinstance(self.resources, Mapping):
            raise ArgumentTypeError(f'resources must be like {{"CPU": 4}}, not {self.resources!r}.')
        for name, amount in self.resources.items():
            arguments.number(f"resources[{name!r}]", amount, 0)
        if self.placement == "local":
            raise ArgumentError('Local readers reserve nothing. Set placement="spread" as well.')


def cache_bytes(readers: Readers) -> int:
    size = readers.cache
    return 0 if size is None else arguments.byte_size("cache", size, _SMALLEST_CACHE)


def disk_cache_bytes(readers: Readers) -> int:
    size = readers.disk_cache
    return 0 if size is None else arguments.byte_size("disk_cache", size, _SMALLEST_DISK_CACHE)


def idle_seconds(readers: Readers) -> float:
    if readers.idle_timeout is not None:
        return readers.idle_timeout
    if readers.cache:  # It ends with its last reader.
        return math.inf
    return _DEFAULT_IDLE_SECONDS


def is_spread(readers: Readers) -> bool:
    return readers.placement == "spread" and readers.per_shard != 0


def reserved(readers: Readers) -> dict[str, float]:
    """Returns the resources that each spread reader reserves."""
    return dict(readers.resources or {"CPU": 1})


def reader_count(readers: Readers, room: int, on_gpu: bool, memory: float = math.inf) -> int:
    """Returns the readers of a shard with `room` cores and `memory` free bytes.

    For spread readers, `room` is the number that the cluster has resources for.
    """
    if readers.per_shard is not None:
        return readers.per_shard
    most = _MOST_DEFAULT_GPU_READERS if on_gpu else _MOST_DEFAULT_READERS
    if is_spread(readers):
        return min(room, most)
    most = int(min(most, max(memory / _BYTES_A_READER, 1)))
    if on_gpu:
        return min(room, most)
    # Processes scale best, but each holds its own copy of Ray, and of whatever a Map imports.
    return room // math.ceil(room / most)


def thread_count(readers: Readers, room: int, count: int) -> int:
    """Returns the threads of each of `count` readers."""
    if readers.threads:
        return readers.threads
    if is_spread(readers):
        return max(int(reserved(readers).get("CPU", 1)), 1)
    return max(room // count, 1)
