"""Facts about the Ray Train worker that a shard may find itself in."""

import importlib
from typing import Any

import ray.train

from raydl.errors import GpuError, RaydlError
from raydl.readers import Readers, is_spread


def _in_ray_train_worker() -> bool:
    """Asks Ray's private function, because every public one raises or logs outside a worker."""
    try:
        ask = importlib.import_module("ray.train.utils")._in_ray_train_worker  # noqa: SLF001
    except (ModuleNotFoundError, AttributeError) as error:
        raise RaydlError(
            f"raydl needs ray.train.utils._in_ray_train_worker, which Ray {ray.__version__} lacks. "
            "Upgrade raydl, or use a Ray from 2.51 to 2.61, with which it was tested."
        ) from error
    return ask()


def worker_device() -> Any:
    if not _in_ray_train_worker():
        return None
    from ray.train.torch import get_device

    return get_device()


def require_a_gpu(readers: Readers, consumer_device: str) -> None:
    """Refuses GPU readers in a worker that has reserved none. Ray shows it other jobs' GPUs too."""
    if readers.device != "gpu" or is_spread(readers) or consumer_device.startswith("cuda:"):
        return
    if (own := worker_device()) is not None and own.type != "cuda":
        raise GpuError(
            'Readers(device="gpu") needs a GPU, but this Ray Train worker has reserved none. Set '
            'ScalingConfig(use_gpu=True), or Readers(device="cpu").'
        )


def workers_on_node() -> int | None:
    return ray.train.get_context().get_local_world_size() if _in_ray_train_worker() else None


def has_checkpoint() -> bool:
    return _in_ray_train_worker() and ray.train.get_checkpoint() is not None
