"""A lane of a pack takes a window of its source's tokens at a time, and cuts it into rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from raydl.core import arguments, fingerprint, schema
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.schema import Schema
from raydl.core.tree import Path
from raydl.data.time_units import TimeUnit
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, ArgumentTypeError, SampleError
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource
from raydl.sources.pack import pieces
from raydl.sources.pack.documents import Documents, Span
from raydl.sources.pack.tokens import only_tokens
from raydl.streams.base import ChunkStream, LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor
from raydl.streams.rows import COUNT, Chunk, Rows

_LONGEST = 1 << 24
_TOKENS_AT_ONCE = 1 << 16
_BYTES_A_TOKEN = 12  # Half of what the three fields take, since each chunk has a high fixed cost.
# Whole documents are fitted within a window of rows. These decide the order, so they never change.
_WINDOW_TOKENS = 1 << 20
_FEWEST_WINDOW_ROWS = 32
_MOST_WINDOW_ROWS = 128


class Pack(StreamSource):
    """A stream of rows of `length` tokens, made of the documents of another source.

    A row has `input_ids`, `position_ids` (from 0 in each document, or piece of one) and
    `segment_ids` (from 1 in each row; 0 is padding). Other fields are dropped.

    Args:
        field: The one that holds a document's token IDs.
        eos: A token to put after each document.
        split: Whether to cut documents at the ends of rows. Otherwise only those longer than a
            row are cut, and the rest are fitted whole.
        pad: The token that fills up a row.

    Example:
        sources.Pack(sources.Table({"input_ids": [[5, 6], [7, 8, 9]]}), length=4, eos=0)
    """

    def __init__(
        self,
        source: object,
        length: int,
        field: str = "input_ids",
        eos: int | None = None,
        split: bool = True,
        pad: int = 0,
    ) -> None:
        if arguments.integer("length", length, 1) > _LONGEST:
            raise ArgumentError(f"length can be at most {_LONGEST:,}, but is {length:,}.")
        if not isinstance(field, str):
            raise ArgumentTypeError(f"field must be a name, not {field!r}.")
        eos = arguments.optional_integer("eos", eos, None)
        pad = arguments.integer("pad", pad, None)
        if not all(-(1 << 63) <= token < 1 << 63 for token in (eos or 0, pad)):
            raise ArgumentError("eos and pad must fit int64.")
        split = arguments.flag("split", split)
        documents = as_stream(adapted(source))
        super().__init__(PackData(documents, int(length), field, eos=eos, split=split, pad=pad))


class PackData(ChunkStream):
    """Its cursor is that of its `Documents` at the start of a window."""

    def __init__(
        self, source: StreamData, length: int, field: str, *, eos: int | None, split: bool, pad: int
    ) -> None:
        self._source = source
        self._length = length
        self._field = field
        self._eos = eos
        self._split = split
        self._pad = pad
        self.traits = Traits(row_noun=source.traits.row_noun)  # Its rows are new, and all alike.
        self.repeat = source.repeat
        self.shuffles = source.shuffles
        self.stated_lanes = source.stated_lanes
        self.file_count = source.file_count
        self.mixed = source.mixed
        self.how_to_add_lanes = source.how_to_add_lanes

    def __repr__(self) -> str:
        return f"Pack({self._source!r}, length={self._length})"

    def inner_sources(self) -> list[StreamData]:
        return [self._source]

    def fingerprint(self) -> str:
        settings = {
            "length": self._length,
            "field": self._field,
            "split": self._split,
            "eos": self._eos,
        }
        return f"{fingerprint.of_call('Pack', settings)} of {self._source.fingerprint()}"

    def schema(self) -> Schema:
        return dict.fromkeys(pieces.FIELDS, schema.Array("int64", (self._length,)))

    def time_units(self) -> dict[Path, TimeUnit]:
        return {}

    def named_streams(self) -> list[tuple[str, StreamData]]:
        return self._source.named_streams()

    def error(self, index: int, failure: Failure) -> SampleError:
        """Names the row's first document."""
        return self._source.error(index, failure)

    def default_lanes(self, batch_size: int) -> int:
        return self._source.default_lanes(batch_size)

    def check_cursor(self, cursor: Cursor) -> None:
        Documents.check_cursor(self._source, cursor)

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        inner = replace(lane, is_nested=True, narrow=partial(only_tokens, self._field))
        documents = Documents(self._source, inner, self._eos, at.first or ())
        rows_a_chunk = max(lane.bytes_a_chunk // _BYTES_A_TOKEN // self._length, 1)
        while cursor := documents.cursor():
            window, placed = self._next_window(documents, cursor, lane)
            for part in placed.in_groups(rows_a_chunk):
                yield Chunk(self._as_rows(part, window, lane), cursor)
                cursor = None

    def _next_window(
        self, documents: Documents, cursor: Cursor, lane: LaneSpec
    ) -> tuple[Span, pieces.Pieces]:
        tokens_a_window = self._rows_a_window(lane) * self._length
        if self._split:
            window = documents.take(tokens_a_window, cut_at_multiples_of=1)
            return window, pieces.end_to_end(window, self._length)
        window = documents.take(tokens_a_window, cut_at_multiples_of=self._length)
        document, token, *_ = cursor
        seed = key("pack", lane.seed, lane.epoch, lane.number, document, token)
        return window, pieces.fitted(window, self._length, seed)

    def _as_rows(self, placed: pieces.Pieces, window: Span, lane: LaneSpec) -> Rows:
        rows = pieces.as_rows(placed, window, self._length, self._pad)
        if rows.drawn is not None and not self.mixed:
            rows.drawn[..., COUNT] = 1  # As one source of a mix, it counts its own rows.
        return self._good(rows, lane) if lane.narrow else rows

    def _rows_a_window(self, lane: LaneSpec) -> int:
        if not self._split:
            rows = _WINDOW_TOKENS // self._length
            return min(max(rows, _FEWEST_WINDOW_ROWS), _MOST_WINDOW_ROWS)
        if not lane.shuffles:  # A look at the first rows should tokenize little.
            return 1
        return max(_TOKENS_AT_ONCE // self._length, 1)
