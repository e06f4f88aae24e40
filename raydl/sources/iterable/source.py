"""Makes a stream of a user's iterable dataset. Lanes stand in for a DataLoader's workers."""

import json
from collections import abc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.changes import Snapshot
from raydl.core.columns import Columns, Row
from raydl.core.failure import Failure
from raydl.data import hugging_face, origins
from raydl.data.origins import Origin
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, ArgumentTypeError, SampleError, describe
from raydl.order.lane_layout import default_lanes
from raydl.sources.base import StreamSource
from raydl.sources.iterable import trials
from raydl.sources.iterable.torch_worker import ROWS_PER_BLOCK, TorchWorker, WorkerSpec
from raydl.storage import pickling
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec, divisors
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import ROW_BITS, Chunk, Rows
from raydl.streams.stages.files import with_retries

_PROBED_ROWS = 16


class Iterable(StreamSource):
    """A torch `IterableDataset` or a streaming Hugging Face dataset as a stream.

    Args:
        dataset: An object with `__iter__`.
        lanes: These take the place of a DataLoader's workers, for the whole job. By default there
            is one, or one for every four shards of a Hugging Face dataset.
        sharded: Whether the dataset divides its rows among workers, by `get_worker_info()`. If
            not, each lane runs all of it and keeps a part. By default a trial run decides.
        stateful: Whether to resume by the dataset's own `state_dict()`, which must be JSON. If
            not, the epoch is replayed. By default a trial run decides.

    Example:
        class Counting(torch.utils.data.IterableDataset):
            def __iter__(self):
                worker = torch.utils.data.get_worker_info()
                return ({"n": n} for n in range(worker.id, 1000, worker.num_workers))

        sources.Iterable(Counting(), lanes=4, sharded=True)
    """

    def __init__(
        self,
        dataset: object,
        lanes: int | None = None,
        *,
        sharded: bool | None = None,
        stateful: bool | None = None,
    ) -> None:
        kind = type(dataset).__name__
        if isinstance(dataset, abc.Iterator) and not hasattr(dataset, "__getitem__"):
            raise ArgumentTypeError(
                f"A {kind} can be read only once. Put it into the __iter__ of a torch "
                "IterableDataset."
            )
        if isinstance(dataset, str | bytes | type) or not isinstance(dataset, abc.Iterable):
            raise ArgumentTypeError(f"dataset must be an object with __iter__, not {dataset!r}.")
        lanes = arguments.optional_integer("lanes", lanes, 1)
        if sharded is not None:
            sharded = arguments.flag("sharded", sharded)
        if stateful is not None:
            stateful = arguments.flag("stateful", stateful)
        if stateful and not _has_state_methods(dataset):
            raise ArgumentTypeError(
                f"stateful=True needs state_dict() and load_state_dict(), which {kind} lacks."
            )
        _refuse_split_by_rank(dataset)
        super().__init__(IterableData(dataset, lanes, sharded, stateful))


class IterableData(ChunkStream):
    """Its cursor is a block's number and, if the dataset is stateful, its own state there."""

    traits = Traits(row_noun="row", can_be_as_returned=True)
    how_to_add_lanes = "Iterable(lanes=...) avoids it"

    def __init__(
        self, dataset: object, lanes: int | None, sharded: bool | None, stateful: bool | None
    ) -> None:
        self.stated_lanes = lanes
        self._stated_sharded = sharded
        self._stated_stateful = stateful
        self._dataset = dataset
        self._name = type(dataset).__name__
        self._fingerprint = fingerprint.of_object(dataset)

        # Each lane changes a copy of its own. Probes keep to the first pickle, so that states stay
        # valid when the user changes the dataset between passes.
        self._first_pickle = _pickle_of(dataset)
        self._latest_pickle = self._first_pickle
        self._known = Snapshot([dataset])
        self._revision = 0

        self._shards = _hugging_face_shards(dataset)
        self._content = hugging_face.describe_streaming(dataset) if self._shards else "Iterable"

        self._most_workers = lanes or 1
        if self._shards is not None:
            self._most_workers = min(self._shards, lanes or self._shards)
        self._is_sharded = self._decide_sharded()
        self._workers = self._most_workers if self._is_sharded else 1
        self.file_count = self._workers  # Each counts its own rows.
        self.is_stateful = self._decide_stateful()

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
            self._latest_pickle = _pickle_of(self._dataset)
            self._known = now
            self._revision += 1

    def revision(self) -> int:
        return self._revision

    def fingerprint(self) -> str:
        return f"Iterable({self._fingerprint}, workers={self._workers})"

    def content(self) -> str:
        return self._content

    def decisions(self) -> dict[str, bool]:
        """Whether it is stateful is recorded too, in that a cursor has the dataset's state."""
        return {"sharded": self._is_sharded} if self._most_workers > 1 else {}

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

    def error(self, index: int, failure: Failure) -> SampleError:
        return super().error(index % (1 << ROW_BITS), failure)

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        places = (divmod(row_id, 1 << ROW_BITS) for row_id in ids.tolist())
        return [Origin(origins.UNNAMED, self._worker_name(worker), row) for worker, row in places]

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        workers = {self._worker_name(worker): worker for worker in range(self._workers)}
        for origin in wanted:
            if origin.file not in workers:
                raise ArgumentError(
                    f"An origin names the file {origin.file!r}, but those of {self!r} have "
                    f"{arguments.listed(workers, 3)}."
                )
        first_ids = np.array([workers[origin.file] << ROW_BITS for origin in wanted], np.int64)
        return first_ids + origins.rows_of(wanted, 1 << ROW_BITS)

    def _worker_name(self, number: int) -> str | None:
        """It stands in for the file of an origin."""
        return f"worker {number}" if self._workers > 1 else None

    def _decide_sharded(self) -> bool:
        if self._stated_sharded is not None:
            return self._stated_sharded
        if self._shards is not None:
            return True
        if self._most_workers == 1:
            return False
        return trials.divides_among_workers(self._first_pickle, self._most_workers)

    def _decide_stateful(self) -> bool:
        if self._stated_stateful is not None:
            return self._stated_stateful
        return _has_state_methods(self._dataset) and trials.resumes_exactly(self._first_pickle)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        # The lanes of a group stand in for one worker, and take its rows in turn.
        share = lane.share(groups=divisors(len(lane.widths), self._workers)[0])
        spec = WorkerSpec(
            number=share.group,
            workers=share.groups,
            seed=lane.seed,
            epoch=lane.epoch,
            as_returned=lane.context.as_returned,
        )
        for block, cursor in self._blocks(spec, at.first or (0,), lane.context):
            first_row = cursor[0] * ROWS_PER_BLOCK
            numbers = (share.group << ROW_BITS) + first_row + np.arange(len(block))
            own = slice((share.part - first_row) % share.parts, None, share.parts)
            rows = Rows(Columns.of_rows(block[own]), numbers[own])
            yield Chunk(self._good(rows, lane), cursor)

    def _blocks(
        self, spec: WorkerSpec, cursor: Cursor, context: ReadContext
    ) -> Iterator[tuple[list[Row], Cursor]]:
        """Yields a worker's blocks from a cursor on, each with its own cursor."""
        pickled = self._first_pickle if context.is_a_trial else self._latest_pickle
        watch = None
        if self._stated_sharded and spec.number == 1 and cursor[0] == 0:
            watch = self._repeat_watch(pickled, spec, context)
        worker: TorchWorker | None = None

        def read() -> tuple[TorchWorker, list[Row]]:
            nonlocal worker
            reading = worker or self._start_worker(pickled, spec, cursor)
            worker = None  # An iterator that has raised is dead, so a retry needs a new one.
            return reading, reading.next_block()

        while True:
            worker, block = with_retries(read, repr(self), context)
            if not block:
                return
            if watch:
                watch.see(block, worker.info.asked)
            yield block, cursor
            cursor = self._cursor_of(worker, block=cursor[0] + 1)

    def _start_worker(self, pickled: bytes, spec: WorkerSpec, cursor: Cursor) -> TorchWorker:
        """Resumes as the run that made the cursor decided, unless the user forbids its state."""
        block, *saved = cursor
        if saved and self._stated_stateful is not False:
            return TorchWorker(pickled, spec, block, state=saved[0])
        return TorchWorker(pickled, spec, block)

    def _cursor_of(self, worker: TorchWorker, block: int) -> Cursor:
        if not self.is_stateful:
            return (block,)
        text = worker.state_as_json()
        if text is None and self._stated_stateful:
            raise ArgumentError(
                f"{self!r} has stateful=True, but JSON cannot keep its state_dict() as it is. Use "
                "only lists, numbers, strings and dicts with string keys, or set stateful=False."
            )
        if text is None or (len(text) > trials.LARGEST_STATE and not self._stated_stateful):
            return (block,)
        return (block, json.loads(text))

    def _repeat_watch(
        self, pickled: bytes, spec: WorkerSpec, context: ReadContext
    ) -> trials.RepeatWatch | None:
        if self._shards is not None:  # Hugging Face's own code divides the shards.
            return None

        def read_first_workers_block() -> list[Row]:
            return TorchWorker(pickled, spec._replace(number=0)).next_block()

        block = with_retries(read_first_workers_block, repr(self), context)
        return trials.RepeatWatch(repr(self), block)


def _hugging_face_shards(dataset: Any) -> int | None:
    return dataset.num_shards if hugging_face.is_streaming(dataset) else None


def _has_state_methods(dataset: object) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")


def _pickle_of(dataset: object) -> bytes:
    try:
        return pickling.dumps(dataset)
    except Exception as error:
        raise ArgumentTypeError(
            f"The dataset must be picklable to reach the readers: {describe(error)}"
        ) from error


def _refuse_split_by_rank(dataset: object) -> None:
    """The loader would divide one rank's share among the ranks again, and leave out the rest."""
    # Hugging Face's `split_dataset_by_node` keeps its arguments in `_distributed`.
    split = getattr(dataset, "_distributed", None) or dataset
    ranks = getattr(split, "world_size", None) or getattr(split, "num_replicas", None)
    if isinstance(ranks, int) and ranks > 1 and isinstance(getattr(split, "rank", None), int):
        raise ArgumentError(
            f"The {type(dataset).__name__} is one rank's share of {ranks}, but raydl divides the "
            "rows among the ranks itself. Pass the whole dataset: with a world size of 1, and "
            "without split_dataset_by_node."
        )
