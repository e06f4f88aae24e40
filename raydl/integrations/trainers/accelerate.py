"""`Accelerator.prepare` gives this process's batches, on its device."""

import sys
from typing import Any

from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.integrations.trainers.wrapping import for_rank, on_device, wrap


def install(module: str) -> None:
    wrap(sys.modules[module].Accelerator, "_prepare_one", _prepare_one)


def _prepare_one(original: Any, accelerator: Any, given: Any, *more: Any, **options: Any) -> Any:
    if not isinstance(given, TrainDataset):  # Accelerate returns a shard as it is.
        return original(accelerator, given, *more, **options)
    own = for_rank(given, accelerator.process_index, accelerator.num_processes)
    return on_device(own, accelerator.device)
