"""TRL's `SFTTrainer` takes a loader, whose batches are tokenized and collated already.

It is a Transformers `Trainer` in all else. By itself it would refuse anything but a Hugging Face
dataset, and then tokenize that.
"""

import inspect
import sys
from typing import Any

from raydl.errors import ArgumentError
from raydl.integrations.trainers.wrapping import Original, Wrapper, is_ours, wrap

TESTED = "trl>=1.20"
_PREPARATIONS = ("packing", "padding_free", "assistant_only_loss", "completion_only_loss")


def install(module: str) -> None:
    trainer = sys.modules[module].SFTTrainer
    wrap([Wrapper(trainer, "__init__", _init), Wrapper(trainer, "_prepare_dataset", _prepare)])


def _init(original: Original, trainer: Any, *given: object, **options: object) -> None:
    call = inspect.signature(original).bind(trainer, *given, **options)
    batches = call.arguments.get("train_dataset")
    if not is_ours(batches):
        return original(trainer, *given, **options)
    import datasets

    asked = [name for name in _PREPARATIONS if getattr(call.arguments.get("args"), name, None)]
    asked += [name for name in ("formatting_func", "data_collator") if call.arguments.get(name)]
    if asked:
        raise ArgumentError(
            f"SFTTrainer would ignore {asked[0]}=, since a raydl loader makes the batches. Leave "
            "it out, and use the loader's T.Chat, sources.Pack or collate.Flattened."
        )
    stand_in = {"input_ids": [[0, 0]], "labels": [[0, 0]]}
    call.arguments["train_dataset"] = datasets.Dataset.from_dict(stand_in)
    original(*call.args, **call.kwargs)
    trainer.train_dataset = batches


def _prepare(
    original: Original, trainer: Any, dataset: Any, *more: object, **options: object
) -> Any:
    if not is_ours(dataset):
        return original(trainer, dataset, *more, **options)
    return dataset
