"""Starts the kind of readers that a shard's spec calls for."""

from dataclasses import replace

from raydl.core.randomness import key
from raydl.errors import GpuError
from raydl.runtime import agreement
from raydl.runtime.pools.base import LocalPool, Pool
from raydl.runtime.pools.launcher import Launcher
from raydl.runtime.spec import ShardSpec


def open_pool(spec: ShardSpec) -> Pool:
    if not (spec.gpu and spec.readers.device == "auto"):
        return _open(spec)
    pool, own_fault = None, None
    try:
        pool = _open(spec)
    except GpuError as error:
        own_fault = str(error)
    # A GPU gives other bytes, so either all ranks fall back to the CPU or none does.
    loader = key(repr(spec.order.describe_run(spec.order.batch_size)))
    rank, fault = agreement.first_answer(spec, f"gpu/{loader}", own_fault)
    if fault is None:
        if pool is None:
            raise GpuError(
                f"Rank {rank} decodes on its GPU already, and this rank cannot, so their pixels "
                f'would differ. Set Readers(device="cpu"), or mend the cause. {own_fault}'
            )
        return pool
    if pool:
        pool.close()
    pool = _open(replace(spec, gpu=None))
    following = "" if own_fault else f", like those of rank {rank}"
    pool.fallback = f"The readers use the CPU{following}. {own_fault or fault}"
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
