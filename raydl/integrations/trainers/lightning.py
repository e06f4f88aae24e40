"""Gives Lightning this process's batches, and makes it resume at the very next one.

Lightning saves and restores a loader's state itself, with two faults. It fetches one batch ahead
from a loader without a length. And it starts iterating before it has restored the state or set the
epoch, if a model asks for `estimated_stepping_batches` or the checkpoint is from an epoch's end.
"""

import importlib
import math
from typing import Any

from raydl.integrations.trainers import ranks
from raydl.integrations.trainers.ranks import Layout
from raydl.integrations.trainers.wrapping import Original, Wrapper, consumer_of, is_ours, wrap
from raydl.runtime.consumer import Consumer

TESTED = "lightning>=2.6"


def install(module: str) -> None:
    package = module.removesuffix(".trainer.trainer")
    loops = importlib.import_module(f"{package}.loops")
    connector = importlib.import_module(f"{package}.trainer.connectors.data_connector")
    wrap(
        [
            Wrapper(connector._DataConnector, "_prepare_dataloader", _prepare),
            Wrapper(loops._FitLoop, "on_save_checkpoint", _save),
            Wrapper(loops._TrainingEpochLoop, "on_run_start", _start_epoch),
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
    if mode == "predict" and _returns_all_predictions(trainer, consumer):
        ranks.require_the_order_of_the_data(consumer)
    if trainer.ckpt_path:
        consumer.on_fresh_start = None  # Lightning is about to load its state.
    if hasattr(given, "iter_torch_batches"):
        return given.iter_torch_batches()
    return given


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
    return saved


def _start_epoch(original: Original, epoch_loop: Any, fetcher: Any) -> None:
    loop = epoch_loop.trainer.fit_loop
    consumers = [consumer_of(each) for each in loop._combined_loader.flattened if is_ours(each)]
    if consumers and (loop.is_resuming or epoch_loop.restarting):
        _restore(loop, consumers)
        _forget_a_finished_epoch(epoch_loop)
        iter(fetcher)  # The pass that Lightning has begun may be from before the restoring.
    original(epoch_loop, fetcher)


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
    """Without a length, Lightning would take the next epoch to be over too."""
    trainer = epoch_loop.trainer
    is_over = epoch_loop.restarted_on_train_batch_end and epoch_loop.batch_progress.is_last_batch
    if is_over and trainer.num_training_batches == math.inf:
        epoch_loop.batch_progress.reset_on_run()
        epoch_loop.scheduler_progress.reset_on_run()
        epoch_loop.automatic_optimization.optim_progress.reset_on_run()


def _has_fetched_ahead(loop: Any) -> bool:
    return bool(getattr(loop._data_fetcher, "batches", None))


def _is_stateful(loader: object) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
