"""Makes a stream of a Ray Data pipeline. Its readers fetch the rows from one `PipelineRunner`."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from raydl.data import arrow
from raydl.data.traits import Traits
from raydl.errors import DataError, RaydlError
from raydl.sources.ray_dataset.runner import NoTable, PipelineRunner, tables_of
from raydl.storage.context import ReadContext
from raydl.streams.base import ChunkStream, LaneSpec
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.lineage import UNUSED, Lineage
from raydl.streams.rows import Chunk, OnScan, Rows, ignore_scan

if TYPE_CHECKING:
    from ray.data import Dataset

_MOST_DEATHS_IN_A_ROW = 5
_ROWS_PER_CHUNK = 8192
_FIRST_ROWS_KEPT = 64
_NULLS = arrow.Nulls(as_gaps=True)


@dataclass
class _Held:
    """What a reader holds on to between epochs."""

    # The handle keeps the actor alive for an epoch that other ranks have yet to finish.
    runner: Any = None
    # These give a filler, which could otherwise be found only by running the pipeline again.
    first_rows: pa.Table | None = None


class RayPipelineData(ChunkStream):
    """Its cursor is a row of the pipeline's output, so Ray's blocks may differ from run to run.

    The cursor also holds a mark of the epoch's first row, which shows if a rerun has another order.
    """

    traits = Traits(row_noun="row")
    cursor_format = 3

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._actor_name = f"raydl-pipeline-{uuid.uuid4().hex}"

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
        has_mark = len(cursor) > 1  # The cursors in states of format 2 have none.
        check_counts(cursor, 2 if has_mark else 1)

    def scan(
        self, context: ReadContext, on_scan: OnScan = ignore_scan, *, lineage: Lineage = UNUSED
    ) -> Iterator[Rows]:
        """Yields the first rows. It runs in this process, since a look is not worth an actor."""
        kept = self._held(context).first_rows
        tables = tables_of(self._dataset.limit(_ROWS_PER_CHUNK)) if kept is None else [kept]
        start = 0
        for table in tables:
            yield Rows(arrow.to_columns(table, _NULLS), start + np.arange(table.num_rows))
            start += table.num_rows

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        lanes = len(lane.widths)
        row, *saved_mark = at.first or (0,)
        expected_mark = saved_mark[0] if saved_mark else None
        for table, mark in self._tables(lane, row):
            if expected_mark not in (None, mark):
                raise DataError(
                    "The Ray dataset had to run again, and began with another row, so rows would "
                    "be repeated and others lost. Give every shuffle in it a seed. If the dataset "
                    "has changed on purpose, start a new epoch."
                )
            expected_mark = mark
            own = np.arange((lane.number - row) % lanes, table.num_rows, lanes)  # Lanes take turns.
            own_table = table if lanes == 1 else table.take(own)
            rows = Rows(arrow.to_columns(own_table, _NULLS), row + own)
            yield Chunk(self._good(rows, lane), (row, mark))
            row += table.num_rows

    def _tables(self, lane: LaneSpec, row: int) -> Iterator[tuple[pa.Table, int]]:
        """Yields the pipeline's output from a row on, with the mark of the execution it is from."""
        import ray
        from ray.exceptions import ObjectLostError, RayActorError, RayTaskError

        held = self._held(lane.context)
        attempt = 0
        deaths = 0
        while True:
            if held.runner is None:
                held.runner = self._find_or_start_runner()
            execution_name = (lane.seed, lane.epoch, attempt)
            try:
                found = ray.get(held.runner.table_at.remote(execution_name, row))
                if found is NoTable.PAST_THE_END:
                    return
                if found is NoTable.NO_LONGER_KEPT:
                    attempt += 1  # This rank has fallen behind, and needs an execution of its own.
                    continue
                table = ray.get(found.table)
            except RayTaskError as error:
                raise RaydlError(f"The Ray dataset failed: {error}") from error
            except (RayActorError, ObjectLostError) as error:
                deaths += 1
                if deaths == _MOST_DEATHS_IN_A_ROW:
                    raise RaydlError(
                        f"The actor that runs the Ray dataset keeps dying. {error}"
                    ) from None
                ray.kill(held.runner)  # Or its name stays taken.
                held.runner = None
                continue

            deaths = 0
            if found.first_row == 0:  # A slice would keep the whole table in memory.
                held.first_rows = table.take(np.arange(min(len(table), _FIRST_ROWS_KEPT)))
            for offset in range(row - found.first_row, table.num_rows, _ROWS_PER_CHUNK):
                yield table.slice(offset, _ROWS_PER_CHUNK), found.mark
            row = found.first_row + table.num_rows

    def _held(self, context: ReadContext) -> _Held:
        return context.remembered(self._actor_name, _Held)

    def _find_or_start_runner(self) -> Any:
        options = _runner_class().options(name=self._actor_name, get_if_exists=True, num_cpus=0)
        return options.remote([self._dataset])


@cache
def _runner_class() -> Any:
    import ray

    return ray.remote(PipelineRunner)
