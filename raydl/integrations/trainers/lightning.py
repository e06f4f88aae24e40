"""Gives Lightning this process's batches, and makes it resume at the very next one.

Lightning saves and restores a loader's state itself, with two faults. It fetches one batch ahead
from a loader without a length. And it starts iterating before it has restored the state or set the
epoch, if a model asks for `estimated_stepping_batches` or the checkpoint is from an epoch's end.
It also takes every epoch to be as long as the first, and would cut a longer one.
"""

import importlib
from collections.abc import Iterator
from typing import Any

from raydl.errors import ArgumentError
from raydl.integrations.trainers import accumulation, ranks
from raydl.integrations.trainers.wrapping import Original, Wrapper, consumer_of, is_ours, wrap
from raydl.order.mesh import Layout
from raydl.runtime.consumer import Consumer

TESTED = "lightning>=2.6"
_BATCHES_A_STEP = "raydl_micro_batches"  # In a checkpoint of the fit loop.


def install(module: str) -> None:
    package = module.removesuffix(".trainer.trainer")
    loops = importlib.import_module(f"{package}.loops")
    connector = importlib.import_module(f"{package}.trainer.connectors.data_connector")
    wrap(
        [
            Wrapper(connector._DataConnector, "_prepare_dataloader", _prepare),
            Wrapper(loops._FitLoop, "on_save_checkpoint", _save),
            Wrapper(loops._FitLoop, "on_load_checkpoint", _load),
            Wrapper(loops._FitLoop, "reset", _reset),
            Wrapper(loops._TrainingEpochLoop, "reset", _start_epoch),
            Wrapper(loops._EvaluationLoop, "reset", _start_evaluation),
        ]
    )


def _layout_of(trainer: Any) -> Layout:
    """Returns the process's place. Tensor parallelism is the inner axis of Lightning's mesh."""
    data_parallel = trainer.distributed_sampler_kwargs
    if not data_parallel:
        return Layout()
    replicas = trainer.world_size // data_parallel["num_replicas"]
    return Layout(trainer.global_rank, trainer.world_size, replicas)


def _prepare(original: Original, connector: Any, given: Any, shuffle: bool, mode: str) -> object:
    if not is_ours(given):
        return original(connector, given, shuffle, mode)
    trainer = connector.trainer
    # Scripts turn Lightning's sampler off to shard by their own, or to evaluate all on each rank.
    if mode == "train" or trainer._accelerator_connector.use_distributed_sampler:
        given = ranks.for_rank(given, _layout_of(trainer))
    if trainer.world_size > 1:  # Lightning's own launcher sets no variable that says this.
        ranks.share_the_node(given, trainer.num_devices)
    consumer = consumer_of(given)
    if mode == "train":
        _accumulate_over_a_step(trainer, consumer)
    if mode == "predict" and _returns_all_predictions(trainer, consumer):
        ranks.require_the_order_of_the_data(consumer)
    if trainer.ckpt_path:
        consumer.on_fresh_start = None  # Lightning is about to load its state.
    if hasattr(given, "iter_torch_batches"):
        return given.iter_torch_batches()
    return given


def _accumulate_over_a_step(trainer: Any, consumer: Consumer) -> None:
    consumer.fill_short_steps()
    if not trainer.lightning_module.automatic_optimization:  # The module reads `ends_step`.
        return
    count = consumer.batches_in_a_full_step
    is_too_late = trainer.strategy.handles_gradient_accumulation  # DeepSpeed has read it.
    if consumer.spec.micro_batching and is_too_late and trainer.accumulate_grad_batches != count:
        raise ArgumentError(
            f"The loader's steps have {count} micro-batches on this many ranks, and this strategy "
            f"must know that from its start. Pass accumulate_grad_batches={count}."
        )
    accumulation.follow(consumer, trainer, "accumulate_grad_batches")


def _returns_all_predictions(trainer: Any, consumer: Consumer) -> bool:
    """Lightning gathers none, so on several ranks the script must put them together itself."""
    return trainer.predict_loop.return_predictions and consumer.spec.rank.part.count == 1


def _save(original: Original, loop: Any) -> dict[str, Any]:
    saved = original(loop)
    if _has_fetched_ahead(loop) and "combined_loader" in saved:
        stateful = filter(_is_stateful, loop._combined_loader.flattened)
        for number, batches in enumerate(stateful):
            if is_ours(batches):
                saved["combined_loader"][number] = consumer_of(batches).state_before_last_batch()
    if count := _micro_batches_in_a_step(loop):
        saved[_BATCHES_A_STEP] = count
    return saved


def _load(original: Original, loop: Any, saved: dict[str, Any]) -> None:
    original(loop, saved)
    loop._raydl_saved_count = saved.get(_BATCHES_A_STEP)


def _reset(original: Original, loop: Any) -> None:
    """Recounts the batches of a restored epoch, whose steps may have had more or fewer of them.

    A step that was cut short counts for nothing, since the loader begins it again.
    """
    saved_count = vars(loop).pop("_raydl_saved_count", None)
    count = _micro_batches_in_a_step(loop)
    if loop.restarting and (saved_count or count):
        progress = loop.epoch_loop.batch_progress.current
        steps = progress.ready // (saved_count or 1)
        change = steps * (count or 1) - progress.ready
        for stage in ("ready", "started", "processed", "completed"):
            setattr(progress, stage, getattr(progress, stage) + change)
    original(loop)


def _micro_batches_in_a_step(loop: Any) -> int | None:
    for consumer in _consumers_of(loop):
        if consumer.spec.micro_batching:
            return consumer.batches_in_a_full_step
    return None


def _consumers_of(loop: Any) -> list[Consumer]:
    if loop._combined_loader is None:
        return []
    return [consumer_of(each) for each in loop._combined_loader.flattened if is_ours(each)]


def _start_epoch(original: Original, epoch_loop: Any) -> None:
    loop = epoch_loop.trainer.fit_loop
    consumers = _consumers_of(loop)
    is_resumed = consumers and (loop.is_resuming or epoch_loop.restarting)
    if is_resumed:
        _restore(loop, consumers)
    if consumers:
        _count_training_batches(loop)
    original(epoch_loop)
    if is_resumed:
        _forget_a_finished_epoch(epoch_loop)
        iter(loop._data_fetcher)  # The pass that Lightning has begun may be from before.


def _count_training_batches(loop: Any) -> None:
    trainer = loop.trainer
    loaders = loop._combined_loader
    for number, limit in _limits_of_this_epoch(loaders, trainer.limit_train_batches):
        loaders.limits[number] = limit
    count = _length(loaders)
    if count is None or count == loop.max_batches:
        return
    loop.max_batches = count
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(count * trainer.val_check_interval), 1)


def _start_evaluation(original: Original, loop: Any) -> None:
    trainer = loop.trainer
    if trainer.state.fn == "fit":
        for consumer in _consumers_of(loop):
            consumer.set_epoch(trainer.fit_loop.epoch_progress.current.processed)
        limits = _limits_of_this_epoch(loop._combined_loader, trainer.limit_val_batches)
        for number, limit in limits:
            loop._max_batches[number] = limit
    original(loop)


def _limits_of_this_epoch(loaders: Any, stated: float) -> Iterator[tuple[int, int]]:
    """Yields the number of each loader of ours that has a length, and how many batches to take."""
    for number, batches in enumerate(loaders.flattened):
        length = _length(batches) if is_ours(batches) else None
        if length is None:
            continue
        if isinstance(stated, int):
            yield number, min(length, stated)
        else:
            yield number, max(int(length * stated), min(length, 1))


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except (NotImplementedError, TypeError):
        return None


def _restore(loop: Any, consumers: list[Consumer]) -> None:
    """Puts the consumers at the first batch that the checkpoint's model has not seen."""
    if loop._combined_loader_states_to_load:
        loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
        loop._combined_loader_states_to_load = []
    elif _has_fetched_ahead(loop):
        for consumer in consumers:
            consumer.take_back_last_batch()
    for consumer in consumers:
        consumer.set_epoch(loop.epoch_progress.current.processed)


def _forget_a_finished_epoch(epoch_loop: Any) -> None:
    """Lightning would take the next epoch to be over too, if that is longer or has no length."""
    if epoch_loop.restarted_on_train_batch_end and epoch_loop.batch_progress.is_last_batch:
        epoch_loop.batch_progress.reset_on_run()
        epoch_loop.scheduler_progress.reset_on_run()
        epoch_loop.automatic_optimization.optim_progress.reset_on_run()


def _has_fetched_ahead(loop: Any) -> bool:
    return bool(getattr(loop._data_fetcher, "batches", None))


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
