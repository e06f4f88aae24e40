"""Ray's trainers send a loader along with a training function that has captured its dataset."""

import sys
from collections.abc import Callable
from typing import Any

from raydl.integrations.ray_train import captured
from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.integrations.trainers.wrapping import Original, Wrapper, wrap

TESTED = "ray>=2.51,<2.62"


def install(module: str) -> None:
    trainer = sys.modules[module].DataParallelTrainer
    wrap([Wrapper(trainer, "_get_train_func", _get_train_func)])


def _get_train_func(original: Original, trainer: Any) -> Callable[[], object]:
    run = original(trainer)
    datasets = trainer.datasets.items()
    loaders = {name: each for name, each in datasets if isinstance(each, TrainDataset)}
    if not loaders:
        return run
    return captured.with_shared_loaders(
        run, trainer.train_loop_per_worker, trainer.train_loop_config, loaders
    )
