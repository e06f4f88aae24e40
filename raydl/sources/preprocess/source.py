"""A lane of `Preprocess` is the same lane of its source, after the functions and a shuffle."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

import numpy as np

from raydl.core import arguments, epoch_calls, fingerprint
from raydl.core.columns import Row
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.tree import Path
from raydl.data.base import Data
from raydl.data.time_units import TimeUnit
from raydl.errors import ArgumentError, SampleError, StateMismatchError
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource, common_classes
from raydl.sources.preprocess.arguments import (
    FunctionsArgument,
    as_functions,
    as_shuffle_buffer,
    batched_fingerprints,
    settings_of,
)
from raydl.sources.preprocess.survey import Survey
from raydl.storage.context import ReadContext
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.mixing import ONLY_PACK_AROUND_A_REMIX, Mixer, Start
from raydl.streams.rows import COUNT, Chunk
from raydl.streams.stages import preprocess
from raydl.streams.stages.base import Block
from raydl.streams.stages.functions import Function, lack_sample_rates, user_objects_of
from raydl.streams.stages.shuffle import Shuffle
from raydl.streams.stages.stream_blocks import StreamBlocks

_PROBED_ROWS = 16


class Preprocess(StreamSource):
    """A stream of what some functions make of another source's rows.

    It gives the same batches on any number of workers and resumes exactly, provided that the
    functions keep nothing from one call to the next. Their random generators are seeded.

    Args:
        source: Any source. An indexed one is shuffled anew for each epoch.
        functions: They run in order. Each is a transform, a `batched` function, or a function of
            one row that returns a row, returns `None` to drop it, or yields any number of rows.
        shuffle_buffer: How many of the resulting rows are shuffled together, over all lanes. With
            0, the rows that are made of one row stay next to each other.
        lanes: How many lanes share the batch, and so how many readers can share the work. By
            default there are as many as the source has.

    Example:
        def halves(row):
            yield {"half": row["features"][:2]}
            yield {"half": row["features"][2:]}

        sources.Preprocess(clicks, [halves], shuffle_buffer=10_000)
    """

    def __init__(
        self,
        source: object,
        functions: FunctionsArgument,
        shuffle_buffer: int = 0,
        *,
        lanes: int | None = None,
    ) -> None:
        inner = adapted(source)
        if (classes := common_classes([inner])) is not None:
            self.classes = classes
        data = PreprocessData(
            as_stream(inner),
            as_functions(functions, "functions"),
            as_shuffle_buffer(shuffle_buffer),
            arguments.optional_integer("lanes", lanes, 1),
        )
        super().__init__(data)


class PreprocessData(StreamData):
    def __init__(
        self,
        source: StreamData,
        functions: tuple[Function, ...],
        shuffle_buffer: int,
        lanes: int | None,
    ) -> None:
        if lanes and source.stated_lanes not in (None, lanes):
            raise ArgumentError(
                f"lanes is {lanes}, but {source!r} was given {source.stated_lanes}. State it once."
            )
        self._source = source
        self._functions = functions
        self._shuffle_buffer = shuffle_buffer
        self._lanes = lanes
        self._depth = _depth_of(source)
        self.repeat = source.repeat
        self.shuffles = source.shuffles or shuffle_buffer > 0
        self.stated_lanes = lanes or source.stated_lanes
        self.file_count = source.file_count
        self.mixed = source.mixed
        self.how_to_add_lanes = source.how_to_add_lanes or "Preprocess(lanes=...) avoids it"
        source.unify_types()
        self._survey = Survey.of(self._varied_blocks(), functions)
        self.traits = self._survey.traits(source.traits, functions)

    def __repr__(self) -> str:
        return f"Preprocess({self._source!r}, shuffle_buffer={self._shuffle_buffer})"

    def inner_sources(self) -> list[StreamData]:
        return [self._source]

    def fingerprint(self) -> str:
        settings = {"shuffle_buffer": self._shuffle_buffer, "lanes": self._lanes}
        own = fingerprint.of_call("Preprocess", settings | settings_of(self._functions))
        return f"{own} of {self._source.fingerprint()}"

    def lacks_sample_rates(self) -> bool:
        return lack_sample_rates(self._functions)

    def user_objects(self) -> list[object]:
        return [*self._source.user_objects(), *user_objects_of(self._functions)]

    def imports_torch(self) -> bool:
        return True

    def time_units(self) -> dict[Path, TimeUnit]:
        stored = self._source.time_units()
        return {path: unit._replace(is_certain=False) for path, unit in stored.items()}

    def example_rows(self) -> list[Row]:
        return [*super().example_rows(), *self.traits.varied_rows]

    def named_streams(self) -> list[tuple[str, StreamData]]:
        return [*self._source.named_streams(), (f"preprocess{self._depth}", self)]

    def probed_rows(self, context: ReadContext) -> list[object] | None:
        if epoch_calls.receivers(self.user_objects()):  # Its rows may vary by epoch.
            return None
        first = self.first_rows()
        rows = [] if first is None else first[:_PROBED_ROWS].rows()
        return [*batched_fingerprints(self._functions), *rows]

    def error(self, index: int, failure: Failure) -> SampleError:
        """Names the source's row that this one was made of."""
        return self._source.error(index, failure)

    def default_lanes(self, batch_size: int) -> int:
        return self._source.default_lanes(batch_size)

    def indexed_size(self) -> int | None:
        return self._source.indexed_size()

    def mix_within(self) -> Mixer | None:
        return self._source.mix_within()

    def cursor_around(self, start: Start) -> Cursor:
        position = [start.row, start.row, *self._source.cursor_around(start)]
        rows_to_skip = [0] * len(preprocess.sections_of(self._functions))
        return 0, position, *rows_to_skip

    def delivered_of_mix(self, window: LaneCursor, row: int) -> NoReturn:
        raise StateMismatchError(ONLY_PACK_AROUND_A_REMIX)

    def check_lanes(self, lanes: int) -> None:
        if not self._lanes:
            self._source.check_lanes(lanes)

    def check_cursor(self, cursor: Cursor) -> None:
        length = StreamBlocks.CURSOR_LENGTH
        StreamBlocks.check_cursor(self._source, cursor[:length])
        check_counts(cursor[length:], len(preprocess.sections_of(self._functions)))

    def open(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[LaneCursor]]:
        seed = key("Preprocess", self._depth, lane.seed, lane.epoch, lane.number)
        inner = replace(lane, is_nested=True) if self._lanes else lane
        rows = preprocess.Preprocess(
            blocks=StreamBlocks(self._source, inner, seed),
            functions=self._functions,
            context=lane.context,
            name=repr(self),
            error=self.error,
            on_scan=lane.on_scan,
            counts_rows=False,  # The source has counted them.
            field_names=self._survey.field_names or None,
            narrow=lane.narrow,
            lineage=self.lineage_of_rows(lane.lineage),
            sharers=lane.most_sharers + 1,  # A block of a tiny source may span many passes.
        )
        buffer = self._shuffle_buffer if lane.shuffles else 0
        shuffle_seed = key(seed, "shuffle") if buffer else None
        chunks = Shuffle(rows, lane.window_size(buffer), shuffle_seed, lane.bytes_a_chunk).open(at)
        return chunks if self.mixed else map(_each_row_counted, chunks)

    def _varied_blocks(self) -> list[Block]:
        rows = list(self._source.traits.varied_rows)
        ids = np.zeros(len(rows), np.int64)
        return [Block(rows, ids, cursor=(0,), key=0, read_from=repr(self), pass_number=0)]


def _depth_of(data: Data) -> int:
    """Counts the `Preprocess` streams within each other, which must not share their seeds."""
    inner = itertools.chain([0], map(_depth_of, data.inner_sources()))
    return max(inner) + isinstance(data, PreprocessData)


def _each_row_counted(chunk: Chunk[LaneCursor]) -> Chunk[LaneCursor]:
    """As one source of a mix, the stream counts its own rows, not those that it has used up."""
    if chunk.rows.drawn is None:
        return chunk
    drawn = chunk.rows.drawn.copy()
    drawn[..., COUNT] = 1
    return Chunk(chunk.rows._replace(drawn=drawn), chunk.cursor)
