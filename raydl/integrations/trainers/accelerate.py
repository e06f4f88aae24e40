"""Makes `Accelerator.prepare` give this process's batches, on its device."""

import math
import sys
from collections.abc import Iterator
from typing import Any

from raydl.errors import ArgumentError
from raydl.integrations.trainers import accumulation, gathering
from raydl.integrations.trainers.ranks import for_rank, on_device
from raydl.integrations.trainers.wrapping import Original, Wrapper, consumer_of, is_ours, wrap
from raydl.order.mesh import Layout

TESTED = "accelerate>=1.16"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"


class PreparedBatches:
    """A shard's batches, which tell Accelerate where an epoch ends, as its own loaders do."""

    remainder = -1  # Accelerate is to cut no rows from the last batch.

    def __init__(self, given: Any, accelerator: Any) -> None:
        self._given = for_rank(given, layout_of(accelerator), accelerator.device.type)
        self._passes = on_device(self._given, accelerator.device)
        self._gradient_state = accelerator.gradient_state
        self.consumer = consumer_of(self._passes)
        self.end_of_dataloader = False

    def __iter__(self) -> Iterator[Any]:
        self._gradient_state._add_dataloader(self)
        try:
            for batch in self._passes:
                self.end_of_dataloader = self.consumer.has_ended_its_epoch()
                yield batch
        finally:
            self.end_of_dataloader = False
            self._gradient_state._remove_dataloader(self)

    def __len__(self) -> int:
        return len(self._passes)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._given, name)

    def set_epoch(self, epoch: int) -> None:
        self.consumer.set_epoch(epoch)

    def state_dict(self, after: object = None) -> dict[str, Any]:
        return self._passes.state_dict(after)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True, **options: bool) -> None:
        self._passes.load_state_dict(state, strict, **options)


def install(module: str) -> None:
    accelerator = sys.modules[module].Accelerator
    wrap(
        [
            Wrapper(accelerator, "prepare", _prepare),
            Wrapper(accelerator, "_prepare_one", _prepare_one),
            Wrapper(accelerator, "prepare_data_loader", _prepare_data_loader),
            Wrapper(accelerator, "gather_for_metrics", _gather_for_metrics),
            Wrapper(accelerator, "skip_first_batches", _refuse_skipping),
            Wrapper(accelerator, "_do_sync", _sync_where_a_step_ends),
        ]
    )


def layout_of(accelerator: Any) -> Layout:
    """Returns the process's place. Tensor and context parallelism are the mesh's inner axes."""
    replicas = 1
    if mesh := accelerator.torch_device_mesh:
        axes = {"tp", "cp"}.intersection(mesh.mesh_dim_names)
        replicas = math.prod(mesh[axis].size() for axis in axes)
    if plugin := accelerator.state.deepspeed_plugin:  # Its mesh is made only after the loaders.
        replicas = plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or replicas
    return Layout(accelerator.process_index, accelerator.num_processes, replicas)


def _prepare(original: Original, accelerator: Any, *given: object, **options: object) -> Any:
    """Prepares our loaders first, because under DeepSpeed `_prepare_one` never sees them."""
    return original(accelerator, *(_prepared(each, accelerator) for each in given), **options)


def _prepare_one(
    original: Original, accelerator: Any, given: Any, *more: object, **options: object
) -> Any:
    """Covers `accelerator.prepare(Loader(...))`, which looks `prepare` up before it is wrapped."""
    return original(accelerator, _prepared(given, accelerator), *more, **options)


def _prepare_data_loader(
    original: Original, accelerator: Any, data_loader: Any, *more: object, **options: object
) -> Any:
    if not is_ours(data_loader):
        return original(accelerator, data_loader, *more, **options)
    return _prepared(data_loader, accelerator)


def _prepared(given: Any, accelerator: Any) -> Any:
    if not is_ours(given) or isinstance(given, PreparedBatches):
        return given
    batches = PreparedBatches(given, accelerator)
    plugin = accelerator.state.deepspeed_plugin
    consumer = batches.consumer
    if consumer.spec.micro_batching and not hasattr(accelerator, "_raydl_is_sized"):
        accelerator._raydl_is_sized = True  # The first such loader is taken for the training one.
        accumulation.follow(consumer, accelerator, _ACCUMULATION)
        if plugin:
            accumulation.tell_deepspeed(consumer, plugin.deepspeed_config)
    elif plugin and plugin.is_auto(_MICRO_BATCH):  # Accelerate would ask only a DataLoader for it.
        plugin.deepspeed_config[_MICRO_BATCH] = consumer.batch_size
    return batches


def _sync_where_a_step_ends(original: Original, accelerator: Any) -> None:
    """Accelerate counts batches, and its count may come from a run on another number of ranks."""
    batches = accelerator.gradient_state.active_dataloader
    if not isinstance(batches, PreparedBatches) or not batches.consumer.spec.micro_batching:
        return original(accelerator)
    setattr(accelerator, _ACCUMULATION, batches.consumer.batches_in_a_full_step)
    accelerator.gradient_state._set_sync_gradients(not batches.consumer.tracker.is_within_step)


def _refuse_skipping(
    original: Original, accelerator: Any, dataloader: object, num_batches: int = 0
) -> object:
    """The original would build a torch DataLoader from the dataset."""
    if is_ours(dataloader):
        raise ArgumentError(
            "A raydl loader resumes from its saved position, and skips no batches. Call "
            "accelerator.register_for_checkpointing(loader) before save_state and load_state, and "
            "remove skip_first_batches."
        )
    return original(accelerator, dataloader, num_batches)


def _gather_for_metrics(
    original: Original, accelerator: Any, input_data: Any, use_gather_object: bool = False
) -> Any:
    batches = accelerator.gradient_state.active_dataloader
    if not isinstance(batches, PreparedBatches):
        return original(accelerator, input_data, use_gather_object)
    reported = gathering.rows_to_report(batches.consumer, layout_of(accelerator))
    if use_gather_object or not _holds_only_tensors(input_data):
        return gathering.gather_objects(reported, input_data)
    return gathering.gather_tensors(accelerator, reported, input_data)


def _holds_only_tensors(data: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
