"""A user's iterable dataset as a stream. Lanes stand in for a DataLoader's workers."""

from collections import abc
from collections.abc import Iterator
from typing import Any

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.changes import Snapshot
from raydl.core.columns import Columns
from raydl.data import hugging_face
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, ArgumentTypeError, describe
from raydl.order.lane_layout import default_lanes
from raydl.sources.base import StreamSource
from raydl.sources.iterable.torch_worker import (
    Worker,
    WorkerSpec,
    divides_among_workers,
    resumes_exactly,
)
from raydl.storage import pickling
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec, divisors
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import Chunk, Rows
from raydl.streams.stages.files import with_retries

_PROBED_ROWS = 16


class Iterable(StreamSource):
    """A torch `IterableDataset` or a streaming Hugging Face dataset as a stream.

    `lanes` take the place of a DataLoader's workers, for the whole job. By default there is one,
    or one for every four shards of a Hugging Face dataset. It resumes by the dataset's own
    `state_dict()` where that is exact, and otherwise by replaying.

    Example:
        class Counting(torch.utils.data.IterableDataset):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                return ({"n": n} for n in range(worker.id, 1000, worker.num_workers))

        sources.Iterable(Counting(), lanes=4)
    """

    def __init__(self, dataset: object, lanes: int | None = None) -> None:
        if isinstance(dataset, abc.Iterator) and not hasattr(dataset, "__getitem__"):
            raise ArgumentTypeError(
                f"A {type(dataset).__name__} can be read only once. Put it into the __iter__ of "
                "a torch IterableDataset."
            )
        if isinstance(dataset, str | bytes | type) or not isinstance(dataset, abc.Iterable):
            raise ArgumentTypeError(f"dataset must be an object with __iter__, not {dataset!r}.")
        super().__init__(IterableData(dataset, arguments.optional_integer("lanes", lanes, 1)))


class IterableData(ChunkStream):
    """Its cursor is a block's number and, where that can be trusted, the dataset's state there."""

    traits = Traits(row_noun="row", can_be_as_returned=True)

    def __init__(self, dataset: Any, lanes: int | None) -> None:
        _refuse_split_by_rank(dataset)
        self._dataset = dataset
        self._pickled = _pickle_of(dataset)  # Each lane changes a copy of its own.
        self._latest = self._pickled  # Probes keep to the first, so that states stay valid.
        self._known = Snapshot([dataset])
        self._revision = 0
        self._name, self._fingerprint = type(dataset).__name__, fingerprint.of_object(dataset)
        self.stated_lanes = lanes
        self.how_to_add_lanes = "Iterable(lanes=...) avoids it"
        self._shards = dataset.num_shards if hugging_face.is_streaming(dataset) else None
        self._content = hugging_face.describe_streaming(dataset) if self._shards else "Iterable"
        if self._shards is not None:
            self._workers = min(self._shards, lanes or self._shards)
        elif lanes and lanes > 1 and divides_among_workers(self._pickled, lanes):
            self._workers = lanes
        else:
            self._workers = 1
        self.is_stateful = resumes_exactly(dataset, self._pickled)

    def __repr__(self) -> str:
        return f"Iterable({self._name})"

    def __getstate__(self) -> dict[str, object]:
        self.refresh()
        return {**vars(self), "_known": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._known = Snapshot([self._dataset])

    def refresh(self) -> None:
        now = Snapshot([self._dataset])
        if now.changes_since(self._known):
            self._latest = _pickle_of(self._dataset)
            self._known = now
            self._revision += 1

    def revision(self) -> int:
        return self._revision

    def fingerprint(self) -> str:
        return f"Iterable({self._fingerprint}, workers={self._workers})"

    def content(self) -> str:
        return self._content

    def probed_rows(self, context: ReadContext) -> list[object]:
        for rows in self.scan(context):
            return list(rows.columns[:_PROBED_ROWS].rows())
        return []

    def replays_to_seek(self) -> bool:
        return not self.is_stateful

    def default_lanes(self, batch_size: int) -> int:
        return default_lanes(batch_size, self._shards or 1)

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor[:1], 1)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        share = lane.share(divisors(len(lane.widths), self._workers)[0])
        spec = WorkerSpec(
            share.group, share.groups, lane.seed, lane.epoch, lane.context.as_returned
        )
        pickled = self._pickled if lane.context.is_a_trial else self._latest
        cursor: Cursor = at.first or (0,)
        worker: Worker | None = None

        def next_block() -> list[Any]:
            nonlocal worker
            # An iterator that has raised is dead, so a retry starts again from the cursor.
            opened, worker = worker or Worker(pickled, spec, *cursor), None
            block, worker = opened.next_block(), opened
            return block

        while block := with_retries(next_block, repr(self), lane.context):
            assert worker
            numbers = worker.rows_before(cursor[0]) + np.arange(len(block))
            own = slice((share.part - int(numbers[0])) % share.parts, None, share.parts)
            yield Chunk(self._good(Rows(Columns.of_rows(block[own]), numbers[own]), lane), cursor)
            cursor = (cursor[0] + 1, *(worker.state() if self.is_stateful else ()))


def _pickle_of(dataset: object) -> bytes:
    try:
        return pickling.dumps(dataset)
    except Exception as error:
        raise ArgumentTypeError(
            f"The dataset must be picklable to reach the readers: {describe(error)}"
        ) from error


def _refuse_split_by_rank(dataset: object) -> None:
    """The loader would divide that share among the ranks again, and so leave out the rest."""
    # Hugging Face's `split_dataset_by_node` keeps its arguments there.
    split = getattr(dataset, "_distributed", None) or dataset
    ranks = getattr(split, "world_size", None) or getattr(split, "num_replicas", None)
    if isinstance(ranks, int) and ranks > 1 and isinstance(getattr(split, "rank", None), int):
        raise ArgumentError(
            f"The {type(dataset).__name__} is one rank's share of {ranks}, but raydl divides the "
            "rows among the ranks itself. Pass the whole dataset: with a world size of 1, and "
            "without split_dataset_by_node."
        )
