"""Whether a shard's readers use a GPU, which one, and why."""

import os
from typing import NamedTuple

from raydl.errors import GpuError
from raydl.readers import is_spread, reserved
from raydl.runtime.gpu import Gpu
from raydl.runtime.session import ray_session
from raydl.runtime.spec import ShardSpec

_MOST_CORES_A_GPU = 4  # With more, CPU readers are expected to be the faster ones.


class Choice(NamedTuple):
    gpu: Gpu | None  # `None` for CPU readers.
    reason: str
    gpu_may_help: bool = False  # Whether only the number of cores spoke against it.


def default_device(spec: ShardSpec) -> str:
    """Where batches go if nobody says: they stay on a GPU that was asked for by name."""
    readers = spec.readers
    return "cuda" if readers.device == "gpu" and readers.placement == "local" else "cpu"


def choose(spec: ShardSpec, consumer_device: str) -> Choice:
    readers = spec.as_it_can_run().readers
    on_gpu = consumer_device.startswith("cuda")
    if readers.device == "cpu":
        return Choice(None, 'device="cpu" is set')
    if readers.device == "gpu":
        gpu = (
            _first_gpu() if is_spread(readers) else _gpu_here(consumer_device if on_gpu else "cuda")
        )
        return Choice(gpu, 'device="gpu" is set')
    if is_spread(readers) and not reserved(readers).get("GPU"):
        return Choice(None, "they reserve no GPU")
    if not (on_gpu or is_spread(readers)):
        return Choice(None, "batches stay on the CPU")
    if readers.cache:
        return Choice(None, "the cache is for CPU readers")
    if obstacle := spec.pipeline.gpu_obstacle:
        return Choice(None, obstacle)
    if is_spread(readers):
        return Choice(_first_gpu(), "they reserve a GPU, and the images are JPEGs")
    cores = _cores_a_gpu()
    if cores > _MOST_CORES_A_GPU:
        return Choice(None, f"this node has {cores:.3g} cores a GPU", gpu_may_help=True)
    return Choice(_gpu_here(consumer_device), f"this node has only {cores:.3g} cores a GPU")


def _cores_a_gpu() -> float:
    """A Ray Train worker sees only its own job's GPUs, but Ray knows all of the node's."""
    import torch

    cores, gpus = len(os.sched_getaffinity(0)), 0.0
    if ray_session():
        from raydl.runtime import cluster

        cores, gpus = cluster.cores_here(), cluster.resources_here().get("GPU", 0)
    return cores / max(gpus, torch.cuda.device_count(), 1)


def _first_gpu() -> Gpu:
    """Ray shows an actor only the GPUs that it has reserved."""
    return Gpu("cuda:0")


def _gpu_here(device: str) -> Gpu:
    import torch

    if not torch.cuda.is_available():
        raise GpuError(
            "GPU readers use the GPU of the process that iterates, but torch sees none here. Under "
            'Ray Train, set ScalingConfig(use_gpu=True). Or use Readers(device="cpu"), or '
            'placement="spread" with resources={"GPU": 1} for the GPUs of other nodes.'
        )
    index = torch.device(device).index
    return Gpu(f"cuda:{torch.cuda.current_device() if index is None else index}")
