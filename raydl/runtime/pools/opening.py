"""Starts the kind of readers that a shard's spec calls for."""

from dataclasses import replace

from raydl.errors import GpuError
from raydl.runtime.pools.base import LocalPool, Pool
from raydl.runtime.session import ray_session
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
    if spec.readers.per_shard == 0 or not (spec.may_start_ray or ray_session()):
        return LocalPool(spec)
    from raydl.runtime import cluster
    from raydl.runtime.pools.actors import ActorPool

    cluster.connect()
    if not spec.gpu:
        return ActorPool(spec)
    from raydl.runtime.pools.gpu import GpuPool

    return GpuPool(spec)
