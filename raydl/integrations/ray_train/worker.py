"""Facts about the Ray Train worker that a shard may find itself in."""

from typing import Any

import ray.train
from ray.train.utils import _in_ray_train_worker


def worker_device() -> Any:
    if not _in_ray_train_worker():
        return None
    from ray.train.torch import get_device

    return get_device()


def workers_on_node() -> int | None:
    return ray.train.get_context().get_local_world_size() if _in_ray_train_worker() else None


def has_checkpoint() -> bool:
    return _in_ray_train_worker() and ray.train.get_checkpoint() is not None
