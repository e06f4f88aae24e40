"""Checks a user's arguments and joins the parts."""

from __future__ import annotations

import os
import uuid
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from raydl import batch
from raydl.batching.collation import Collation
from raydl.core import arguments, notebook
from raydl.display.plan import PicturedPlan
from raydl.errors import ArgumentError, ArgumentTypeError, warn
from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.order.lanes import StreamLanes
from raydl.order.plan import Order, Plan
from raydl.order.slicing import LAST_BATCH_POLICIES, SLICINGS, Slice
from raydl.readers import Readers
from raydl.runtime import devices
from raydl.runtime.chain import Chain
from raydl.runtime.consumer import Consumer
from raydl.runtime.exchange import link_for
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.spec import ShardSpec
from raydl.runtime.stream_consumer import StreamConsumer
from raydl.samplers.blocks import Blocks
from raydl.sources.function import as_source
from raydl.sources.sampling import sampler_for
from raydl.sources.stream import Stream

if TYPE_CHECKING:
    from PIL.Image import Image
    from ray.data import Dataset

    from raydl.integrations.ray_data.shard import Shard


class Loader(TrainDataset):
    """Says what the batches are. Iterate over it, or give it to a Ray trainer as a dataset.

    Args:
        source: One of `raydl.sources`, or any object with `__len__` and `__getitem__`.
        global_batch_size: Samples in one step, over all ranks together.
        sampler: One of `raydl.samplers` or a torch sampler. By default `Shuffled()`, or
            `Blocks()` for a source that is read in chunks.
        transform: Steps from `raydl.transforms`, applied in order.
        collate: A dict from field to collator, or a function of a list of samples.
        seed: The root of every random choice.
        last_batch: What becomes of a short global batch: "partial" spreads it over the ranks,
            "pad" fills it up with rows whose `batch.valid` is False, and "drop" leaves it out.
        on_error: "raise" makes a bad sample a `SampleError`. "replace" puts a good one in its
            place, with `batch.valid` False; a stream drops it.
        max_error_rate: With "replace", a larger share of bad samples stops the job.
        slicing: "contiguous" or "strided": which rows of a global batch a rank gets.
        replicas: This many consecutive ranks get the same slice, for tensor parallelism.
        meta: Attributes of `Batch` to deliver as fields too.
        readers: Where the work runs.

    Example:
        loader = raydl.Loader(
            sources.ImageFolder("photos"),
            global_batch_size=256,
            transform=[T.Decode(), T.RandomResizedCrop(224)],
        )
        TorchTrainer(train, datasets={"train": loader}).fit()
    """

    def __init__(
        self,
        source: Any,
        *,
        global_batch_size: int,
        sampler: Any = None,
        transform: Any = (),
        collate: Any = None,
        seed: int = 0,
        last_batch: str = "partial",
        on_error: str = "raise",
        max_error_rate: float = 0.5,
        slicing: str | None = None,
        replicas: int = 1,
        meta: Sequence[str] = (),
        readers: Readers | None = None,
    ) -> None:
        batch_size = arguments.integer("global_batch_size", global_batch_size, 1)
        seed = arguments.integer("seed", seed, None)
        self._last_batch = arguments.choice("last_batch", last_batch, LAST_BATCH_POLICIES)
        self._replicas = arguments.integer("replicas", replicas, 1)
        self._readers = Readers() if readers is None else readers
        if not isinstance(self._readers, Readers):
            raise ArgumentTypeError(f"readers must be a raydl.Readers, not {readers!r}.")
        meta = arguments.names("meta", meta)
        for name in meta:
            arguments.choice("meta", name, batch.ATTRIBUTES)

        arguments.choice("on_error", on_error, ("raise", "replace"))
        max_error_rate = arguments.number("max_error_rate", max_error_rate, 0, 1)
        is_stream = isinstance(source, Stream)
        if "global_size" in meta and (on_error == "replace" or (is_stream and not source._repeat)):
            raise ArgumentError("meta cannot hold global_size here: readers do not know it.")
        if is_stream:
            if sampler is not None or "indices" in meta:
                raise ArgumentError("A stream has no indices, for a sampler or for meta.")
            sampler = StreamLanes(source._lane_count(batch_size))
        else:
            source = as_source(source)
            sampler = sampler_for(source, sampler, batch_size)
        self._slicing = arguments.choice("slicing", slicing or sampler.slicing, SLICINGS)
        self._order = Order(sampler, 0 if is_stream else len(source), batch_size, seed)
        if (
            last_batch == "drop"
            and not (is_stream or sampler._replays)
            and not Plan(self._order, 0, drop=True)
        ):
            raise ArgumentError(
                f'last_batch="drop" leaves no step: an epoch has fewer than {batch_size} samples. '
                "Lower global_batch_size, or keep the short batch."
            )
        window = sampler._window_steps(batch_size) if isinstance(sampler, Blocks) else None
        self._pipeline = Pipeline(
            source,
            Chain(transform),
            Collation(collate),
            seed,
            meta,
            window,
            max_error_rate if on_error == "replace" else None,
        )
        self._pipeline.check()
        if self._readers.cache and not self._pipeline.chain.decodes:
            warn("The cache holds what T.Decode makes of files, but transform has no such step.")
        self._own = self._consumer(self._whole())
        self._links: list[Any] = []
        self._consumers: weakref.WeakSet[Consumer] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Any]:
        """One epoch of whole global batches, as torch tensors."""
        device = devices.arrival_device(self._own.spec)
        return self._own.one_pass(partial(self._own.arrival.torch, device=device), device)

    def __len__(self) -> int:
        """The steps in an epoch."""
        return self._own.num_steps()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return (
            f"Loader({self._pipeline.source!r}, global_batch_size={self._order.batch_size}, "
            f"sampler={self._order.sampler!r})"
        )

    def _repr_html_(self) -> str:
        notebook.close_when_only_shown(self)
        is_stream, epoch = self._pipeline.is_stream, self._own.cursor.epoch
        steps = "unknown" if is_stream else self._order.num_steps(epoch, self._last_batch == "drop")
        facts = {
            "source": repr(self._pipeline.source),
            **self._pipeline.source._facts(),
            "sampler": None if is_stream else repr(self._order.sampler),
            "global batch size": self._order.batch_size,
            "steps an epoch": "endless" if steps is None else steps,
            "transform": dict(enumerate(map(repr, self._pipeline.chain.steps))),
            "position": "epoch {}, step {}".format(*self._own.cursor.position),
        }
        return notebook.as_html("Loader", facts)

    @property
    def sampler(self) -> Any:
        """Only for loops that call `loader.sampler.set_epoch(epoch)`, as Lightning's does."""
        return self._own.epoch_setter()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next `iter(loader)`."""
        self._own.set_epoch(epoch)

    def state_dict(self, after: Any = None) -> dict[str, Any]:
        """The position of `iter(loader)`; see `Shard.state_dict`."""
        return self._own.state_dict(after)

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        """Start the next `iter(loader)` at a saved position; see `Shard.load_state_dict`."""
        self._own.load_state_dict(state, strict)

    def stats(self) -> str:
        """Whether `iter(loader)` keeps its caller waiting, and why; see `Shard.stats`."""
        return self._own.stats()

    def metrics(self) -> dict[str, Any]:
        """The figures of `stats()`."""
        return self._own.metrics()

    def plan(self, epoch: int = 0) -> Plan:
        """An epoch's global batches as indices, with no Ray and no sample read."""
        if isinstance(self._order.sampler, StreamLanes):
            raise ArgumentTypeError("A stream has no indices, and so no plan.")
        epoch, drop = arguments.integer("epoch", epoch), self._last_batch == "drop"
        return PicturedPlan(self._order, epoch, drop, self._pipeline.source)

    def show(self, n: int = 16) -> Image:
        """A Pillow image of the first `n` transformed samples, with their labels and boxes.

        It reads them in this process, undoes any normalization, and moves no position.
        """
        from raydl.display import grid

        n = arguments.integer("n", n, 1)
        return grid.draw(self._consumer(grid.sketching(self._whole(), n)), n)

    def streaming_split(
        self, n: int, *, equal: bool = True, locality_hints: Sequence[str] | None = None
    ) -> list[Shard]:
        """`n` picklable shards that share one coordinator. Ray Train calls this by itself.

        All have the same number of steps, whatever `equal` says. `locality_hints`, the node of
        each consumer, tell how many shards share a node's cores.
        """
        n = arguments.integer("n", n, 1)
        nodes = [""] * n if locality_hints is None else list(locality_hints)
        if len(nodes) != n:
            raise ArgumentError(f"locality_hints names {len(nodes)} nodes for {n} shards.")
        parts, sharing = self._slices(n), Counter(nodes)
        # Ranks of a stream that all read every lane have nothing to tell each other.
        alone = self._pipeline.is_stream and 1 in (parts[0].count, parts[0].lanes)
        name = None if alone else _coordinator_name()
        assignments = [self._assign(parts[r], r, n, sharing[nodes[r]], name) for r in range(n)]
        if self._pipeline.is_stream and name:
            # Held here, it outlives the first rank to finish, whose lanes the others ask about.
            self._links.append(link_for(assignments[0]))
        return list(map(self._shard, assignments))

    def iterator(self) -> Shard:
        """One shard of whole global batches."""
        return self._shard(self._whole())

    def shard(self, rank: int, world_size: int) -> Shard:
        """One rank's shard, for a process that builds its own loader, as under `torchrun`.

        It starts no Ray. Where none runs, it reads with threads in this process.
        """
        if self._pipeline.is_stream:
            raise ArgumentError(
                "The ranks of a stream must tell each other where it ends, so they need "
                "streaming_split() or Ray Train, not shard()."
            )
        world_size = arguments.integer("world_size", world_size, 1)
        if arguments.integer("rank", rank) >= world_size:
            raise ArgumentError(f"rank must be below world_size, {world_size}, but is {rank}.")
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
        spec = self._assign(self._slices(world_size)[rank], rank, world_size, neighbours, None)
        return self._shard(replace(spec, may_start_ray=False))

    def to_ray_dataset(self, epoch: int = 0) -> Dataset:
        """An epoch's samples, transformed and in order, as a lazy Ray dataset."""
        from raydl.integrations.ray_data.dataset import to_dataset

        # A Ray Data task has one CPU.
        readers = replace(self._readers, per_shard=0, threads=1, device="cpu")
        spec = replace(self._whole(), readers=readers, coordinator=None)
        return to_dataset(spec, arguments.integer("epoch", epoch))

    def close(self) -> None:
        """End the actors of this loader and of its shards in this process."""
        for consumer in [self._own, *self._consumers]:
            consumer.close()
        self._links.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_consumers": None, "_links": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _consumers=weakref.WeakSet())
        self._own.spec = self._whole()  # A copy has a coordinator of its own.

    def _slices(self, world_size: int) -> list[Slice]:
        batch_size = self._order.batch_size
        count, odd = divmod(world_size, self._replicas)
        if odd:
            raise ArgumentError(f"replicas={self._replicas} does not divide {world_size} ranks.")
        if batch_size < count:
            raise ArgumentError(
                f"global_batch_size={batch_size} is too small for {count} ranks with a slice of "
                f"their own. Make it at least {count}."
            )
        if batch_size % count:
            warn(
                f"global_batch_size={batch_size} does not divide among {count} ranks, so some get "
                f"{batch_size // count} rows and some one more. Weight the loss by "
                "batch.global_size, or choose a multiple."
            )
        self._order.sampler._check_world(batch_size, count)
        if self._order.sampler._lanes > 1 and count > 1 and self._slicing == "strided":
            warn('With slicing="strided", every rank reads the chunks of all lanes.')
        return [self._slice(rank // self._replicas, count) for rank in range(world_size)]

    def _slice(self, number: int, count: int) -> Slice:
        batch_size, lanes = self._order.batch_size, self._order.sampler._lanes
        return Slice(number, count, batch_size, self._slicing, self._last_batch, lanes)

    def _whole(self) -> ShardSpec:
        name = (
            None
            if self._readers.per_shard == 0 or self._pipeline.is_stream
            else _coordinator_name()
        )
        return self._assign(self._slice(0, 1), 0, 1, 1, name)

    def _assign(
        self, part: Slice, rank: int, world_size: int, neighbours: int, coordinator: str | None
    ) -> ShardSpec:
        return ShardSpec(
            self._pipeline,
            self._order,
            self._readers,
            part,
            rank,
            world_size,
            neighbours,
            coordinator,
            name=self.name or "loader",
        )

    def _consumer(self, spec: ShardSpec) -> Consumer:
        return (StreamConsumer if self._pipeline.is_stream else Consumer)(spec)

    def _shard(self, spec: ShardSpec) -> Shard:
        from raydl.integrations.ray_data.shard import Shard

        consumer = self._consumer(spec)
        self._consumers.add(consumer)
        return Shard(consumer)


def _coordinator_name() -> str:
    return f"raydl-coordinator-{uuid.uuid4().hex}"
