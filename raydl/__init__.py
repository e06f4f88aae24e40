"""Data loading for Ray: any sampler, one order on any number of workers, exact resume."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raydl import collate, errors, samplers, sources, testing, transforms
    from raydl.batch import Batch, TupleBatch
    from raydl.data.origins import Origin
    from raydl.errors import RaydlError, RaydlWarning, SampleError, StateMismatchError
    from raydl.integrations.ray_data.shard import Passes, Shard
    from raydl.loader import Loader
    from raydl.order.plan import Plan
    from raydl.readers import Readers

__all__ = [
    "Batch",
    "Loader",
    "Origin",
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
    "testing",
    "transforms",
]

# Each is imported at its first use, since every actor imports this package as it starts.
_HOMES = {
    **dict.fromkeys(["Batch", "TupleBatch"], "batch"),
    **dict.fromkeys(["RaydlError", "RaydlWarning", "SampleError", "StateMismatchError"], "errors"),
    **dict.fromkeys(["Passes", "Shard"], "integrations.ray_data.shard"),
    "Loader": "loader",
    "Origin": "data.origins",
    "Plan": "order.plan",
    "Readers": "readers",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'raydl' has no attribute {name!r}")
    module = importlib.import_module(f"raydl.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
