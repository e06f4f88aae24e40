"""Starts the kind of readers that an assignment calls for."""

from dataclasses import replace

from raydl.errors import GpuError
from raydl.runtime.assignment import Assignment
from raydl.runtime.pool import Pool, ray_session


def open_pool(assignment: Assignment) -> Pool:
    try:
        return _open(assignment)
    except GpuError as error:
        if assignment.readers.device != "auto":
            raise
        fallback = f"The readers use the CPU. {error}"
    pool = _open(replace(assignment, gpu=None))
    pool.fallback = fallback
    return pool


def _open(assignment: Assignment) -> Pool:
    if assignment.readers.per_shard == 0 or not (assignment.may_start_ray or ray_session()):
        return Pool(assignment)
    from raydl.runtime import cluster
    from raydl.runtime.actor_pool import ActorPool

    cluster.connect()
    if not assignment.gpu:
        return ActorPool(assignment)
    from raydl.runtime.gpu_pool import GpuPool

    return GpuPool(assignment)
