"""Documents as rows of one length. A lane packs a window of tokens at a time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from raydl.core import arguments, fingerprint, schema
from raydl.core.columns import Columns, Jagged
from raydl.core.failure import Failure
from raydl.core.randomness import derive, key
from raydl.core.schema import Schema
from raydl.core.tree import Path
from raydl.data.time_units import TimeUnit
from raydl.data.traits import Traits
from raydl.errors import ArgumentError, ArgumentTypeError, SampleError
from raydl.sources.adapting import adapted, as_stream
from raydl.sources.base import StreamSource
from raydl.sources.pack.documents import Documents, Run, as_documents
from raydl.sources.pack.fitting import fit
from raydl.streams.base import ChunkStream, Cursor, LaneSpec, StreamData, check_counts
from raydl.streams.stages.base import Chunk, LaneCursor, Rows

_LONGEST = 1 << 24


FIELDS = ("input_ids", "position_ids", "segment_ids")
_TOKENS_AT_ONCE = 1 << 16
# Whole documents are fitted within a window of rows. These decide the order, so they never change.
_WINDOW_TOKENS, _WINDOW_ROWS = 1 << 20, (32, 128)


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
        eos, pad = arguments.optional_integer("eos", eos, None), arguments.integer("pad", pad, None)
        if not all(-(1 << 63) <= token < 1 << 63 for token in (eos or 0, pad)):
            raise ArgumentError("eos and pad must fit int64.")
        split = arguments.flag("split", split)
        super().__init__(PackData(as_stream(adapted(source)), int(length), field, eos, split, pad))


class PackData(ChunkStream):
    def __init__(
        self, source: StreamData, length: int, field: str, eos: int | None, split: bool, pad: int
    ) -> None:
        self._source, self._length, self._field = source, length, field
        self._eos, self._split, self._pad = eos, split, pad
        self.traits = Traits(row_noun=source.traits.row_noun)  # Its rows are new, and all alike.
        self.repeat, self.stated_lanes = source.repeat, source.stated_lanes
        self.file_count, self.mixed = source.file_count, source.mixed
        self.how_to_add_lanes = source.how_to_add_lanes

    def __repr__(self) -> str:
        return f"Pack({self._source!r}, length={self._length})"

    def inner_sources(self) -> list[StreamData]:
        return [self._source]

    def fingerprint(self) -> str:
        settings = {"length": self._length, "field": self._field, "split": self._split}
        own = fingerprint.of_call("Pack", {**settings, "eos": self._eos})
        return f"{own} of {self._source.fingerprint()}"

    def schema(self) -> Schema:
        return dict.fromkeys(FIELDS, schema.Array("int64", (self._length,)))

    def time_units(self) -> dict[Path, TimeUnit]:
        return {}

    def named_sources(self) -> dict[str, StreamData]:
        return self._source.named_sources()

    def error(self, index: int, failure: Failure) -> SampleError:
        """A row is known by its first document."""
        return self._source.error(index, failure)

    def default_lanes(self, batch_size: int) -> int:
        return self._source.default_lanes(batch_size)

    def check_cursor(self, cursor: Cursor) -> None:
        check_counts(cursor[:2], 2)
        self._source.check_saved(cursor[2:])

    def _chunks(self, lane: LaneSpec, at: LaneCursor) -> Iterator[Chunk[Cursor]]:
        inner = replace(lane, is_nested=True, narrow=partial(as_documents, self._field))
        documents = Documents(self._source, inner, self._eos, at.first)
        length, (least, most) = self._length, _WINDOW_ROWS
        if self._split:
            count = max(_TOKENS_AT_ONCE // length, 1) if lane.shuffles else 1
        else:
            count = min(max(_WINDOW_TOKENS // length, least), most)
        while cursor := documents.cursor():
            run = documents.take(count * length, 1 if self._split else length)
            order = key("pack", lane.seed, lane.epoch, lane.number, *cursor[:2])
            rows = self._end_to_end(run) if self._split else self._fitted(run, order)
            yield Chunk(self._good(rows, lane) if lane.narrow else rows, cursor)

    def _end_to_end(self, run: Run) -> Rows:
        total = len(run.tokens)
        starts = np.union1d(run.starts, np.arange(0, total, self._length))
        lengths = np.diff(starts, append=total)
        return self._rows(run, run.tokens, starts, lengths, starts // self._length)

    def _fitted(self, run: Run, order: int) -> Rows:
        total = len(run.tokens)
        pieces = -(-np.diff(run.starts, append=total) // self._length)  # Of each document.
        starts = np.repeat(run.starts, pieces) + _count_within(pieces) * self._length
        lengths = np.diff(starts, append=total)
        rows = fit(lengths, self._length)
        # They were filled from the longest document down, which batches must not show.
        rows = np.argsort(derive(order, np.arange(rows.max() + 1)))[rows]
        by_row = np.argsort(rows, kind="stable")
        starts, lengths = starts[by_row], lengths[by_row]
        tokens = Jagged.of(run.tokens, [total]).parts(starts, lengths).values
        return self._rows(run, tokens, starts, lengths, rows[by_row])

    def _rows(
        self, run: Run, tokens: np.ndarray, starts: np.ndarray, lengths: np.ndarray, row: np.ndarray
    ) -> Rows:
        """Given the `tokens` of all pieces in order, and each piece's start in the run and row."""
        firsts = np.flatnonzero(np.diff(row, prepend=-1))  # The first piece of each row.
        segments = _count_within(np.diff(firsts, append=len(row))) + 1
        flat = [tokens.astype(np.int64), _count_within(lengths), np.repeat(segments, lengths)]
        shape = (len(firsts), self._length)
        if len(tokens) < len(firsts) * self._length:
            is_real = np.arange(self._length) < np.add.reduceat(lengths, firsts)[:, None]
            padded = [np.full(shape, fill, np.int64) for fill in (self._pad, 0, 0)]
            for array, values in zip(padded, flat, strict=True):
                array[is_real] = values
            flat = padded
        fields = {name: values.reshape(shape) for name, values in zip(FIELDS, flat, strict=True)}

        document, drawn = np.searchsorted(run.starts, starts, side="right") - 1, None
        if run.drawn is not None:
            counts, passes = run.drawn[document].T
            begun = np.add.reduceat(counts * (starts == run.starts[document]), firsts, axis=1)
            if not self.mixed:  # Then this stream is itself the source, whose rows count.
                begun[:] = 1
            drawn = np.array([begun, np.maximum.reduceat(passes, firsts, axis=1)], np.int32).T
        return Rows(Columns(fields, len(firsts)), run.ids[document[firsts]], drawn)


def _count_within(lengths: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    before = np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.subtract(np.arange(len(before)), before, out=before)
