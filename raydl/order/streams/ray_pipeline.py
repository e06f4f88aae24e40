"""A Ray Data pipeline as a stream. One actor runs it for all readers, and keeps recent blocks."""

import uuid
from collections import deque
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from raydl.errors import RaydlError
from raydl.formats import arrow
from raydl.order.stages.base import Chunk, Rows, Windows
from raydl.order.stages.preprocess import OnScan
from raydl.order.streams.base import ChunkStream, Cursor, LaneSpec, check_counts
from raydl.storage.context import ReadContext

_RUNS_KEPT = 3
_STORE_SHARE_A_RUN = 0.1
_FEWEST_BLOCKS_KEPT = 3
_MOST_DEATHS_IN_A_ROW = 5
_ROWS_A_CHUNK = 8192
_NULLS = arrow.Nulls(as_gaps=True)


class RayPipelineData(ChunkStream):
    """Its cursor is a row of the pipeline's output, so blocks may differ from run to run."""

    unit = "row"

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._name = f"raydl-pipeline-{uuid.uuid4().hex}"

    def __repr__(self) -> str:
        return "RayDataset(materialize=False)"

    def fingerprint(self) -> str:
        return repr(self)

    def content(self) -> str:
        return "RayDataset"

    def default_lanes(self, batch_size: int) -> int:
        return 1

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, 1)

    def scan(self, context: ReadContext, on_scan: OnScan = lambda *_: None) -> Iterator[Rows]:
        """In this process, since a look at the first rows is not worth an actor."""
        start, seen = 0, self._first_rows(context)
        for table in seen or _blocks(self._dataset.limit(_ROWS_A_CHUNK)):
            yield Rows(arrow.to_columns(table, _NULLS), start + np.arange(table.num_rows))
            start += table.num_rows

    def _chunks(self, lane: LaneSpec, at: Windows) -> Iterator[Chunk[Cursor]]:
        lanes, (row,) = len(lane.widths), at.first or (0,)
        for table in self._tables(lane, row):
            own = np.arange((lane.number - row) % lanes, table.num_rows, lanes)
            samples = arrow.to_columns(table if lanes == 1 else table.take(own), _NULLS)
            yield Chunk(self._good(Rows(samples, row + own), lane), (row,))
            row += table.num_rows

    def _tables(self, lane: LaneSpec, row: int) -> Iterator[pa.Table]:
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
                start, table = found[0], ray.get(found[1])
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
                yield table.slice(first, _ROWS_A_CHUNK)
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
        """The first row and the object of the block that holds `row`.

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
        self._rows = self._bytes = 0
        self._room = (
            _STORE_SHARE_A_RUN * ray.cluster_resources()["object_store_memory"] / len(ray.nodes())
        )

    def block(self, row: int) -> tuple[Any, ...] | None:
        import ray

        while self._rows <= row:
            if (table := next(self._blocks, None)) is None:
                return ()
            self._rows += table.num_rows
            if self._rows > row or self._kept:
                self._kept.append((self._rows - table.num_rows, ray.put(table), table.nbytes))
                self._bytes += table.nbytes
            while self._bytes > self._room and len(self._kept) > _FEWEST_BLOCKS_KEPT:
                self._bytes -= self._kept.popleft()[2]
        return next(((start, ref) for start, ref, _ in reversed(self._kept) if start <= row), None)


def _blocks(dataset: Any) -> Iterator[pa.Table]:
    tables = dataset.iter_batches(batch_size=None, batch_format="pyarrow")
    return (table for table in tables if table.num_rows)


@cache
def _runner_class() -> Any:
    import ray

    return ray.remote(PipelineRunner)
