"""Decides whether a shard's readers use a GPU, which one, and why."""

import math
import os
from typing import NamedTuple

from raydl.errors import GpuError
from raydl.readers import is_spread, reserved
from raydl.runtime import agreement, cores
from raydl.runtime.gpu import Gpu
from raydl.runtime.session import ray_session
from raydl.runtime.spec import ShardSpec

_MOST_CORES_A_GPU = 4  # With more, CPU readers are expected to be the faster ones.


class Choice(NamedTuple):
    gpu: Gpu | None  # `None` for CPU readers.
    reason: str
    gpu_may_help: bool = False  # Whether only the number of cores spoke against it.


def default_device(spec: ShardSpec) -> str:
    """Returns where batches go if nobody says. They stay on a GPU that was asked for by name."""
    if spec.readers.device == "gpu" and spec.readers.placement == "local":
        return "cuda"
    return "cpu"


def choose(spec: ShardSpec, consumer_device: str) -> Choice:
    """Chooses the readers' device, given the one that batches are delivered on."""
    readers = spec.as_it_can_run().readers
    delivers_on_gpu = consumer_device.startswith("cuda")
    if readers.device == "cpu":
        return Choice(None, 'device="cpu" is set')
    if readers.device == "gpu":
        if is_spread(readers):
            gpu = _first_gpu()
        else:
            gpu = _gpu_here(consumer_device if delivers_on_gpu else "cuda")
        return Choice(gpu, 'device="gpu" is set')
    if is_spread(readers) and not reserved(readers).get("GPU"):
        return Choice(None, "they reserve no GPU")
    if not (delivers_on_gpu or is_spread(readers)):
        return Choice(None, "batches stay on the CPU")
    if readers.cache:
        return Choice(None, "the cache is for CPU readers")
    if obstacle := spec.pipeline.gpu_obstacle:
        return Choice(None, obstacle)
    if is_spread(readers):
        return Choice(_first_gpu(), "they reserve a GPU, and the images are JPEGs")
    return _choose_by_cores(spec, consumer_device)


def _choose_by_cores(spec: ShardSpec, consumer_device: str) -> Choice:
    # Nodes may differ, but a GPU gives other bytes, so all ranks go by one rank's count.
    rank, count = agreement.first_answer(spec, "cores", _cores_a_gpu(spec))
    node = "this node" if rank == spec.rank.number else f"the node of rank {rank}"
    if count > _MOST_CORES_A_GPU:
        return Choice(None, f"{node} has {count:.3g} cores a GPU", gpu_may_help=True)
    return Choice(_gpu_here(consumer_device), f"{node} has only {count:.3g} cores a GPU")


def _cores_a_gpu(spec: ShardSpec) -> float:
    import torch

    ranks = spec.shards_on_node
    own = cores.share(cores.limits_here(), os.environ, ranks)
    if not spec.uses_ray():  # The launcher has given this rank its cores, and one GPU.
        return own
    # A Ray Train worker sees only its own job's GPUs, but Ray knows all of the node's.
    offered: dict[str, float] = {}
    if ray_session():
        from raydl.runtime import cluster

        offered = cluster.resources_here()
    cores_on_node = min(own * ranks, offered.get("CPU") or math.inf)
    gpus_on_node = max(offered.get("GPU", 0), torch.cuda.device_count(), 1)
    return cores_on_node / gpus_on_node


def _first_gpu() -> Gpu:
    """Returns a spread reader's GPU. Ray shows an actor only those that it has reserved."""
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
    if index is None:
        index = torch.cuda.current_device()
    return Gpu(f"cuda:{index}")
