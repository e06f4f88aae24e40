"""Data loading for Ray: any sampler, one order on any number of workers, exact resume."""

from typing import TYPE_CHECKING, Any

from raydl import collate, errors, samplers, sources, transforms
from raydl.batch import Batch, TupleBatch
from raydl.errors import RaydlError, RaydlWarning, SampleError, StateMismatchError
from raydl.loader import Loader
from raydl.order.plan import Plan
from raydl.readers import Readers

if TYPE_CHECKING:
    from raydl.integrations.ray_data.shard import Passes, Shard

__all__ = [
    "Batch",
    "Loader",
    "Passes",
    "Plan",
    "RaydlError",
    "RaydlWarning",
    "Readers",
    "SampleError",
    "Shard",
    "StateMismatchError",
    "TupleBatch",
    "collate",
    "errors",
    "samplers",
    "sources",
    "transforms",
]


def __getattr__(name: str) -> Any:
    if name in ("Passes", "Shard"):  # These need Ray Data, which takes seconds to import.
        from raydl.integrations.ray_data import shard

        return getattr(shard, name)
    raise AttributeError(f"module 'raydl' has no attribute {name!r}")
