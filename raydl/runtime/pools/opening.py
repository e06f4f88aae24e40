"""Starts the kind of readers that a shard's spec calls for."""

from dataclasses import replace

from raydl.errors import GpuError
from raydl.runtime.pools.base import LocalPool, Pool
from raydl.runtime.pools.launcher import Launcher
from raydl.runtime.spec import ShardSpec


def open_pool(spec: ShardSpec) -> Pool:
    try:
        return _open(spec)
    except GpuError as error:
        if spec.readers.device != "auto":
            raise
        fallback = f"The readers use the CPU. {error}"
    pool = _open(replace(spec, gpu=None))
    pool.fallback = fallback
    return pool


def _open(spec: ShardSpec) -> Pool:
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
