"""Whether a shard's readers use a GPU, and which."""

from raydl.errors import GpuError
from raydl.readers import is_spread, reserved
from raydl.runtime.gpu import Gpu
from raydl.runtime.spec import ShardSpec


def default_device(spec: ShardSpec) -> str:
    """Where batches go if nobody says: they stay on a GPU that was asked for by name."""
    readers = spec.readers
    return "cuda" if readers.device == "gpu" and readers.placement == "local" else "cpu"


def reader_gpu(spec: ShardSpec, consumer_device: str) -> Gpu | None:
    """`None` for CPU readers."""
    readers = spec.readers
    if readers.device == "cpu" or readers.cache:
        return None
    if readers.device == "auto" and not spec.pipeline.suits_a_gpu:
        return None
    if is_spread(readers):
        return _first_gpu() if reserved(readers).get("GPU") else None
    on_gpu = consumer_device.startswith("cuda")
    if readers.device == "auto" and not on_gpu:
        return None
    return _gpu_here(consumer_device if on_gpu else "cuda")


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
