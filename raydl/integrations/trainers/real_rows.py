"""Makes a training step of Transformers' `Trainer` give the gradient of the real rows alone.

Fillers are cut from a batch. A rank that has nothing else must still take the step, for the others
wait for its gradients, so its loss gets the weight 0.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydl.batching.filler_labels import IGNORED
from raydl.core.schema import is_tensor
from raydl.errors import ArgumentError
from raydl.integrations.trainers.wrapping import Original
from raydl.runtime.consumer import Consumer


class Inputs(dict[str, Any]):
    """A batch of a step in which the batches have different numbers of real rows."""

    share: float  # Its real rows, over those of an average batch or micro-batch.
    share_of_rank: float  # This rank's real rows of the step, over those of an average rank.


def training_inputs(batch: Any, consumer: Consumer, accelerator: Any) -> Any:
    """Returns the consumer's latest batch without fillers, and with its share if ranks differ."""
    valid = consumer.latest.valid
    has_rows = consumer.spec.pipeline.collation.into_one_row is None
    if has_rows and valid.any() and not valid.all():
        batch = _without_fillers(batch, valid, consumer.spec.rank.part.last_batch)
    total, ranks = _real_rows_and_ranks(consumer, accelerator)
    share = int(valid.sum()) * ranks * consumer.batches_in_a_full_step / total
    share_of_rank = consumer.latest.valid_in_step * ranks / total
    if share == 1 and share_of_rank == 1:
        return batch
    inputs = Inputs(batch)
    inputs.share = share
    inputs.share_of_rank = share_of_rank
    return inputs


def count_items(
    original: Original, trainer: Any, batch_samples: list[Any], *more: object, **options: object
) -> Any:
    """Wraps the count of labels by which a summed loss is divided."""
    if _divides_by_all_ranks_items(trainer) or not all(map(_has_only_fillers, batch_samples)):
        batch_samples = list(map(_without_labels_of_fillers, batch_samples))
    return original(trainer, batch_samples, *more, **options)


def training_step(
    original: Original, trainer: Any, model: Any, inputs: Any, num_items_in_batch: Any = None
) -> Any:
    if not isinstance(inputs, Inputs):
        return original(trainer, model, inputs, num_items_in_batch)
    weight = inputs.share  # Ranks average their gradients, so each mean counts by its rows.
    if num_items_in_batch is not None and weight:  # The loss is its part of a step's mean.
        weight = 1 if _divides_by_all_ranks_items(trainer) else inputs.share_of_rank
    compute_loss = trainer.compute_loss  # Perhaps a subclass's, which no wrapper of ours reaches.

    def weighted_loss(*given: object, **options: object) -> Any:
        loss = compute_loss(*given, **options)
        return loss * weight if weight else loss.nan_to_num() * 0  # A mean of no labels is NaN.

    trainer.compute_loss = weighted_loss
    try:
        return original(trainer, model, dict(inputs), num_items_in_batch)
    finally:
        trainer.compute_loss = compute_loss


def _divides_by_all_ranks_items(trainer: Any) -> bool:
    return bool(trainer.args.average_tokens_across_devices)


def _real_rows_and_ranks(consumer: Consumer, accelerator: Any) -> tuple[int, int]:
    """Returns the real rows of the latest step, at least 1, and how many ranks share them."""
    import torch

    own = consumer.latest.valid_in_step
    total = consumer.latest.global_size
    ranks = consumer.spec.rank.part.count
    if total is None:  # Then it is unknown on every rank, so all of them gather.
        counts = accelerator.gather(torch.tensor([own], device=accelerator.device))
        total = int(counts.sum())
        ranks = len(counts)
    return max(total, 1), ranks


def _without_fillers(batch: Mapping[str, Any], valid: np.ndarray, last_batch: str) -> Any:
    rows = np.flatnonzero(valid).tolist()
    tensors = {name: value for name, value in batch.items() if is_tensor(value) and value.ndim}
    not_by_row = [name for name, value in tensors.items() if len(value) != len(valid)]
    if not_by_row and last_batch == "pad":
        raise ArgumentError(
            f"The collator's {not_by_row[0]!r} has no row for each sample, so the fillers of "
            'last_batch="pad" cannot be kept out of the loss. Use last_batch="partial".'
        )
    if not_by_row:  # Good samples stand in for bad ones, and may as well be trained on.
        return batch
    lists = {
        name: [value[row] for row in rows]
        for name, value in batch.items()
        if isinstance(value, list) and len(value) == len(valid)
    }
    return {**batch, **lists, **{name: value[rows] for name, value in tensors.items()}}


def _has_only_fillers(batch: Any) -> bool:
    return isinstance(batch, Inputs) and batch.share == 0


def _without_labels_of_fillers(batch: Any) -> Any:
    if not _has_only_fillers(batch):
        return batch
    names = [name for name in ("labels", "shift_labels") if is_tensor(batch.get(name))]
    return batch | {name: batch[name].new_full(batch[name].shape, IGNORED) for name in names}
