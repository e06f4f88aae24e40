"""A lane of a pack takes a window of its source's tokens at a time, and cuts it into rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from raydl.core import arguments, fingerprint
from raydl.core.failure import Failure
from raydl.core.randomness import key
from raydl.core.schema import Schema
from raydl.core.tree import Path
from raydl.data.time_units import TimeUnit
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, SampleError, StateMismatchError
from raydl.sources.pack import ledger, pieces
from raydl.sources.pack.documents import Documents, Span
from raydl.sources.pack.fields import Fields, as_vector, example_documents, value_at
from raydl.sources.pack.narrowing import Cost, Narrowing, without_tokens
from raydl.streams.base import MOST_DOCUMENTS_A_WINDOW, ChunkStream, LaneSpec, StreamData, Window
from raydl.streams.cursors import Cursor, LaneCursor
from raydl.streams.lineage import Lineage
from raydl.streams.mixing import ONLY_PACK_AROUND_A_REMIX, Delivered, Mixer, Start
from raydl.streams.rows import COUNT, Chunk, Rows

_TOKENS_AT_ONCE = 1 << 16
_MOST_THINNING = 4  # Smaller windows would cost more time than the rows in them.
_TOKENS_READ_AGAIN = 1 << 17
_FEWEST_DOCUMENTS_A_WINDOW = 8
_BYTES_A_TOKEN = 16  # Half of what the four fields take, since each chunk has a high fixed cost.
# Whole documents are fitted within a window of rows. These decide the order, so they never change.
_WINDOW_TOKENS = 1 << 20
_FEWEST_WINDOW_ROWS = 32
_MOST_WINDOW_ROWS = 128
# Each of these takes about half a minute to count.
_MOST_STORED_TOKENS_COUNTED = 1 << 29
_MOST_MADE_TOKENS_COUNTED = 1 << 25
_TOKENS_A_DOCUMENT_COUNTS_FOR = 64  # At least, since each has a fixed cost.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `Pack`."""

    length: int
    field: str
    eos: int | None
    split: bool
    pad: int
    keep: tuple[str, ...]
    too_long: str | None
    cost: Cost | None


class _Survey(NamedTuple):
    """What the first documents show."""

    fields: Fields
    mean_tokens: float | None  # `None` if this process cannot read any.


class _Packed(NamedTuple):
    """One window."""

    cursor: Cursor
    documents: Span
    pieces: pieces.Pieces
    ends_within_a_document: bool


class PackData(ChunkStream):
    """Its cursor is that of its `Documents` at the start of a window."""

    def __init__(self, source: StreamData, settings: Settings) -> None:
        self._source = source
        self._settings = settings
        self._surveyed: _Survey | None = None
        # Its rows are new, and all alike.
        self.traits = Traits(row_noun=source.traits.row_noun, listed_fields=settings.keep)
        self.repeat = source.repeat
        self.shuffles = source.shuffles
        self.stated_lanes = source.stated_lanes
        self.file_count = source.file_count
        self.mixed = source.mixed
        self.how_to_add_lanes = source.how_to_add_lanes

    def __repr__(self) -> str:
        return f"Pack({self._source!r}, length={self._settings.length})"

    def inner_sources(self) -> list[StreamData]:
        return [self._source]

    def fingerprint(self) -> str:
        settings = self._settings
        changes_rows = settings.too_long in ("truncate", "drop")
        described = {
            "length": settings.length,
            "field": settings.field,
            "split": settings.split,
            "eos": settings.eos,
            "keep": list(settings.keep) or None,
            "too_long": settings.too_long if changes_rows else None,
            "cost": settings.cost and fingerprint.of_object(settings.cost, name="function"),
        }
        return f"{fingerprint.of_call('Pack', described)} of {self._source.fingerprint()}"

    def user_objects(self) -> list[object]:
        cost = self._settings.cost
        return [*self._source.user_objects(), *([cost] if cost else [])]

    def unify_types(self) -> None:
        self._survey()  # Once, and not in each reader.

    def schema(self) -> Schema:
        return self._survey().fields.schema(self._settings.length)

    def time_units(self) -> dict[Path, TimeUnit]:
        return {}

    def named_streams(self) -> list[tuple[str, StreamData]]:
        return self._source.named_streams()

    def error(self, index: int, failure: Failure) -> SampleError:
        """Names the row's first document."""
        return self._source.error(index, failure)

    def unpacked(self, ids: np.ndarray) -> np.ndarray:
        return ids[:0]

    def default_lanes(self, batch_size: int) -> int:
        return self._source.default_lanes(batch_size)

    def check_cursor(self, cursor: Cursor) -> None:
        Documents.check_cursor(self._source, cursor)

    def mix_within(self) -> Mixer | None:
        return self._source.mix_within()

    def remixable_sources(self) -> Sequence[StreamData]:
        return self._source.mixed_sources()

    def cursor_around(self, start: Start) -> Cursor:
        return start.row, 0, start.row, *self._source.cursor_around(start)

    def saved_note(self, window: LaneCursor, row: int) -> list[Any] | None:
        if window.note is None or window.first is None or row == window.start:
            return None
        return ledger.saved_note(window.note, window.first, rows=row - window.start)

    def delivered_of_mix(self, window: LaneCursor, row: int) -> Delivered | None:
        if not self._source.mixed_sources():
            raise StateMismatchError(ONLY_PACK_AROUND_A_REMIX)
        if window.first is None or (window.note is None and row > window.start):
            return None
        return ledger.delivered(window.first, window.note)

    def count_rows(self, lane: LaneSpec) -> int | None:
        """Counts from known lengths, or packs the lane if its source is indexed and small."""
        settings = self._settings
        keeps_lengths = settings.eos is None and settings.too_long == "split"
        if settings.split and keeps_lengths:
            tokens = self._source.count_values(settings.field, lane)
            if tokens is not None:
                return -(-tokens // settings.length)
        documents = self._source.indexed_size()
        mean_tokens = self._survey().mean_tokens
        if documents is None or mean_tokens is None:
            return None
        is_stored = not self.user_objects() and not self._source.imports_torch()
        most = _MOST_STORED_TOKENS_COUNTED if is_stored else _MOST_MADE_TOKENS_COUNTED
        if documents * max(mean_tokens, _TOKENS_A_DOCUMENT_COUNTS_FOR) > most:
            return None
        return sum(window.pieces.row_count for window in self._windows(lane, cursor=()))

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor | None]]:
        rows_a_chunk = max(lane.bytes_a_chunk // _BYTES_A_TOKEN // self._settings.length, 1)
        lineage = self._source.lineage_of_rows(lane.lineage)
        for window in self._windows(lane, at.first or ()):
            cursor: Window | None = Window(window.cursor, self._ledger(window, lane))
            for part in window.pieces.in_groups(rows_a_chunk):
                yield Chunk(self._as_rows(part, window.documents, lane, lineage), cursor)
                cursor = None

    def _windows(self, lane: LaneSpec, cursor: Cursor) -> Iterator[_Packed]:
        settings = self._settings
        is_first_order = lane.order_version == 1
        narrow = Narrowing(
            field=settings.field,
            fields=self._survey().fields,
            length=settings.length,
            eos=settings.eos,
            too_long=settings.too_long,
            cost=settings.cost,
            as_stored=is_first_order,
        )
        inner = replace(lane, is_nested=True, narrow=narrow, cut=without_tokens)
        if not is_first_order:
            inner = replace(inner, documents_a_window=self._documents_a_window(lane))
        documents = Documents(self._source, inner, cursor)
        rows_a_window = self._rows_a_window(lane)
        while start := documents.cursor():
            rows = rows_a_window
            if settings.split and not is_first_order:
                rows = min(rows, self._rows_before(start) + 1)  # The first batch comes sooner.
            span = documents.take(
                rows * settings.length,
                cut_at_multiples_of=1 if settings.split else settings.length,
                may_exceed=is_first_order,  # That leaves each window a row that is almost empty.
            )
            placed = self._placed(span, start, lane)
            yield _Packed(start, span, placed, documents.is_within_a_document)

    def _ledger(self, window: _Packed, lane: LaneSpec) -> list[Any] | None:
        if lane.is_nested or not self._source.mixed_sources():
            return None
        first_document, *_ = window.cursor
        goes_on = window.ends_within_a_document
        return ledger.of_window(window.documents, window.pieces, first_document, goes_on)

    def _placed(self, span: Span, cursor: Cursor, lane: LaneSpec) -> pieces.Pieces:
        if self._settings.split:
            return pieces.end_to_end(span, self._settings.length)
        document, token, *_ = cursor
        seed = key("pack", lane.seed, lane.epoch, lane.number, document, token)
        return pieces.fitted(span, self._settings.length, seed)

    def _as_rows(self, placed: pieces.Pieces, span: Span, lane: LaneSpec, lineage: Lineage) -> Rows:
        settings = self._settings
        rows = pieces.as_rows(placed, span, settings.length, settings.pad, settings.keep, lineage)
        if rows.drawn is not None and not self.mixed:
            rows.drawn[..., COUNT] = 1  # As one source of a mix, it counts its own rows.
        return self._good(rows, lane) if lane.narrow else rows

    def _rows_a_window(self, lane: LaneSpec) -> int:
        length = self._settings.length
        if self._settings.split:  # A look at the first rows should tokenize little.
            tokens = _TOKENS_AT_ONCE // min(lane.thinning, _MOST_THINNING)
            return max(tokens // length, 1) if lane.shuffles else 1
        rows = min(max(_WINDOW_TOKENS // length, _FEWEST_WINDOW_ROWS), _MOST_WINDOW_ROWS)
        if self._survey().fields.may_be_large:
            rows = _FEWEST_WINDOW_ROWS
        return max(rows // lane.thinning, _FEWEST_WINDOW_ROWS // 2)

    def _rows_before(self, cursor: Cursor) -> int:
        """Estimates how many rows a lane has had."""
        document, token, *_ = cursor
        return int(document * (self._survey().mean_tokens or 1) + token) // self._settings.length

    def _documents_a_window(self, lane: LaneSpec) -> int:
        """A lane that resumes reads this many again at most, so long documents get fewer."""
        mean_tokens = max(self._survey().mean_tokens or 0, 1)
        documents = int(_TOKENS_READ_AGAIN / min(lane.thinning, _MOST_THINNING) / mean_tokens)
        return min(max(documents, _FEWEST_DOCUMENTS_A_WINDOW), MOST_DOCUMENTS_A_WINDOW)

    def _survey(self) -> _Survey:
        if self._surveyed:
            return self._surveyed
        settings = self._settings
        documents = example_documents(self._source)
        fields = Fields.of(documents, settings.field, settings.keep)
        if not documents:  # Perhaps only the readers can reach them.
            return _Survey(fields, mean_tokens=None)
        self._require_kept_fields(documents)
        tokens = [as_vector(value_at(each, settings.field), np.empty(0)) for each in documents]
        self._surveyed = _Survey(fields, mean_tokens=sum(map(len, tokens)) / len(tokens))
        return self._surveyed

    def _require_kept_fields(self, documents: list[dict[str, object]]) -> None:
        names = list(dict.fromkeys(name for document in documents for name in document))
        dropped = set(names) - set(self._settings.keep)
        if "pixel_values" in dropped or ("images" in dropped and "mm_token_type_ids" in names):
            raise ArgumentError(
                'The documents have images among their tokens. Give Pack keep=["images"], and put '
                "T.ProcessImages into the loader's transform."
            )
        for name in self._settings.keep:
            if name not in names:
                raise ArgumentError(
                    f"keep names {name!r}, but the documents have only {arguments.listed(names)}."
                )
