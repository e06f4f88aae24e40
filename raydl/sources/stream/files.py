"""Chains the stages that make a lane of a stream of files."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raydl.core import fingerprint
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.tree import Path
from raydl.data import time_units
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentError, SampleError
from raydl.formats.base import Format
from raydl.sources.preprocess.arguments import batched_fingerprints, settings_of
from raydl.sources.preprocess.survey import Survey
from raydl.sources.stream.dealing import Dealer
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing
from raydl.streams.base import LaneSpec, Share, StreamData
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import ROW_BITS, Chunk, OnScan, Rows, drawn_once, ignore_scan
from raydl.streams.stages.base import Stage
from raydl.streams.stages.files import (
    FileBlocks,
    FileCursor,
    FilePass,
    FileRows,
    Files,
    as_block,
    row_error,
)
from raydl.streams.stages.functions import (
    ColumnsFunction,
    Function,
    lack_sample_rates,
    user_objects_of,
)
from raydl.streams.stages.pieces import Head, Pieces
from raydl.streams.stages.preprocess import Preprocess, sections_of
from raydl.streams.stages.shuffle import Shuffle

_PROBED_ROWS = 256


class FileStream(StreamData):
    how_to_add_lanes = "More files, or Stream(lanes=...), avoid it"

    def __init__(
        self,
        format: Format,
        functions: tuple[Function, ...],
        *,
        shuffle_buffer: int,
        repeat: bool,
        overlap: bool,
        lanes: int | None,
    ) -> None:
        self.format = format
        self.repeat = repeat
        self.shuffles = shuffle_buffer > 0
        self.stated_lanes = lanes
        self.file_count = len(self.files)
        self._functions = functions
        self._shuffle_buffer = shuffle_buffer
        self._overlap = overlap
        self._dealer = Dealer(self.files.sizes, shuffles=self.shuffles or repeat, overlap=overlap)
        self._survey = self._surveyed()
        self.traits = self._survey.traits(format.traits, functions)

    def __repr__(self) -> str:
        return f"Stream({self.files}, shuffle_buffer={self._shuffle_buffer}, repeat={self.repeat})"

    @property
    def files(self) -> Listing:
        return self.format.files

    def default_lanes(self, batch_size: int) -> int:
        return self._dealer.default_lanes(batch_size)

    def check_lanes(self, lanes: int) -> None:
        if self.repeat and not self._overlap and lanes > len(self.files):
            raise ArgumentError(
                f"{len(self.files)} files leave some of {lanes} lanes with nothing to repeat. Use "
                "fewer lanes, or overlap=True."
            )

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, len(FileCursor()) + len(sections_of(self._functions)))

    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        share = self._share_of(lane)
        plan_pass = partial(self._plan_pass, lane, share)
        files: Stage[FileRows] = Files(self.format, plan_pass, lane.context, repeat=self.repeat)
        if lane.is_nested:
            files = Pieces(files, share.part, share.parts)
        rows = self._preprocess(files, lane.context, lane.on_scan)
        rows = replace(rows, narrow=lane.narrow, sharers=share.parts)

        buffer = self._shuffle_buffer if lane.shuffles else 0
        seed = key("lane", lane.seed, lane.epoch, lane.number) if buffer else None
        chunks = Shuffle(rows, lane.window_size(buffer), seed, lane.bytes_a_chunk).open(at)
        return map(_with_drawn, chunks) if lane.is_mixed else chunks

    def scan(
        self,
        context: ReadContext,
        on_scan: OnScan = ignore_scan,
        files: Sequence[int] | None = None,
    ) -> Iterator[Rows]:
        """Yields the good rows of the given files, or of all, in their stored order."""
        rows = self._preprocess(self._in_order(context, files), context, on_scan)
        return (chunk.rows for chunk in rows.open(()))

    def fingerprint(self) -> str:
        settings = {
            "shuffle_buffer": self._shuffle_buffer,
            "repeat": self.repeat,
            "overlap": self._overlap,
            **settings_of(self._functions, getattr(self.format, "parse", None)),
        }
        return f"{fingerprint.of_call('Stream', settings)} of {self.files.fingerprint()}"

    def content(self) -> str:
        return f"{type(self.format).__name__}({self.format.options.describe()})"

    def lacks_sample_rates(self) -> bool:
        return lack_sample_rates(self._functions)

    def user_objects(self) -> list[object]:
        return user_objects_of(self._functions)

    def imports_torch(self) -> bool:
        """Plain functions seldom need it, and it would double the memory of their readers."""
        has_transforms = any(isinstance(each, ColumnsFunction) for each in self._functions)
        return has_transforms or self.format.runs_user_code

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        if not (self._functions or self.format.runs_user_code):
            return None
        head = Head(self._in_order(context), _PROBED_ROWS)
        found = batched_fingerprints(self._functions)
        for rows, _ in self._preprocess(head, context, ignore_scan).open(()):
            found += [rows.ids, *rows.columns.rows()]
        return found

    def time_units(self) -> dict[Path, TimeUnit]:
        stored = time_units.of_columns(self.format.arrow_types())
        is_certain = not self._functions
        return {path: unit._replace(is_certain=is_certain) for path, unit in stored.items()}

    def example_rows(self) -> list[Row]:
        return [*super().example_rows(), *self.traits.varied_rows]

    def listings(self) -> list[Listing]:
        return [self.files]

    def file_of(self, index: int) -> str:
        return str(self.files[index >> ROW_BITS])

    def error(self, index: int, failure: Failure) -> SampleError:
        return row_error(self.format, index, failure)

    def _surveyed(self) -> Survey:
        examples = [
            as_block(FileRows(parsed, file, pass_key=0, cursor=FileCursor()), self.format)
            for file, parsed in self.format.survey()
        ]
        has_all_columns = self.format.options.columns is None
        stored_names = list(self.format.stored_names) if has_all_columns else []
        return Survey.of(examples, self._functions, stored_names)

    def _share_of(self, lane: LaneSpec) -> Share:
        lanes = len(lane.widths)
        if not lane.is_nested:
            return lane.share(groups=lanes)
        # All the lanes of a reader ask the same, here and in `_plan_pass`.
        groups = partial(self._dealer.groups, lanes)
        return lane.share(lane.context.remembered((self._dealer, lanes), groups))

    def _plan_pass(self, lane: LaneSpec, share: Share, number: int) -> FilePass:
        group_widths = tuple(np.reshape(lane.widths, (share.groups, -1)).sum(axis=1).tolist())
        seed = key("deal", lane.seed, lane.epoch, number)
        deal = partial(self._dealer.deal, group_widths, seed)
        files = lane.context.remembered((self._dealer, group_widths, seed), deal)[share.group]
        # Lanes that overlap read the same rows, which should not get the same random values.
        own = lane.number if self._overlap else ""
        return FilePass(files, key("rows", lane.seed, lane.epoch, number, own))

    def _in_order(self, context: ReadContext, files: Sequence[int] | None = None) -> Files:
        """Returns one pass over the given files, or over all of them."""
        chosen = range(len(self.files)) if files is None else files
        return Files(self.format, lambda _: FilePass(chosen, key=0), context)

    def _preprocess(
        self, files: Stage[FileRows], context: ReadContext, on_scan: OnScan
    ) -> Preprocess:
        names = self._survey.field_names
        return Preprocess(
            blocks=FileBlocks(files, self.format),
            functions=self._functions,
            context=context,
            name=f"the stream of {self.files}",
            error=self.error,
            on_scan=on_scan,
            field_names=names if names or self.format.stored_names else None,
            spares_torch=not self.imports_torch(),
        )


def _with_drawn(chunk: Chunk[LaneCursor]) -> Chunk[LaneCursor]:
    rows, cursor = chunk
    pass_number = cursor.first[0] if cursor.first else 0
    return Chunk(rows._replace(drawn=drawn_once(len(rows.ids), pass_number)), cursor)
