"""Data loading for Ray: any sampler, one order on any number of workers, exact resume."""

from typing import TYPE_CHECKING, Any

from raydl import collate, samplers, sources, transforms
from raydl.batch import Batch
from raydl.errors import RaydlError, RaydlWarning, SampleError, StateMismatchError
from raydl.loader import Loader
from raydl.readers import Readers

if TYPE_CHECKING:
    from raydl.integrations.ray_data.shard import Shard

__all__ = [
    "Batch",
    "Loader",
    "RaydlError",
    "RaydlWarning",
    "Readers",
    "SampleError",
    "Shard",
    "StateMismatchError",
    "collate",
    "samplers",
    "sources",
    "transforms",
]


def __getattr__(name: str) -> Any:
    if name == "Shard":  # Its base class is Ray Data's, which takes seconds to import.
        from raydl.integrations.ray_data.shard import Shard

        return Shard
    raise AttributeError(f"module 'raydl' has no attribute {name!r}")
