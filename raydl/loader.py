"""The entry point. `Loader` checks a user's arguments, joins the parts, and makes shards."""

from __future__ import annotations

import itertools
import os
import sys
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import Self

from raydl import batch
from raydl.batch import BatchT
from raydl.batching.targets import ToTorch
from raydl.collate.base import Collator, collation_of
from raydl.collate.flattened import Flattened
from raydl.core import arguments, epoch_calls, notebook, process_group
from raydl.data.origins import Origin
from raydl.display.plan import PicturedPlan
from raydl.errors import ArgumentError, ArgumentTypeError, warn
from raydl.integrations import trainers
from raydl.integrations.ray_train.dataset import TrainDataset
from raydl.order.base import Order, Rank
from raydl.order.mesh import Layout, layout_in
from raydl.order.plan import Plan
from raydl.order.position import Position
from raydl.order.slicing import LAST_BATCH_POLICIES, SLICINGS, Slice
from raydl.readers import Readers
from raydl.runtime import cores, devices, replay
from raydl.runtime.consumer import Consumer, Loaded, as_it_is
from raydl.runtime.link import CoordinatorLink, link_to_coordinator
from raydl.runtime.micro_batching import MicroBatching
from raydl.runtime.ordering import ids_of, order_of
from raydl.runtime.pipeline import Pipeline
from raydl.runtime.spec import ShardSpec
from raydl.sources.adapting import adapted
from raydl.sources.base import StreamSource, stream_summary, summary
from raydl.sources.iterable.source import Iterable
from raydl.sources.map_style import MapStyle
from raydl.storage.pickling import MapsByPath
from raydl.transforms.base import Transform
from raydl.transforms.internal.chain import Chain

if TYPE_CHECKING:
    from PIL.Image import Image
    from ray.data import Dataset
    from torch.distributed.device_mesh import DeviceMesh

    from raydl.integrations.ray_data.shard import Shard

_shard_numbers = itertools.count()  # Ranks that each build their loaders do so in the same order.


class Loader(TrainDataset, MapsByPath, Generic[BatchT]):
    """Defines a job's batches. Iterate over it, or give it to a Ray trainer as a dataset.

    Args:
        source: One of `raydl.sources`, any object with `__len__` and `__getitem__`, or an
            `IterableDataset` of torch or Hugging Face.
        global_batch_size: Samples in one step, over all ranks together.
        micro_batch_size: Delivers a rank's slice in parts of at most this many rows, equally many
            on all ranks. `batch.ends_step` marks the last. Steps and states stay as they are.
        sampler: One of `raydl.samplers` or a torch sampler. By default `Shuffled()`, or
            `Blocks()` for a source that is read in chunks.
        transform: Steps from `raydl.transforms`, applied in order.
        collate: A dict from field to collator, `Flattened()`, or a function of a list of samples.
        seed: The root of every random choice.
        exclude: Samples to leave out, by index or `Origin`. Each becomes a filler, whose
            `batch.valid` is False, or padding in a packed row. No other row moves, and states stay
            valid.
        last_batch: What becomes of a short global batch: "partial" spreads it over the ranks,
            "pad" fills it up with rows whose `batch.valid` is False, and "drop" leaves it out.
            With `samplers.Grouped`, each group may have one.
        on_error: "raise" makes a bad sample a `SampleError`. "replace" puts a good one in its
            place, with `batch.valid` False; a stream drops it.
        max_error_rate: With "replace", a larger share of bad samples stops the job.
        slicing: Which rows of a global batch a rank gets: "contiguous", "strided", or "balanced",
            which evens out the sums of the sampler's `lengths`, as `Bucketed` has them.
        replicas: This many consecutive ranks get the same slice, for tensor parallelism. A trainer
            that is given the loader knows this itself.
        mesh: In place of `replicas`, a torch `DeviceMesh`. The loader then yields this process's
            slice. Ranks along dimensions such as "dp", "dp_replicate", "dp_shard" and "fsdp" get
            different rows, and those along "tp", "cp" and "pp" the same.
        data_dims: The names or numbers of the mesh's dimensions whose ranks get different rows,
            where their names do not settle that.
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
        source: object,
        *,
        global_batch_size: int,
        micro_batch_size: int | None = None,
        sampler: object = None,
        transform: Transform | Sequence[Transform] | None = (),
        collate: Collator | Mapping[Any, Collator] | Callable[[list[Any]], BatchT] | None = None,
        seed: int = 0,
        exclude: Collection[int | Sequence[Any]] | None = None,
        last_batch: str = "partial",
        on_error: str = "raise",
        max_error_rate: float = 0.5,
        slicing: str | None = None,
        replicas: int = 1,
        mesh: DeviceMesh | None = None,
        data_dims: str | int | Sequence[str | int] | None = None,
        meta: Sequence[str] = (),
        readers: Readers | None = None,
    ) -> None:
        batch_size = arguments.integer("global_batch_size", global_batch_size, 1)
        self._micro_batch_size = arguments.optional_integer("micro_batch_size", micro_batch_size, 1)
        seed = arguments.integer("seed", seed, None)
        self._last_batch = arguments.choice("last_batch", last_batch, LAST_BATCH_POLICIES)
        self._replicas = arguments.integer("replicas", replicas, 1)
        self._mesh = _layout_in(mesh, data_dims, self._replicas)
        self._readers = _checked_readers(readers)
        meta = arguments.names("meta", meta)
        for name in meta:
            arguments.choice("meta", name, batch.ATTRIBUTES)
        replaces = arguments.choice("on_error", on_error, ("raise", "replace")) == "replace"
        max_error_rate = arguments.number("max_error_rate", max_error_rate, 0, 1)

        self._source = adapted(source)
        self._order = order_of(self._source, sampler, batch_size, seed)
        if exclude is not None:
            _exclude(self._order, exclude)
        _check_meta(meta, self._order, replaces)
        self._slicing = arguments.choice("slicing", slicing or self._order.slicing, SLICINGS)
        _check_slicing(self._slicing, self._order)
        _check_last_batch(last_batch, self._order)

        chain = Chain(transform)
        # Stacked row by row, the images of ProcessImages would fit no model.
        flattens = collate is None and chain.makes_model_inputs
        self._pipeline = Pipeline(
            self._order,
            chain,
            collation_of(Flattened() if flattens else collate),
            meta,
            max_error_rate=max_error_rate if replaces else None,
        )
        self._pipeline.check()
        if self._readers.cache and not (self._pipeline.chain.decodes or self._pipeline.has_clips):
            warn(
                "The cache holds what T.Decode or T.DecodeVideo makes of files, and the frames of "
                "windows. This source has no such windows, and transform has no such step."
            )

        is_wrapped = isinstance(self._source, MapStyle | Iterable)
        dataset = source if is_wrapped else self._source
        own_spec = self._separate_spec(self._mesh) if self._mesh else self._unsplit_spec()
        self._own = Consumer(own_spec, dataset)  # It serves `iter(loader)`.
        epoch_calls.notice_own_calls(self._pipeline.user_objects())
        self._links: list[CoordinatorLink] = []
        self._consumers: weakref.WeakSet[Consumer] = weakref.WeakSet()
        self._trainer_shard: Shard[BatchT] | None = None  # A trainer reads it in our place.
        trainers.adapt()

    def __iter__(self) -> Iterator[BatchT]:
        """Yields one epoch of global batches, or with a `mesh` this rank's slices, as tensors."""
        trainers.adapt()
        if self._readers.device == "gpu" and "ray.train" in sys.modules:
            from raydl.integrations.ray_train import worker

            worker.require_a_gpu(self._readers, "cuda")
        return self._own.one_pass(ToTorch(devices.default_device(self._own.spec)), as_it_is)

    def __len__(self) -> int:
        """Returns the number of batches in an epoch: its steps, or else its micro-batches."""
        trainers.adapt()
        return self._own.num_batches()

    def num_steps(self) -> int:
        """Returns the number of global batches in an epoch, which a schedule needs."""
        return self._own.num_steps()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        shown = f"{self._source!r}, global_batch_size={self._order.batch_size}"
        if self._order.sampler_name:
            shown += f", sampler={self._order.sampler_name}"
        return f"Loader({shown})"

    def _repr_html_(self) -> str:
        source = self._source
        tracker = self._own.tracker
        if isinstance(source, StreamSource):
            about = stream_summary(source)
            steps = "unknown"
        else:
            about = summary(source)
            count = self._order.sampling().num_steps(tracker.epoch, self._last_batch == "drop")
            steps = "endless" if count is None else f"{count:,}"
        shown = {
            "source": repr(source),
            **about,
            "sampler": self._order.sampler_name,
            "global batch size": self._order.batch_size,
            "steps per epoch": steps,
            "transform": dict(enumerate(map(repr, self._pipeline.chain.transforms))),
            "position": f"epoch {tracker.position.epoch}, step {tracker.position.step}",
        }
        return notebook.as_html("Loader", shown)

    @property
    def dataset(self) -> Any:
        """The dataset or source. Changes to your own reach the readers when a pass begins."""
        return self._own.dataset

    @property
    def batch_size(self) -> int:
        """The rows in a full batch of `iter(loader)`: a global batch, or else a micro-batch."""
        return self._own.batch_size

    batch_sampler = None  # Lightning expects it wherever there is a `sampler`.

    @property
    def sampler(self) -> SimpleNamespace:
        """A stand-in, for loops that call `loader.sampler.set_epoch(epoch)`, as Lightning does."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next `iter(loader)`."""
        self._own.set_epoch(epoch)
        if self._trainer_shard:
            self._trainer_shard.set_epoch(epoch)

    def state_dict(self, after: object = None) -> dict[str, Any]:
        """Returns the position of `iter(loader)`, or of its trainer; see `Shard.state_dict`."""
        return (self._trainer_shard or self._own).state_dict(after)

    def load_state_dict(
        self,
        state: dict[str, Any],
        strict: bool = True,
        *,
        rebatch: bool = False,
        remix: bool = False,
    ) -> None:
        """Starts the next `iter(loader)` at a saved position; see `Shard.load_state_dict`."""
        self._own.load_state_dict(state, strict, rebatch, remix)
        if self._trainer_shard:
            self._trainer_shard.load_state_dict(state, strict, rebatch=rebatch, remix=remix)

    def skip(self, n: int) -> None:
        """Leaves out the next `n` steps of `iter(loader)` or its trainer; see `Shard.skip`."""
        (self._trainer_shard or self._own).skip(n)

    def origins(
        self,
        epoch: int,
        step: int,
        state: dict[str, Any] | None = None,
        *,
        rebatch: bool = False,
        remix: bool = False,
    ) -> list[list[Origin]]:
        """Returns for each row of a global batch the `Origin` of each of its documents.

        A filler has none. It runs in this process, transforms nothing and moves no position. A
        stream is read from the epoch's start, or from a `state` that lies before the step, which
        takes the options of `load_state_dict`. By default that is the one that was loaded.
        """
        try:
            return self._replay(epoch, step, state, rebatch=rebatch, remix=remix).origins()
        finally:
            self._own.restore_epoch_of_objects()

    def find(
        self, index: int | Origin, epoch: int = 0, *, steps: int | None = None
    ) -> list[tuple[int, int]]:
        """Returns each step, and position in its global batch, at which an indexed sample occurs.

        It reads no sample. With `steps`, which an endless sampler needs, it searches only so many.
        """
        self._order.sampling()  # A stream has none.
        indices = ids_of(self._order, [index], "find")
        epoch = arguments.integer("epoch", epoch)
        steps = arguments.optional_integer("steps", steps)
        return replay.find(self._unsplit_spec(), indices, epoch, steps, self._loaded())

    def stats(self) -> str:
        """Says whether `iter(loader)` keeps its caller waiting, and why; see `Shard.stats`."""
        return (self._trainer_shard or self._own).stats()

    def metrics(self) -> dict[str, Any]:
        """Returns the figures of `stats()`."""
        return (self._trainer_shard or self._own).metrics()

    def plan(self, epoch: int = 0) -> Plan:
        """Returns an epoch's global batches as indices. It needs no Ray and reads no sample."""
        epoch = arguments.integer("epoch", epoch)
        drop = self._last_batch == "drop"
        return PicturedPlan(self._order.sampling(), epoch, drop, self._source)

    def show(self, n: int = 16) -> Image:
        """Returns a Pillow image of the first `n` transformed samples, with their labels and boxes.

        It also draws 3D boxes, heatmaps and a bird's-eye view, where a step has named or made them.
        It reads the samples in this process, undoes any normalization, and moves no position.
        """
        from raydl.display import grid

        n = arguments.integer("n", n, 1)
        return grid.draw(self._unsplit_spec(), n, getattr(self._source, "classes", []))

    def streaming_split(
        self, n: int, *, equal: bool = True, locality_hints: Sequence[str] | None = None
    ) -> list[Shard[BatchT]]:
        """Returns `n` picklable shards that share a coordinator. Ray Train calls this by itself.

        All have the same number of steps, whatever `equal` says. `locality_hints`, the node of
        each consumer, tell how many shards share a node's cores.
        """
        n = arguments.integer("n", n, 1)
        if self._mesh:
            raise ArgumentError(
                "A loader with a mesh belongs to one rank, so it cannot be split. Build it in "
                "each worker and iterate over it there, or use replicas= in place of mesh=."
            )
        nodes = [""] * n if locality_hints is None else list(locality_hints)
        if len(nodes) != n:
            raise ArgumentError(f"locality_hints names {len(nodes)} nodes for {n} shards.")
        parts = self._slices(n, self._replicas)
        coordinator = _coordinator_name() if self._order.uses_coordinator(parts[0]) else None
        shards_on = Counter(nodes)
        places = [(node, part.number) for node, part in zip(nodes, parts, strict=True)]
        replicas_at = Counter(places)
        split_name = uuid.uuid4().hex
        specs = []
        for number, (part, node) in enumerate(zip(parts, nodes, strict=True)):
            spec = self._spec(Rank(number, n, part), shards_on[node], coordinator)
            replicas_here = replicas_at[node, part.number]
            specs.append(replace(spec, shared_as=split_name, replicas_here=replicas_here))
        if not self._order.has_indices and (link := link_to_coordinator(specs[0])):
            # The other ranks ask about the lanes of the first to finish, so the loader keeps a
            # stream's coordinator alive.
            link.connect()
            self._links.append(link)
        return [self._shard(spec) for spec in specs]

    def iterator(self) -> Shard[BatchT]:
        """Returns one shard of whole global batches."""
        return self._shard(self._unsplit_spec())

    def shard(self, rank: int | None = None, world_size: int | None = None) -> Shard[BatchT]:
        """Returns one rank's shard, for a process that builds its own loader, as under `torchrun`.

        Without arguments it asks the loader's `mesh`, or else `torch.distributed`. It starts no
        Ray. Where none runs, its readers are children of this process.
        """
        if (rank is None) != (world_size is None):
            raise ArgumentError("shard() takes both rank and world_size, or neither.")
        if self._mesh:
            _check_against_mesh(rank, world_size, self._mesh)
            return self._separate_shard(self._mesh)
        if rank is None:
            own = process_group.member()
            if own is None:
                raise ArgumentError(
                    "shard() has nobody to ask for its rank. Call "
                    "torch.distributed.init_process_group() first, or pass rank and world_size."
                )
            rank, world_size = own
        world_size = arguments.integer("world_size", world_size, 1)
        rank = arguments.integer("rank", rank)
        if rank >= world_size:
            raise ArgumentError(f"rank must be below world_size, {world_size}, but is {rank}.")
        return self._separate_shard(Layout(rank, world_size, self._replicas))

    def to_ray_dataset(self, epoch: int = 0) -> Dataset:
        """Returns an epoch's samples, transformed and in order, as a lazy Ray dataset."""
        from raydl.integrations.ray_data.dataset import to_dataset

        # A Ray Data task has one CPU.
        readers = replace(self._readers, per_shard=0, threads=1, device="cpu")
        spec = replace(self._unsplit_spec(), readers=readers, coordinator=None, micro_batching=None)
        return to_dataset(spec, arguments.integer("epoch", epoch))

    def close(self) -> None:
        """Ends the readers of this loader and of its shards in this process."""
        for consumer in [self._own, *self._consumers]:
            consumer.close()
        self._links.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_consumers": None, "_links": [], "_trainer_shard": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _consumers=weakref.WeakSet())
        trainers.adapt()
        if self._own.link:  # A copy has a coordinator of its own.
            self._own.link.name = _coordinator_name()

    def _loaded(self) -> Loaded | None:
        if self._trainer_shard:
            return self._trainer_shard._consumer.loaded  # noqa: SLF001
        return self._own.loaded

    def _replay(
        self, epoch: int, step: int, state: dict[str, Any] | None, *, rebatch: bool, remix: bool
    ) -> replay.Replay:
        at = Position(arguments.integer("epoch", epoch), arguments.integer("step", step))
        start = None
        if state is not None:
            is_remixed = arguments.flag("remix", remix)
            start = Loaded(self._order.remixed(state) if is_remixed else state, rebatch)
        return replay.Replay(self._unsplit_spec(), at, start, self._loaded())

    def _user_objects(self) -> list[object]:
        return self._pipeline.user_objects()

    def _take_over(self, shard: Shard[BatchT]) -> None:
        """Makes a new shard, which a copy of this loader made, read this loader's own objects."""
        spec = replace(shard._consumer.spec, pipeline=self._pipeline)  # noqa: SLF001
        shard.__setstate__({"_consumer": Consumer(spec, self.dataset)})

    def _separate_shard(self, layout: Layout) -> Shard[BatchT]:
        return self._shard(self._separate_spec(layout))

    def _separate_spec(self, layout: Layout) -> ShardSpec:
        """Returns the spec of a rank that has no coordinator in common with the others."""
        parts = self._slices(layout.world_size, layout.replicas)
        part = parts[layout.data_parallel_rank * layout.replicas]
        rank = Rank(layout.rank, layout.world_size, part, layout.mesh_group)
        shards_on_node = cores.ranks_on_node(os.environ, layout.world_size)
        spec = self._spec(rank, shards_on_node, coordinator=None)
        return replace(spec, may_start_ray=False, shared_as=f"shard {next(_shard_numbers)}")

    def _slices(self, world_size: int, replicas: int) -> list[Slice]:
        """Returns each rank's slice, after checking that the batch suits this world."""
        batch_size = self._order.batch_size
        count, left_over = divmod(world_size, replicas)
        if left_over:
            raise ArgumentError(f"replicas={replicas} does not divide {world_size} ranks.")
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
        self._order.check_world(count, self._slicing)
        return [self._slice(rank // replicas, count) for rank in range(world_size)]

    def _slice(self, number: int, count: int) -> Slice:
        return Slice(
            number=number,
            count=count,
            batch_size=self._order.batch_size,
            slicing=self._slicing,
            last_batch=self._last_batch,
            lanes=self._order.lanes,
            group=self._pipeline.chain.group,
        )

    def _unsplit_spec(self) -> ShardSpec:
        """Returns the spec of a single shard that gets whole global batches."""
        part = self._slice(number=0, count=1)
        coordinator = None
        if self._readers.per_shard != 0 and self._order.uses_coordinator(part):
            coordinator = _coordinator_name()
        rank = Rank(number=0, world_size=1, part=part)
        return self._spec(rank, shards_on_node=1, coordinator=coordinator)

    def _spec(self, rank: Rank, shards_on_node: int, coordinator: str | None) -> ShardSpec:
        micro_batching = None
        if self._micro_batch_size:
            micro_batching = MicroBatching.of(self._micro_batch_size, self._order, rank.part)
        return ShardSpec(
            pipeline=self._pipeline,
            readers=self._readers,
            rank=rank,
            shards_on_node=shards_on_node,
            coordinator=coordinator,
            name=self.name or "loader",
            micro_batching=micro_batching,
        )

    def _shard(self, spec: ShardSpec) -> Shard[BatchT]:
        from raydl.integrations.ray_data.shard import Shard

        consumer = Consumer(spec, self.dataset)
        self._consumers.add(consumer)
        return Shard(consumer)


def _checked_readers(readers: object) -> Readers:
    if readers is None:
        return Readers()
    if not isinstance(readers, Readers):
        raise ArgumentTypeError(f"readers must be a raydl.Readers, not {readers!r}.")
    return readers


def _exclude(order: Order, samples: object) -> None:
    order.exclude(ids_of(order, samples, "exclude"))
    if order.has_indices and len(order.excluded) == order.sampling().size:
        raise ArgumentError("exclude leaves no sample.")


def _layout_in(mesh: DeviceMesh | None, data_dims: Any, replicas: int) -> Layout | None:
    if mesh is None:
        if data_dims is not None:
            raise ArgumentError("data_dims names dimensions of a mesh. Pass mesh= as well.")
        return None
    if replicas > 1:
        raise ArgumentError("A mesh says which ranks are replicas. Leave out replicas=.")
    return layout_in(mesh, data_dims)


def _check_against_mesh(rank: int | None, world_size: int | None, mesh: Layout) -> None:
    in_the_job = (mesh.rank, mesh.world_size)
    data_parallel = (mesh.data_parallel_rank, mesh.data_parallel_size)
    if rank is not None and (rank, world_size) not in (in_the_job, data_parallel):
        raise ArgumentError(
            f"By the mesh, this process is data-parallel rank {data_parallel[0]} of "
            f"{data_parallel[1]}, not {rank} of {world_size}. Call shard() without arguments."
        )


def _check_meta(meta: Sequence[str], order: Order, replaces_bad_samples: bool) -> None:
    if "global_size" in meta and (replaces_bad_samples or not order.knows_global_size):
        raise ArgumentError("meta cannot hold global_size here: readers do not know it.")
    if "indices" in meta and not order.has_indices:
        raise ArgumentError("A stream has no indices for meta to hold.")


def _check_slicing(slicing: str, order: Order) -> None:
    if slicing != "balanced":
        return
    if not order.has_indices:
        raise ArgumentError(
            'slicing="balanced" needs the length of every sample before it is read, which a stream '
            "does not have. Use an indexed source with samplers.Bucketed(lengths), or "
            "sources.Pack, whose rows are equally long."
        )
    order.sampling().lengths()


def _check_last_batch(policy: str, order: Order) -> None:
    if order.has_indices:
        order.sampling().check_last_batch(policy)
    if policy == "drop" and not order.may_fill_a_batch():
        raise ArgumentError(
            f'last_batch="drop" leaves no step: an epoch has fewer than {order.batch_size} '
            "samples. Lower global_batch_size, or keep the short batch."
        )


def _coordinator_name() -> str:
    return f"raydl-coordinator-{uuid.uuid4().hex}"
