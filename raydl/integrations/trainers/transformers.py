"""Hugging Face's `Trainer` takes raydl's batches as they are, and keeps their position.

By itself it would batch and shard them again, and resume by reading all that it has seen.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from raydl.errors import RaydlError, StateMismatchError
from raydl.integrations.trainers.wrapping import consumer_of, for_rank, on_device, wrap
from raydl.runtime.consumer import Consumer

STATE_FILE = "raydl_state.json"  # In a checkpoint's folder. It holds `state_dict()`.


class _Batches:
    """In the place of a DataLoader. It has no `set_epoch`, since each pass is the next epoch."""

    def __init__(self, passes: Any, consumer: Consumer) -> None:
        self.passes, self.set_loader_epoch = passes, consumer.set_epoch
        self._length: int | None = None
        self._all_epochs = itertools.chain.from_iterable(itertools.repeat(passes))

    def __len__(self) -> int:
        self._length = self._length or len(self.passes)
        return self._length

    def __iter__(self) -> Iterator[Any]:
        """Trainer takes as many batches in each epoch as the first had, but ours may differ.

        So each of its epochs goes on where the last one stopped, and no batch is lost.
        """
        if self._length is None:
            return iter(self.passes)
        return itertools.islice(self._all_epochs, self._length)


class _EvaluationBatches(_Batches):
    def __init__(self, passes: Any, consumer: Consumer, trainer: Any) -> None:
        super().__init__(passes, consumer)
        self._trainer = trainer

    def __iter__(self) -> Iterator[Any]:
        self.set_loader_epoch(0)  # Every evaluation sees the same batches.
        for batch in self.passes:
            if (valid := getattr(batch, "valid", None)) is not None:
                self._trainer.gather_function = partial(_gather, self._trainer.accelerator, valid)
            yield batch


def _gather(accelerator: Any, valid: Any, outputs: Any) -> Any:
    """The real rows of all ranks, whose slices may differ in size."""
    from accelerate.utils import recursively_apply

    def gathered(rows: Any) -> Any:
        return accelerator.gather(accelerator.pad_across_processes(rows.contiguous(), dim=0))

    def real(rows: Any) -> Any:
        if rows.ndim == 1 and len(rows) != len(
            valid
        ):  # The loss, repeated `eval_batch_size` times.
            rows = rows[:1].expand(len(valid))
        return gathered(rows)[is_real] if rows.ndim and len(rows) == len(valid) else gathered(rows)

    is_real = gathered(valid.to(accelerator.device).long()).bool()
    return recursively_apply(real, outputs)


def install(module: str) -> None:
    trainer = sys.modules[module].Trainer
    can_resume = [
        wrap(trainer, "_prepare_for_training", _restore),
        wrap(trainer, "get_resumed_dataloader", _skip_nothing),
        wrap(trainer, "_save_rng_state", _save),
    ]
    wrap(trainer, "_get_dataloader", partial(_get_dataloader, all(can_resume)))


def _get_dataloader(
    can_resume: bool, original: Any, trainer: Any, dataset: Any, *more: Any, **options: Any
) -> Any:
    if consumer_of(dataset) is None:
        return original(trainer, dataset, *more, **options)
    if not can_resume:
        raise RaydlError("raydl cannot resume this version's Trainer. Install transformers>=5.27.")
    settings = trainer.args
    passes = for_rank(dataset, settings.process_index, settings.world_size)
    passes = on_device(passes, settings.device)
    consumer = consumer_of(passes)
    assert consumer
    if options.get("is_training"):
        return _Batches(passes, consumer)
    return _EvaluationBatches(passes, consumer, trainer)


def _save(original: Any, trainer: Any, folder: str) -> None:
    original(trainer, folder)
    batches = trainer.callback_handler.train_dataloader
    if isinstance(batches, _Batches) and trainer.args.should_save:
        Path(folder, STATE_FILE).write_text(json.dumps(batches.passes.state_dict()))


def _restore(original: Any, trainer: Any, steps: int, batches: Any, folder: str | None) -> Any:
    if isinstance(batches, _Batches) and folder is not None:
        path = Path(folder, STATE_FILE)
        saved = json.loads(path.read_bytes()) if path.exists() else None
        if trainer.args.ignore_data_skip:
            batches.set_loader_epoch(saved["epoch"] if saved else int(trainer.state.epoch or 0))
        elif saved:
            batches.passes.load_state_dict(saved)
        else:
            raise StateMismatchError(
                f"{folder} has no {STATE_FILE}, so nothing tells which rows the model has seen. "
                "Set ignore_data_skip=True to start the checkpoint's epoch again."
            )
    return original(trainer, steps, batches, folder)


def _skip_nothing(original: Any, trainer: Any, batches: Any, *more: Any, **options: Any) -> Any:
    return (
        batches if isinstance(batches, _Batches) else original(trainer, batches, *more, **options)
    )
