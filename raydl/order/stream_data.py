"""A stream's files and settings: how many lanes it has, and which files each lane reads."""

import contextlib
import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raydl.core import fingerprint
from raydl.core.failure import Failure
from raydl.core.randomness import derive, key
from raydl.core.tree import Sample
from raydl.errors import ArgumentError, RaydlError, SampleError
from raydl.formats.blocks import Format
from raydl.formats.data import ROWS_FOR_AN_EXAMPLE, Data, typical
from raydl.order.lanes import default_lanes
from raydl.order.stages.base import RowCursor, Rows
from raydl.order.stages.files import ROW_BITS, Files, row_error
from raydl.order.stages.preprocess import Function, OnScan, Preprocess
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing
from raydl.storage.retries import RetryPolicy

_BLOCKS_FOR_AN_EXAMPLE = 4


@dataclass(repr=False, eq=False)
class StreamData(Data):
    format: Format
    functions: tuple[Function, ...]
    shuffle_buffer: int
    repeat: bool
    overlap: bool
    lanes: int | None

    def __post_init__(self) -> None:
        self.conflict = None if self.functions else self.format.conflict
        self.is_text, self.unit = self.format.is_text, self.format.unit
        # To look at what functions make of the rows, the driver would have to run them.
        self.rows_may_differ = self.format.rows_may_differ and not self.functions

    def __repr__(self) -> str:
        return f"Stream({self.files}, shuffle_buffer={self.shuffle_buffer}, repeat={self.repeat})"

    @property
    def files(self) -> Listing:
        return self.format.files

    def lane_count(self, batch_size: int) -> int:
        sizes = self.files.sizes
        lanes = self.lanes or default_lanes(batch_size, 256 if self.overlap else len(sizes))
        while not (self.lanes or self.overlap) and sizes.max() * lanes > max(sizes.sum(), 1):
            lanes //= 2
        if lanes > batch_size:
            raise ArgumentError(f"{lanes} lanes cannot share a batch of {batch_size}.")
        if self.repeat and not self.overlap and lanes > len(sizes):
            raise ArgumentError(
                f"{len(sizes)} files leave some of {lanes} lanes with nothing to repeat. Use fewer "
                "lanes, or overlap=True."
            )
        return lanes

    def assign_files(self, widths: list[int], run: int) -> list[list[int]]:
        """Each lane's files for one pass: the largest go first, each to the least loaded lane."""
        count, shuffled = len(self.files), self.shuffle_buffer or self.repeat

        def order(size: int, *name: int | str) -> np.ndarray:
            return (
                np.argsort(derive(key(run, *name), np.arange(size)))
                if shuffled
                else np.arange(size)
            )

        if self.overlap:
            return [order(count, "overlap", lane).tolist() for lane in range(len(widths))]
        sizes = self.files.sizes + 1
        # Files within a factor of two count as equal, so that they meet in new company.
        files = order(count, "deal")
        files = files[np.argsort(-np.frexp(sizes[files])[1], kind="stable")]
        loads = [(0.0, tie, lane) for tie, lane in enumerate(order(len(widths), "lanes").tolist())]
        owners = np.empty(count, np.int64)
        for file, size in zip(files.tolist(), sizes[files].tolist(), strict=True):
            load, tie, lane = loads[0]
            heapq.heapreplace(loads, (load + size / widths[lane], tie, lane))
            owners[file] = lane
        played = order(count, "play")
        return [played[owners[played] == lane].tolist() for lane in range(len(widths))]

    def fingerprint(self) -> str:
        settings: dict[str, object] = {
            "shuffle_buffer": self.shuffle_buffer,
            "repeat": self.repeat,
            "overlap": self.overlap,
        }
        marks = [
            str(f.fingerprint)  # type: ignore[union-attr]
            for f in (*self.functions, getattr(self.format, "parse", None))
            if hasattr(f, "fingerprint")
        ]
        settings |= {"preprocess": len(self.functions), "fingerprint": " ".join(marks) or None}
        return f"{fingerprint.of_call('Stream', settings)} of {self.files.fingerprint()}"

    def content(self) -> str:
        return f"{type(self.format).__name__}({self.format.options.describe()})"

    def integer_fields(self) -> Sequence[str]:
        return () if self.functions else self.format.integer_fields

    def local_paths(self) -> list[str]:
        return self.files.local_paths()

    def file_of(self, index: int) -> str:
        return str(self.files[index >> ROW_BITS])

    def error(self, index: int, failure: Failure) -> SampleError:
        return row_error(self.format, index, failure)

    def scan(
        self,
        context: ReadContext,
        files: Sequence[int] | None = None,
        on_scan: OnScan = lambda count, bad: None,
    ) -> Iterator[Rows]:
        """The rows that are kept, in the order of the files and outside any run."""
        chosen = range(len(self.files)) if files is None else files
        blocks = Files(self.format, lambda _: (chosen, 0), False, context)
        kept = Preprocess(blocks, self.format, self.functions, context, on_scan)
        return (chunk.rows for chunk in kept.open(RowCursor()))

    def example(self) -> Sample | None:
        blocks = itertools.count(1)

        def give_up_soon(count: int, bad: list[SampleError]) -> None:
            if next(blocks) > _BLOCKS_FOR_AN_EXAMPLE:
                raise RaydlError("No row near the start is kept.")

        context = ReadContext(retries=RetryPolicy(0))
        with contextlib.closing(context), contextlib.suppress(RaydlError):
            for rows in self.scan(context, on_scan=give_up_soon):
                return typical(rows.columns[:ROWS_FOR_AN_EXAMPLE].rows())
        return None
