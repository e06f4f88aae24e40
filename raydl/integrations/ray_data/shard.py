"""A consumer with the face of a Ray Data iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Generic, Literal, NoReturn, TypeVar, cast, overload

import numpy as np
import ray
from ray.data import DataContext, DataIterator, Schema
from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn
from ray.data.dataset import MaterializedDataset

from raydl.batch import Attributes, Batch, BatchT, TupleBatch, attributes_in
from raydl.batching.results import Untouched
from raydl.batching.targets import Target, ToNumpy, ToTorch
from raydl.core import arguments
from raydl.core.buffers import BufferPool
from raydl.errors import ArgumentError, ArgumentTypeError
from raydl.integrations import trainers
from raydl.integrations.ray_data import formats
from raydl.integrations.ray_train import fresh_start, worker
from raydl.runtime import devices
from raydl.runtime.consumer import Consumer, Finish, as_it_is
from raydl.runtime.delivery import Delivery

T = TypeVar("T")


class Shard(DataIterator, Generic[BatchT]):
    """One rank's slice of every global batch. Each pass over it is the next epoch.

    Example:
        shard = ray.train.get_dataset_shard("train")
        for epoch in range(shard.epoch, 3):
            for batch in shard.iter_torch_batches():
                step(batch["image"], batch["label"])
    """

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        trainers.adapt()
        # Judged on arrival, since a checkpoint that this very run reports later means no restart.
        if worker.has_checkpoint():
            fresh_start.expect_resume(self._consumer)

    @property
    def dataset(self) -> Any:
        """This process's copy of `Loader.dataset`, which is the one to change between passes."""
        return self._consumer.dataset

    @property
    def sampler(self) -> SimpleNamespace:
        """Only for loops that call `loader.sampler.set_epoch(epoch)`."""
        return self._consumer.epoch_setter()

    @property
    def epoch(self) -> int:
        """The epoch of the next undelivered batch."""
        return self._consumer.tracker.position.epoch

    @property
    def step(self) -> int:
        """The step of the next undelivered batch, within its epoch."""
        return self._consumer.tracker.position.step

    @property
    def rank(self) -> int:
        """This shard's number, from 0."""
        return self._consumer.spec.rank.number

    @property
    def world_size(self) -> int:
        """How many shards share each global batch."""
        return self._consumer.spec.rank.world_size

    @property
    def batch_size(self) -> int:
        """This rank's rows in a full global batch."""
        return self._consumer.spec.rank.part.size

    @property
    def global_batch_size(self) -> int:
        """The rows of all ranks together."""
        return self._consumer.spec.order.batch_size

    def __len__(self) -> int:
        trainers.adapt()
        return self._consumer.num_batches()

    def num_steps(self) -> int:
        """Returns the number of global batches in an epoch, where `len` counts micro-batches."""
        return self._consumer.num_steps()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[BatchT]:
        return iter(self.iter_torch_batches())

    def __repr__(self) -> str:
        return f"Shard(rank {self.rank} of {self.world_size}, epoch {self.epoch}, step {self.step})"

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        self._consumer.set_epoch(epoch)

    def state_dict(self, after: object = None) -> dict[str, Any]:
        """The position of the next undelivered batch, as JSON, valid on any number of ranks.

        A loop that fetches ahead passes the last batch that it really used as `after`. Between
        the micro-batches of a step, the position is that step's start.
        """
        return self._consumer.state_dict(after)

    def load_state_dict(
        self,
        state: dict[str, Any],
        strict: bool = True,
        *,
        rebatch: bool = False,
        remix: bool = False,
    ) -> None:
        """Start the next pass at a saved position.

        A state from another source, sampler, seed or batch size raises `StateMismatchError`. With
        `strict=False` it warns instead, and the saved epoch starts again. With `rebatch=True`
        the global batch size may differ, and the epoch goes on at the same sample. With
        `remix=True` a `Mix` may have other weights and sources, and each source goes on with its
        next unread row.
        """
        self._consumer.load_state_dict(state, strict, rebatch, remix)

    def skip(self, n: int) -> None:
        """Leave out the next `n` steps. Every rank must call it at the same step.

        A running loop goes on after them, and otherwise the next pass does. If they reach into a
        later epoch, the loop ends. No sample is transformed. A stream's readers still read and
        preprocess their lanes, since only that tells where the later rows lie.
        """
        self._consumer.skip(n)

    @overload  # type: ignore[override]
    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = ...,
        batch_size: int | None = ...,
        dtypes: Any = ...,
        device: Any = ...,
        collate_fn: None = ...,
        drop_last: bool = ...,
        local_shuffle_buffer_size: int | None = ...,
        local_shuffle_seed: int | None = ...,
        pin_memory: bool = ...,
    ) -> Passes[BatchT]: ...

    @overload
    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = ...,
        batch_size: int | None = ...,
        dtypes: Any = ...,
        device: Any = ...,
        collate_fn: Callable[[Any], T],
        drop_last: bool = ...,
        local_shuffle_buffer_size: int | None = ...,
        local_shuffle_seed: int | None = ...,
        pin_memory: bool = ...,
    ) -> Passes[T]: ...

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = None,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Passes[Any]:
        """Batches of torch tensors, on the Ray Train worker's device unless `device` is given.

        `batch_size` can only be this rank's size. `drop_last` drops a short global batch on every
        rank. `prefetch_batches` can raise the readers' own look-ahead.
        """
        if collate_fn is not None and dtypes is not None:
            raise ArgumentError("collate_fn cannot be used with dtypes. Convert inside collate_fn.")
        if collate_fn is not None and not callable(collate_fn):
            raise ArgumentTypeError(f"collate_fn must be callable, not {collate_fn!r}.")
        self._check_batching(batch_size, local_shuffle_buffer_size, local_shuffle_seed)
        if device == "auto":
            device = worker.worker_device() or devices.default_device(self._consumer.spec)
        name = f"cuda:{device}" if isinstance(device, int) else str(device)
        target = ToTorch(name, dtypes, pin_memory)
        if collate_fn is None:
            return self._passes(target, as_it_is, drop_last, prefetch_batches)

        def collated(delivery: Delivery) -> object:
            """In the caller's thread, since the function may draw from its random generators."""
            own = Untouched(collate_fn(formats.convert(delivery.batch, _format_for(collate_fn))))
            on_device = target.in_this_thread()
            if self._micro_batch_size and isinstance(delivery.batch, Batch | TupleBatch):
                attributes = cast(Attributes, attributes_in(delivery.batch))
                return on_device.to_micro_batch(own, attributes, BufferPool(0)).hand_over()
            return on_device.to_tensors(own, BufferPool(0)).hand_over()

        return self._passes(ToNumpy(), collated, drop_last, prefetch_batches)

    @overload  # type: ignore[override]
    def iter_batches(
        self,
        *,
        prefetch_batches: int = ...,
        batch_size: int | None = ...,
        batch_format: Literal["default", "numpy"] = ...,
        drop_last: bool = ...,
        local_shuffle_buffer_size: int | None = ...,
        local_shuffle_seed: int | None = ...,
    ) -> Passes[Batch[np.ndarray]]: ...

    @overload
    def iter_batches(
        self,
        *,
        prefetch_batches: int = ...,
        batch_size: int | None = ...,
        batch_format: str | None,
        drop_last: bool = ...,
        local_shuffle_buffer_size: int | None = ...,
        local_shuffle_seed: int | None = ...,
    ) -> Passes[Any]: ...

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = None,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Passes[Any]:
        """Batches in "numpy" (the default), "pandas" or "pyarrow" format."""
        arguments.choice("batch_format", batch_format, formats.FORMATS)
        self._check_batching(batch_size, local_shuffle_buffer_size, local_shuffle_seed)
        convert = partial(formats.convert, batch_format=batch_format)
        return self._from_numpy(convert, drop_last, prefetch_batches)

    def iter_rows(self) -> Iterable[Any]:
        """This rank's samples one by one, without fillers."""
        return _Rows(self._from_numpy(formats.real_rows))

    def materialize(self) -> MaterializedDataset:
        """One pass of this rank's samples, without fillers, as a Ray dataset."""
        if self._consumer.is_endless(self.epoch):
            raise ArgumentError("An endless shard's samples cannot be materialized.")
        tables = self._from_numpy(formats.real_table)
        blocks: list[Any] = [ray.put(table) for table in tables]
        return ray.data.from_arrow_refs(blocks) if blocks else ray.data.from_items([])

    def schema(self) -> Schema | None:
        """The columns of a batch in Arrow format. It reads a batch, but moves nothing."""
        batch = self._consumer.first_batch(ToNumpy())
        return None if batch is None else Schema(formats.to_arrow(batch).schema)

    def stats(self) -> str:
        """Throughput, waiting, the time of each stage, faults, and what to change."""
        return self._consumer.stats()

    def metrics(self) -> dict[str, Any]:
        """The figures of `stats()`."""
        return self._consumer.metrics()

    def close(self) -> None:
        """End this shard's actors. Another pass would start new ones."""
        self._consumer.close()

    def get_context(self) -> DataContext:
        """Return the Ray Data settings of this process."""
        return DataContext.get_current()

    def _iter_batches(
        self, *, _collate_fn: Any = None, _finalize_fn: Any = None, **options: Any
    ) -> Iterable[Any]:
        """Ray's iterators for TensorFlow and JAX come through here."""
        batches: Iterable[Any] = self.iter_batches(**options)
        for change in filter(None, (_collate_fn, _finalize_fn)):
            batches = map(change, batches)
        return batches

    def _to_ref_bundle_iterator(self) -> NoReturn:
        raise ArgumentTypeError("A raydl shard delivers batches, not blocks. Use iter_batches().")

    def _from_numpy(
        self, change: Callable[[Any], T], drop_last: bool = False, prefetch: int = 0
    ) -> Passes[T]:
        return self._passes(ToNumpy(), lambda delivery: change(delivery.batch), drop_last, prefetch)

    def _passes(
        self, target: Target, finish: Finish[T], drop_last: bool, prefetch: int
    ) -> Passes[T]:
        if workers := worker.workers_on_node():
            self._consumer.spec = replace(self._consumer.spec, shards_on_node=workers)
        prefetch = arguments.integer("prefetch_batches", prefetch)
        return Passes(self._consumer, target, finish, drop_last, prefetch)

    @property
    def _micro_batch_size(self) -> int | None:
        micro = self._consumer.spec.micro_batching
        return micro.size if micro else None

    def _check_batching(
        self, batch_size: int | None, shuffle_buffer: int | None, seed: int | None
    ) -> None:
        if batch_size not in (None, self.batch_size, self._micro_batch_size):
            raise ArgumentError(
                f"batch_size={batch_size} would undo the sampler: rank {self.rank} of "
                f"{self.world_size} gets {self.batch_size} rows of each global batch of "
                f"{self.global_batch_size}. Leave it out, and set the Loader's global_batch_size."
            )
        if shuffle_buffer and not self._consumer.spec.order.shuffles:
            raise ArgumentError(
                "local_shuffle_buffer_size cannot work, since a rank's rows must not depend on the "
                "number of ranks, and this loader does not shuffle by itself. Leave it out, and "
                "shuffle with the Loader's sampler, or in the source."
            )
        if shuffle_buffer is not None or seed is not None:
            self._consumer.warn_once(
                "shuffle",
                "local_shuffle_buffer_size and local_shuffle_seed are ignored. The Loader's "
                "sampler and seed decide the order.",
            )


class Passes(Generic[BatchT]):
    """A shard's batches in one format. Each iteration is a pass.

    Example:
        batches: raydl.Passes = loader.iterator().iter_torch_batches()
        for batch in batches:
            state = batches.state_dict()
    """

    def __init__(
        self,
        consumer: Consumer,
        target: Target,
        finish: Finish[BatchT],
        drop_last: bool,
        prefetch: int,
    ) -> None:
        self._consumer = consumer
        self._target = target
        self._finish = finish
        self._drop_last = drop_last
        self._prefetch = prefetch
        trainers.adapt()

    def __iter__(self) -> Iterator[BatchT]:
        trainers.adapt()
        worker.require_a_gpu(self._consumer.spec.readers, self._target.device)
        return self._consumer.one_pass(self._target, self._finish, self._drop_last, self._prefetch)

    def __len__(self) -> int:
        trainers.adapt()
        return self._consumer.num_batches(self._drop_last)

    @property
    def dataset(self) -> Any:
        """See `Shard.dataset`."""
        return self._consumer.dataset

    batch_sampler = None  # Lightning expects it wherever there is a `sampler`.

    @property
    def sampler(self) -> SimpleNamespace:
        """Only for loops that call `sampler.set_epoch(epoch)`, as Lightning's does."""
        return self._consumer.epoch_setter()

    def state_dict(self, after: object = None) -> dict[str, Any]:
        """See `Shard.state_dict`."""
        return self._consumer.state_dict(after)

    def load_state_dict(
        self,
        state: dict[str, Any],
        strict: bool = True,
        *,
        rebatch: bool = False,
        remix: bool = False,
    ) -> None:
        """See `Shard.load_state_dict`."""
        self._consumer.load_state_dict(state, strict, rebatch, remix)

    def skip(self, n: int) -> None:
        """See `Shard.skip`."""
        self._consumer.skip(n, self._drop_last)


class _Rows:
    def __init__(self, batches: Passes[Iterable[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        for rows in self._batches:
            yield from rows


def _format_for(collate_fn: object) -> str:
    if isinstance(collate_fn, ArrowBatchCollateFn):
        return "pyarrow"
    return "pandas" if isinstance(collate_fn, PandasBatchCollateFn) else "numpy"
