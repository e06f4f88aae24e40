"""Starts the kind of readers that a shard's spec calls for."""

from dataclasses import replace

from raydl.core.randomness import key
from raydl.errors import GpuError
from raydl.runtime import agreement
from raydl.runtime.pools.base import LocalPool, Pool
from raydl.runtime.pools.launcher import Launcher
from raydl.runtime.spec import ShardSpec


def open_pool(spec: ShardSpec) -> Pool:
    if spec.gpu and spec.readers.device == "auto":
        return _open_on_gpu_or_cpu(spec)
    return _open(spec)


def _open_on_gpu_or_cpu(spec: ShardSpec) -> Pool:
    """Tries the GPU. It gives other bytes, so all ranks fall back to the CPU or none does."""
    pool = None
    own_fault = None
    try:
        pool = _open(spec)
    except GpuError as error:
        own_fault = str(error)
    loader_key = key(repr(spec.order.describe_run(spec.order.batch_size)))
    first_rank, first_fault = agreement.first_answer(spec, f"gpu/{loader_key}", own_fault)
    if first_fault is None:
        if pool is None:
            raise GpuError(
                f"Rank {first_rank} decodes on its GPU already, and this rank cannot, so their "
                f'pixels would differ. Set Readers(device="cpu"), or mend the cause. {own_fault}'
            )
        return pool
    if pool:
        pool.close()
    pool = _open(replace(spec, gpu=None))
    if own_fault:
        pool.fallback = f"The readers use the CPU. {own_fault}"
    else:
        pool.fallback = f"The readers use the CPU, like those of rank {first_rank}. {first_fault}"
    return pool


def _open(spec: ShardSpec) -> Pool:
    if spec.pool_factory:
        return spec.pool_factory(spec)
    if spec.readers.per_shard == 0:
        return LocalPool(spec)
    spec = spec.as_it_can_run()
    if spec.gpu:
        from raydl.runtime.pools.gpu import GpuPool

        return GpuPool(spec, _launcher(spec))
    from raydl.runtime.pools.processes import ProcessPool

    return ProcessPool(spec, _launcher(spec))


def _launcher(spec: ShardSpec) -> Launcher:
    if not spec.uses_ray():
        from raydl.runtime.pools.children import ChildLauncher

        return ChildLauncher(spec)
    from raydl.runtime import cluster
    from raydl.runtime.pools.actors import ActorLauncher

    cluster.connect()
    return ActorLauncher(spec)
