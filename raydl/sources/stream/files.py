"""A stream of files: how many lanes it has, and which files each lane reads."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from raydl.core import fingerprint
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.randomness import derive, key
from raydl.core.tree import Path
from raydl.data import time_units
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentError, SampleError
from raydl.formats.base import Format
from raydl.order.lane_layout import default_lanes
from raydl.sources.stream.surveyed import Surveyed
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing
from raydl.streams.base import Cursor, LaneSpec, StreamData, check_counts, divisors
from raydl.streams.stages.base import Chunk, LaneCursor, RowCursor, Rows
from raydl.streams.stages.files import ROW_BITS, Files, row_error
from raydl.streams.stages.pieces import Head, Pieces
from raydl.streams.stages.preprocess import Function, OnScan, Preprocess, batched, unwrapped
from raydl.streams.stages.shuffle import Shuffle

_MOST_IMBALANCE = 1.25  # Of the bytes of the fullest group of lanes, over those of an average one.
_PROBED_ROWS = 256


@dataclass(repr=False, eq=False)
class FileStream(StreamData):
    format: Format
    functions: tuple[Function, ...]
    shuffle_buffer: int
    repeat: bool = field()
    overlap: bool
    stated_lanes: int | None = field()

    def __post_init__(self) -> None:
        self.file_count = len(self.files)
        self.shuffles = self.shuffle_buffer > 0
        self.how_to_add_lanes = "More files, or Stream(lanes=...), avoid it"
        self._surveyed = Surveyed.of(self.format, self.functions)
        self.traits = replace(
            self.format.traits,
            varied_rows=tuple(self._surveyed.varied_rows),
            integer_fields=tuple(self._surveyed.integers),
        )
        if self.functions:
            # They may reconcile types. To see which fields they give, the driver would run them.
            self.traits = replace(self.traits, conflict=None, fields_may_differ=False)

    def __repr__(self) -> str:
        return f"Stream({self.files}, shuffle_buffer={self.shuffle_buffer}, repeat={self.repeat})"

    @property
    def files(self) -> Listing:
        return self.format.files

    def default_lanes(self, batch_size: int) -> int:
        sizes = self.files.sizes
        lanes = default_lanes(batch_size, 256 if self.overlap else len(sizes))
        while not self.overlap and sizes.max() * lanes > max(sizes.sum(), 1):
            lanes //= 2
        return lanes

    def settle(self, lanes: int) -> None:
        if self.repeat and not self.overlap and lanes > len(self.files):
            raise ArgumentError(
                f"{len(self.files)} files leave some of {lanes} lanes with nothing to repeat. Use "
                "fewer lanes, or overlap=True."
            )

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, len(RowCursor()))

    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        seed, epoch, context, count = lane.seed, lane.epoch, lane.context, len(lane.widths)
        remembered = partial(self._remembered, context)
        share = lane.share(remembered(self._groups, count) if lane.is_nested else count)
        widths = tuple(np.reshape(lane.widths, (share.groups, -1)).sum(axis=1).tolist())

        def pass_of(number: int) -> tuple[Sequence[int], int]:
            run = key("rows", seed, epoch, number, lane.number if self.overlap else "")
            assigned = remembered(self._assign_files, widths, key("deal", seed, epoch, number))
            return assigned[share.group], run

        files = Files(self.format, pass_of, self.repeat, context)
        blocks = Pieces(files, share.part, share.parts) if lane.is_nested else files
        given = (self.format, self.functions, context, lane.on_scan, lane.narrow, share.parts)
        buffer = self.shuffle_buffer if lane.shuffles else 0
        size = max(buffer // sum(lane.widths), 1) * lane.widths[lane.number]
        run = key("lane", seed, epoch, lane.number) if buffer else None
        kept = Preprocess(blocks, *given, names=self._surveyed.names)
        chunks = Shuffle(kept, size, run).open(at)
        return map(_with_pass, chunks) if lane.is_mixed else chunks

    def _remembered(self, context: ReadContext, method: Any, *given: object) -> Any:
        """All the lanes of a reader ask the same."""
        return context.remembered((method, *given), partial(method, *given))

    def _groups(self, lanes: int) -> int:
        """As many as the files divide evenly among. The lanes of a group divide its rows."""
        if self.overlap or lanes <= self.default_lanes(lanes):
            return lanes
        sizes = self.files.sizes

        def is_even(groups: int) -> bool:
            fullest = max(sizes[own].sum() for own in self._assign_files([1] * groups, 0))
            return bool(fullest * groups <= _MOST_IMBALANCE * sizes.sum())

        return next(filter(is_even, divisors(lanes, len(sizes))))

    def _assign_files(self, widths: Sequence[int], run: int) -> list[list[int]]:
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

    def user_objects(self) -> list[object]:
        return unwrapped(self.functions)

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        if not (self.functions or self.format.runs_user_code):
            return None
        head = Head(self._in_order(context), _PROBED_ROWS)
        kept = Preprocess(head, self.format, self.functions, context, on_scan=lambda *_: None)
        # `fingerprint()`, whose text states hold, has only those of row functions.
        found: list[object] = [
            str(getattr(function.fn, "fingerprint", ""))
            for function in self.functions
            if isinstance(function, batched)
        ]
        for rows, _ in kept.open(RowCursor()):
            found += [rows.ids, *rows.columns.rows()]
        return found

    def time_units(self) -> dict[Path, TimeUnit]:
        stored = time_units.of_columns(self.format.arrow_types())
        return {path: unit._replace(is_certain=not self.functions) for path, unit in stored.items()}

    def example_rows(self) -> list[Row]:
        return [*super().example_rows(), *self.traits.varied_rows]

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_of(self, index: int) -> str:
        return str(self.files[index >> ROW_BITS])

    def error(self, index: int, failure: Failure) -> SampleError:
        return row_error(self.format, index, failure)

    def scan(
        self,
        context: ReadContext,
        on_scan: OnScan = lambda *_: None,
        files: Sequence[int] | None = None,
    ) -> Iterator[Rows]:
        """In the order of the files."""
        blocks = self._in_order(context, files)
        names = self._surveyed.names
        kept = Preprocess(blocks, self.format, self.functions, context, on_scan, names=names)
        return (chunk.rows for chunk in kept.open(RowCursor()))

    def _in_order(self, context: ReadContext, files: Sequence[int] | None = None) -> Files:
        """One pass over the given files, or over all of them."""
        chosen = range(len(self.files)) if files is None else files
        return Files(self.format, lambda _: (chosen, 0), False, context)


def _with_pass(chunk: Chunk[LaneCursor]) -> Chunk[LaneCursor]:
    rows, windows = chunk
    drawn = np.ones((len(rows.ids), 1, 2), np.int32)
    drawn[:, 0, 1] += RowCursor(*windows.first or ()).pass_number
    return Chunk(rows._replace(drawn=drawn), windows)
