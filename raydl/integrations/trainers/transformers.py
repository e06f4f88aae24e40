"""Hugging Face's `Trainer` takes raydl's batches as they are, and keeps their position.

By itself it would batch and shard them again, and resume by reading all that it has seen.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from raydl.errors import StateMismatchError
from raydl.integrations.trainers import accumulation, gathering, ranks, real_rows
from raydl.integrations.trainers.wrapping import Original, Wrapper, consumer_of, is_ours, wrap
from raydl.order.mesh import Layout
from raydl.order.position import Position
from raydl.runtime.consumer import Consumer

TESTED = "transformers>=4.57"
STATE_FILE = "raydl_state.json"  # In a checkpoint's folder. It holds `state_dict()`.


class _Batches:
    """Stands in for a DataLoader. It has no `set_epoch`, since each pass is the next epoch."""

    def __init__(self, passes: Any, consumer: Consumer, trainer: Any) -> None:
        self.passes = passes
        self.set_loader_epoch = consumer.set_epoch
        self._consumer = consumer
        self._trainer = trainer
        self._length: int | None = None

    def __len__(self) -> int:
        self._length = self._length or len(self.passes)
        return self._length


class _TrainingBatches(_Batches):
    def __init__(self, passes: Any, consumer: Consumer, trainer: Any) -> None:
        super().__init__(passes, consumer, trainer)
        self._all_epochs = itertools.chain.from_iterable(itertools.repeat(passes))
        self.done_before_resuming = 0  # Batches of Trainer's epoch.

    @cached_property
    def dataset(self) -> range:
        """Stands in for the dataset, whose length Trainer takes for the samples of an epoch."""
        steps = len(self) // self._consumer.batches_in_a_full_step
        order = self._consumer.spec.order
        if not order.has_indices:
            return range(steps * order.batch_size)
        full_steps = min(order.sampling().steps_known_to_be_full(0), steps)
        later = order.sampling().batches_from(Position(0, full_steps), drop=False)
        later_rows = sum(map(len, itertools.islice(later, steps - full_steps)))
        return range(full_steps * order.batch_size + later_rows)

    def __iter__(self) -> Iterator[Any]:
        """Yields one of Trainer's epochs, which all have as many batches as the first.

        The loader's may differ, so each goes on where the last one stopped, and no batch is lost.
        """
        batches = self.passes
        if self._length is not None:
            batches = itertools.islice(self._all_epochs, self._length - self.done_before_resuming)
            self.done_before_resuming = 0
        for batch in batches:
            yield real_rows.training_inputs(batch, self._consumer, self._trainer.accelerator)


class _EvaluationBatches(_Batches):
    def __iter__(self) -> Iterator[Any]:
        self.set_loader_epoch(0)  # Every evaluation sees the same batches.
        for batch in self.passes:
            reported = gathering.rows_to_report(self._consumer, _layout_of(self._trainer))
            self._trainer.gather_function = partial(_gather, self._trainer.accelerator, reported)
            yield batch


def _gather(accelerator: Any, reported: np.ndarray, outputs: Any) -> Any:
    is_loss = getattr(outputs, "ndim", None) == 1 and len(outputs) != len(reported)
    if is_loss:  # Trainer has repeated it `eval_batch_size` times.
        outputs = outputs[:1].expand(len(reported))
    return gathering.gather_tensors(accelerator, reported, outputs)


def install(module: str) -> None:
    trainer = sys.modules[module].Trainer
    wrap(
        [
            Wrapper(trainer, "_get_dataloader", _get_dataloader),
            Wrapper(trainer, "_save_rng_state", _save),
            Wrapper(trainer, "_load_optimizer_and_scheduler", _restore),
            Wrapper(sys.modules[module], "skip_first_batches", _skip_nothing),
            Wrapper(trainer, "_get_num_items_in_batch", real_rows.count_items),
            Wrapper(trainer, "training_step", real_rows.training_step),
        ]
    )


def _layout_of(trainer: Any) -> Layout:
    replicas = trainer.get_tp_size()
    if config := getattr(trainer.accelerator, "parallelism_config", None):
        replicas = max(replicas, config.tp_size) * config.cp_size
    return Layout(trainer.args.process_index, trainer.args.world_size, replicas)


def _get_dataloader(
    original: Original, trainer: Any, dataset: Any, *more: object, **options: object
) -> Any:
    is_training = options.get("is_training")
    if is_training:
        trainer._raydl_batches = None
    if not is_ours(dataset):
        return original(trainer, dataset, *more, **options)
    passes = ranks.for_rank(dataset, _layout_of(trainer), trainer.args.device.type)
    passes = ranks.on_device(passes, trainer.args.device)
    consumer = consumer_of(passes)
    consumer.masks_fillers = True
    if is_training:
        accumulation.follow(consumer, trainer.args, "gradient_accumulation_steps")
        if consumer.spec.micro_batching and trainer.is_deepspeed_enabled:
            plugin = trainer.accelerator.state.deepspeed_plugin
            accumulation.tell_deepspeed(consumer, plugin.deepspeed_config)
        trainer._train_batch_size = consumer.batch_size  # It counts samples by this.
        trainer._raydl_batches = _TrainingBatches(passes, consumer, trainer)
        return trainer._raydl_batches
    if options.get("description") == "test":
        ranks.require_the_order_of_the_data(consumer)
    return _EvaluationBatches(passes, consumer, trainer)


def _save(original: Original, trainer: Any, folder: str) -> None:
    original(trainer, folder)
    batches = trainer.callback_handler.train_dataloader
    if isinstance(batches, _TrainingBatches) and trainer.args.should_save:
        Path(folder, STATE_FILE).write_text(json.dumps(batches.passes.state_dict()))


def _restore(original: Original, trainer: Any, folder: str | None) -> None:
    """Loads the position. Trainer knows the first epoch's length by now, and has read no batch."""
    original(trainer, folder)
    batches = getattr(trainer, "_raydl_batches", None)
    if batches is None or folder is None:
        return
    path = Path(folder, STATE_FILE)
    if trainer.args.ignore_data_skip:
        if not path.exists():
            path = Path(folder, "trainer_state.json")
        saved_epoch = json.loads(path.read_bytes())["epoch"]
        batches.set_loader_epoch(int(saved_epoch))
    elif path.exists():
        batches.passes.load_state_dict(json.loads(path.read_bytes()))
    else:
        raise StateMismatchError(
            f"{folder} has no {STATE_FILE}, so nothing tells which rows the model has seen. "
            "Set ignore_data_skip=True to start the checkpoint's epoch again."
        )


def _skip_nothing(original: Original, batches: Any, num_batches: int = 0) -> Any:
    if not isinstance(batches, _TrainingBatches):
        return original(batches, num_batches)
    batches.done_before_resuming = num_batches
    return batches
