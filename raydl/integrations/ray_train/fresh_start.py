"""Refuses to start a training shard from zero although Ray Train has a checkpoint.

A validation shard is meant to start from zero. Its key in `datasets=` tells which kind a shard is.
Where it does not, the first shard that a worker restores or reads is taken for the training one.
"""

import re
import weakref

from raydl.errors import RaydlError
from raydl.runtime.consumer import Consumer

_VALIDATION = re.compile(r"val|valid\w*|eval\w*|test\w*|dev|holdout|held|heldout|(val|dev)set")
_may_train: weakref.WeakSet[Consumer] = weakref.WeakSet()


def expect_resume(consumer: Consumer) -> None:
    """Makes a first pass without a loaded state an error, unless the shard is for validation."""
    words = _words(consumer)
    if _says_training(words) or not any(map(_VALIDATION.fullmatch, words)):
        _may_train.add(consumer)
        consumer.on_fresh_start = _refuse


def _refuse(consumer: Consumer) -> None:
    if _says_training(_words(consumer)) or all(each.tracker.is_untouched for each in _may_train):
        raise RaydlError(
            f"Ray Train has a checkpoint, but the shard of {consumer.spec.name!r} would start "
            "from epoch 0, step 0. Save shard.state_dict() in the checkpoint and call "
            "shard.load_state_dict() with it; get_dataset_shard(state_dict=...) does not reach "
            "raydl. To start an epoch afresh on purpose, call shard.set_epoch(epoch)."
        )


def _words(consumer: Consumer) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", consumer.spec.name)]


def _says_training(words: list[str]) -> bool:
    """Tells whether a key names training data. "train_val" does, and "train_eval" does not."""
    return any("train" in word for word in words) and not any(w.startswith("eval") for w in words)
