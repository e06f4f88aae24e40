"""A Ray Data pipeline as a stream. One actor runs it for all readers, and keeps recent blocks."""

import uuid
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.core.randomness import key
from raydl.data import arrow
from raydl.data.traits import Traits
from raydl.errors import DataError, RaydlError
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import Chunk, OnScan, Rows

_RUNS_KEPT = 3
_STORE_SHARE_A_RUN = 0.1
_FEWEST_BLOCKS_KEPT = 3
_MOST_DEATHS_IN_A_ROW = 5
_ROWS_A_CHUNK = 8192
_NULLS = arrow.Nulls(as_gaps=True)


class RayPipelineData(ChunkStream):
    """Its cursor is a row of the pipeline's output, so blocks may differ from run to run.

    The cursor also holds a mark of the epoch's first row, which shows if a rerun has another order.
    """

    traits = Traits(row_noun="row")

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._name = f"raydl-pipeline-{uuid.uuid4().hex}"

    def __repr__(self) -> str:
        return "RayDataset(materialize=False)"

    def fingerprint(self) -> str:
        return repr(self)

    def content(self) -> str:
        return "RayDataset"

    def replays_to_seek(self) -> bool:
        return True

    def default_lanes(self, batch_size: int) -> int:
        return 1

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, min(max(len(cursor), 1), 2))  # The first states had no mark.

    def scan(self, context: ReadContext, on_scan: OnScan = lambda *_: None) -> Iterator[Rows]:
        """In this process, since a look at the first rows is not worth an actor."""
        start, seen = 0, self._first_rows(context)
        for table in seen or _blocks(self._dataset.limit(_ROWS_A_CHUNK)):
            yield Rows(arrow.to_columns(table, _NULLS), start + np.arange(table.num_rows))
            start += table.num_rows

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        lanes = len(lane.widths)
        row, *known_mark = at.first or (0,)
        for table, mark in self._tables(lane, row):
            if known_mark and known_mark != [mark]:
                raise DataError(
                    "The Ray dataset had to run again, and began with another row, so rows would "
                    "be repeated and others lost. Give every shuffle in it a seed. If the dataset "
                    "has changed on purpose, start a new epoch."
                )
            known_mark = [mark]
            own = np.arange((lane.number - row) % lanes, table.num_rows, lanes)
            samples = arrow.to_columns(table if lanes == 1 else table.take(own), _NULLS)
            yield Chunk(self._good(Rows(samples, row + own), lane), (row, mark))
            row += table.num_rows

    def _tables(self, lane: LaneSpec, row: int) -> Iterator[tuple[pa.Table, int]]:
        import ray
        from ray.exceptions import ObjectLostError, RayActorError, RayTaskError

        # Held by the reader, the actor outlives an epoch that other ranks have yet to finish.
        held: list[Any] = lane.context.remembered(self._name, lambda: [None])
        attempt = deaths = 0
        while True:
            held[0] = held[0] or _runner_class().options(**self._options()).remote([self._dataset])
            try:
                found = ray.get(held[0].block.remote((lane.seed, lane.epoch, attempt), row))
                if found is None:  # This rank has fallen behind, and needs a run of its own.
                    attempt += 1
                    continue
                if not found:
                    return
                start, stored, mark = found
                table = ray.get(stored)
            except RayTaskError as error:
                raise RaydlError(f"The Ray dataset failed: {error}") from error
            except (RayActorError, ObjectLostError) as error:
                if (deaths := deaths + 1) == _MOST_DEATHS_IN_A_ROW:
                    raise RaydlError(
                        f"The actor that runs the Ray dataset keeps dying. {error}"
                    ) from None
                ray.kill(held[0])  # Or its name stays taken.
                held[0] = None
                continue
            deaths = 0
            if not start:
                self._first_rows(lane.context)[:] = [table.take(np.arange(min(len(table), 64)))]
            for first in range(row - start, table.num_rows, _ROWS_A_CHUNK):
                yield table.slice(first, _ROWS_A_CHUNK), mark
            row = start + table.num_rows

    def _first_rows(self, context: ReadContext) -> list[pa.Table]:
        """Kept for a filler, or finding one would run the pipeline again."""
        return context.remembered((self._name, "first"), lambda: [[]])[0]

    def _options(self) -> dict[str, object]:
        return {"name": self._name, "get_if_exists": True, "num_cpus": 0}


class PipelineRunner:
    def __init__(self, dataset: list[Any]) -> None:
        (self._dataset,) = dataset
        self._runs: dict[object, _Run] = {}

    def block(self, name: object, row: int) -> tuple[Any, ...] | None:
        """The first row and the object of the block that holds `row`, and the run's mark.

        It is empty past the end, and `None` if that block is no longer kept.
        """
        run = self._runs.pop(name, None) or _Run(self._dataset)  # One that fails is not put back.
        found = run.block(row)
        self._runs = dict([*list(self._runs.items())[1 - _RUNS_KEPT :], (name, run)])
        return found


class _Run:
    def __init__(self, dataset: Any) -> None:
        import ray

        self._blocks = _blocks(dataset)
        self._kept: deque[tuple[int, Any, int]] = deque()  # The first row, object and bytes.
        self._rows = self._bytes = self._mark = 0
        self._room = (
            _STORE_SHARE_A_RUN * ray.cluster_resources()["object_store_memory"] / len(ray.nodes())
        )

    def block(self, row: int) -> tuple[Any, ...] | None:
        import ray

        while self._rows <= row:
            if (table := next(self._blocks, None)) is None:
                return ()
            if not self._rows:
                self._mark = _mark_of(table)
            self._rows += table.num_rows
            if self._rows > row or self._kept:
                self._kept.append((self._rows - table.num_rows, ray.put(table), table.nbytes))
                self._bytes += table.nbytes
            while self._bytes > self._room and len(self._kept) > _FEWEST_BLOCKS_KEPT:
                self._bytes -= self._kept.popleft()[2]
        for start, stored, _ in reversed(self._kept):
            if start <= row:
                return start, stored, self._mark
        return None


def _mark_of(table: pa.Table) -> int:
    """Hashes the first row's integers and strings, which no augmentation changes."""
    values = []
    for name in sorted(table.column_names):
        kind = arrow.plain_type(table[name].type)
        if pa.types.is_integer(kind) or pa.types.is_large_string(kind):
            value = str(table[name][0].as_py())
            values.append(value.rpartition("/")[2])  # Files may move to another folder.
    return key("first row", *values) >> 32


def _blocks(dataset: Any) -> Iterator[pa.Table]:
    tables = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    return (table for table in tables if table.num_rows)


@cache
def _runner_class() -> Any:
    import ray

    return ray.remote(PipelineRunner)
