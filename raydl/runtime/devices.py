"""Whether a shard's readers use a GPU, and which."""

from typing import Any

from raydl.errors import GpuError
from raydl.runtime.spec import ShardSpec


def arrival_device(spec: ShardSpec) -> str:
    """Where batches go if nobody says: they stay on a GPU that was asked for by name."""
    readers = spec.readers
    return "cuda" if readers.device == "gpu" and readers.placement == "local" else "cpu"


def reader_gpu(spec: ShardSpec, consumer_device: Any) -> str | None:
    """torch's name for the readers' GPU, as the readers see it. `None` for CPU readers."""
    readers = spec.readers
    if readers.device == "cpu" or readers.cache:
        return None
    if readers.device == "auto" and not spec.pipeline.suits_a_gpu:
        return None
    if readers._is_spread:
        return _first_gpu() if readers._reserved.get("GPU") else None
    on_gpu = isinstance(consumer_device, int) or str(consumer_device).startswith("cuda")
    if readers.device == "auto" and not on_gpu:
        return None
    return _gpu_here(consumer_device if on_gpu else "cuda")


def _first_gpu() -> str:
    """Ray shows an actor only the GPUs that it has reserved."""
    return "cuda:0"


def _gpu_here(device: Any) -> str:
    import torch

    if not torch.cuda.is_available():
        raise GpuError(
            "GPU readers use the GPU of the process that iterates, but torch sees none here. Under "
            'Ray Train, set ScalingConfig(use_gpu=True). Or use Readers(device="cpu"), or '
            'placement="spread" with resources={"GPU": 1} for the GPUs of other nodes.'
        )
    index = torch.device(device).index
    return f"cuda:{torch.cuda.current_device() if index is None else index}"
