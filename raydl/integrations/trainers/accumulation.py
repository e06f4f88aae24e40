"""Makes a trainer accumulate gradients over exactly the micro-batches of one step."""

from typing import Any

from raydl.errors import ArgumentError
from raydl.runtime.consumer import Consumer

_SET_BY_US = "_raydl_accumulation"


def follow(consumer: Consumer, settings: Any, name: str) -> None:
    """Sets the trainer's count, which is the attribute `name`, unless the user has set another."""
    stated = getattr(settings, name)
    is_ours = stated == getattr(settings, _SET_BY_US, None)
    if consumer.spec.micro_batching is None:
        if is_ours:  # The settings have served another loader.
            setattr(settings, name, 1)
        return
    count = consumer.batches_in_a_full_step
    if stated not in (1, count) and not is_ours:
        raise ArgumentError(
            f"{name}={stated} contradicts the loader, whose steps have {count} micro-batches on "
            f"{consumer.spec.rank.part.count} ranks. Leave it out, since the loader sets it."
        )
    consumer.fill_short_steps()
    setattr(settings, name, count)
    setattr(settings, _SET_BY_US, count)


def tell_deepspeed(consumer: Consumer, config: dict[str, Any]) -> None:
    config["train_micro_batch_size_per_gpu"] = consumer.batch_size
    config["gradient_accumulation_steps"] = consumer.batches_in_a_full_step
    config.pop("train_batch_size", None)  # DeepSpeed works it out.
