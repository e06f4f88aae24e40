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
from raydl.data import origins, time_units
from raydl.data.origins import Origin
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentError, SampleError
from raydl.formats.base import BY_OFFSET, Format, Stretch
from raydl.order.lane_layout import USUAL_LANES
from raydl.sources.preprocess.arguments import batched_fingerprints, settings_of
from raydl.sources.preprocess.survey import Survey
from raydl.sources.stream.dealing import Dealer
from raydl.sources.stream.layout import SMALL_SOURCE_BYTES, Layout
from raydl.sources.stream.passes import layout_for, plan_pass
from raydl.storage.context import ReadContext
from raydl.storage.listing import Listing
from raydl.streams.base import HELD_BYTES_OVER_ALL_LANES, LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.lineage import UNUSED, Lineage
from raydl.streams.rows import ROW_BITS, Chunk, OnScan, Rows, drawn_once, ignore_scan
from raydl.streams.stages.base import Stage
from raydl.streams.stages.files import (
    FileBlocks,
    FileCursor,
    FilePass,
    FileRows,
    Files,
    Portion,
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
# These decide the default lanes, so they never change.
_FEWEST_BYTES_A_LANE = 64 << 10
_LANES_OF_ANY_SIZE = 8  # As many ranks that shared one lane would each hold as much.
_MOST_SHARERS = 16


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
        self._whole_files = Layout.of_files(self._dealer, format.grains())
        self._survey = self._surveyed()
        self.traits = self._survey.traits(format.traits, functions)

    def __repr__(self) -> str:
        return f"Stream({self.files}, shuffle_buffer={self._shuffle_buffer}, repeat={self.repeat})"

    @property
    def files(self) -> Listing:
        return self.format.files

    def default_lanes(self, batch_size: int) -> int:
        return self._dealer.default_lanes(batch_size)

    def gains_from(self, lanes: int, is_processed: bool = False) -> bool:
        is_cheap = self.format.has_only_numbers() and not (is_processed or self._functions)
        if self._overlap or not self._fits_in_memory(lanes) or (is_cheap and lanes > USUAL_LANES):
            return False
        if lanes > USUAL_LANES and self._dealer.fits(lanes):
            return True
        # A stream that does not shuffle keeps the order of each file.
        least = max(lanes * _FEWEST_BYTES_A_LANE, SMALL_SOURCE_BYTES)
        if not self.shuffles or self._whole_files.total_bytes < least:
            return False
        return self._whole_files.for_lanes(lanes).dealer.fits(lanes)

    def bears(self, lanes: int) -> bool:
        if self._whole_files.total_bytes < SMALL_SOURCE_BYTES:
            return True
        groups = self._whole_files.for_lanes(lanes).dealer.groups(lanes)
        return self._fits_in_memory(lanes) and lanes <= groups * _MOST_SHARERS

    def check_lanes(self, lanes: int) -> None:
        if not self.repeat or self._overlap or lanes <= len(self.files):
            return
        if lanes > len(self._whole_files.for_lanes(lanes).dealer.sizes):
            raise ArgumentError(
                f"{len(self.files)} files leave some of {lanes} lanes with nothing to repeat. Use "
                "fewer lanes, or overlap=True."
            )

    def dealt_stream(self) -> StreamData:
        return self

    def appendable_files(self) -> Listing:
        return self.files

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor, len(FileCursor()) + len(sections_of(self._functions)))

    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        plan = partial(plan_pass, self._whole_files, lane)
        files: Stage[FileRows]
        files = Files(self.format, plan, lane.context, repeat=self.repeat, past=lane.past)
        if lane.is_nested:
            files = Pieces(files, lane.thinning)
        rows = self._preprocess(files, lane.context, lane.on_scan)
        rows = replace(rows, narrow=lane.narrow, sharers=self._sharers(lane), lineage=lane.lineage)

        buffer = self._shuffle_buffer if lane.shuffles else 0
        seed = key("lane", lane.seed, lane.epoch, lane.number) if buffer else None
        chunks = Shuffle(rows, lane.window_size(buffer), seed, lane.bytes_a_chunk).open(at)
        if lane.past.reach:
            chunks = map(partial(_with_pass_noted, lane), chunks)
        return map(_with_drawn, chunks) if lane.is_mixed else chunks

    def scan(
        self,
        context: ReadContext,
        on_scan: OnScan = ignore_scan,
        files: Sequence[int] | None = None,
        *,
        lineage: Lineage = UNUSED,
    ) -> Iterator[Rows]:
        """Yields the good rows of the given files, or of all, in their stored order."""
        rows = self._preprocess(self._in_order(context, files), context, on_scan)
        return (chunk.rows for chunk in replace(rows, lineage=lineage).open(()))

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

    def origins_of(self, ids: np.ndarray) -> list[Origin]:
        files, given = np.divmod(ids, 1 << ROW_BITS)
        numbers = np.array(list(map(self.format.true_number, files.tolist(), given.tolist())), int)
        return origins.in_files(self.files, files, rows=numbers - self._first_number)

    def ids_of(self, wanted: Sequence[Origin]) -> np.ndarray:
        files = origins.files_named(self.files, wanted)
        numbers = origins.rows_of(wanted, BY_OFFSET - 1) + self._first_number
        ids = [
            (file << ROW_BITS) + given
            for file, number in sorted(zip(files.tolist(), numbers.tolist(), strict=True))
            for given in self.format.given_numbers(file, number)
        ]
        return np.array(ids, np.int64)

    @property
    def _first_number(self) -> int:
        """Messages count lines from 1."""
        return int(self.format.traits.row_noun == "line")

    def _surveyed(self) -> Survey:
        examples = [
            as_block(
                FileRows(parsed, Stretch(file, file), 0, FileCursor()),
                self.format,
            )
            for file, parsed in self.format.survey()
        ]
        has_all_columns = self.format.options.columns is None
        stored_names = list(self.format.stored_names) if has_all_columns else []
        return Survey.of(examples, self._functions, stored_names)

    def _sharers(self, lane: LaneSpec) -> int:
        """A stretch that lies within one long line has no row, like a share of a tiny file."""
        layout, groups = layout_for(self._whole_files, lane.root, lane.past.era_of(0))
        if lane.past.forks or not layout.are_whole.all():
            return lane.most_sharers
        return len(lane.widths) // groups

    def _fits_in_memory(self, lanes: int) -> bool:
        held = lanes * self.format.held_bytes()
        return lanes <= _LANES_OF_ANY_SIZE or held <= HELD_BYTES_OVER_ALL_LANES

    def _in_order(self, context: ReadContext, files: Sequence[int] | None = None) -> Files:
        """Returns one pass over the given files, or over all of them."""
        chosen = range(len(self.files)) if files is None else files
        plan = FilePass([Portion(Stretch(file, file)) for file in chosen], key=0)
        return Files(self.format, lambda _: plan, context)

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


def _with_pass_noted(lane: LaneSpec, chunk: Chunk[LaneCursor]) -> Chunk[LaneCursor]:
    if chunk.cursor.first:
        lane.past.note_handed_on(chunk.cursor.first[0])
    return chunk


def _with_drawn(chunk: Chunk[LaneCursor]) -> Chunk[LaneCursor]:
    rows, cursor = chunk
    pass_number = cursor.first[0] if cursor.first else 0
    return Chunk(rows._replace(drawn=drawn_once(len(rows.ids), pass_number)), cursor)
