"""Reads a lane of documents as one long sequence of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import DataError
from raydl.sources.pack.narrowing import Narrowed
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import COUNT, drawn_once

_MOST_EMPTY_CHUNKS = 1000


class Span(NamedTuple):
    """Consecutive tokens. The fields after `per_token` have a value for each of their documents."""

    per_token: dict[str, np.ndarray]  # It has `labels` only if some document may have its own.
    starts: np.ndarray  # Where the document begins among the tokens.
    numbers: np.ndarray  # Its number in the lane.
    costs: np.ndarray
    kept: list[tuple[Any, ...]]
    ids: np.ndarray  # As in `Rows`, and so is `drawn`.
    drawn: np.ndarray | None

    @property
    def token_count(self) -> int:
        return len(self.per_token["input_ids"])

    @classmethod
    def join(cls, parts: Sequence[Span]) -> Span:
        lengths = [part.token_count for part in parts]
        offsets = np.cumsum(lengths) - lengths
        starts = [part.starts + offset for part, offset in zip(parts, offsets, strict=True)]
        drawn = [part.drawn for part in parts if part.drawn is not None]
        per_token = {}
        for name in max((part.per_token for part in parts), key=len):
            own = [part.per_token.get(name, part.per_token["input_ids"]) for part in parts]
            per_token[name] = np.concatenate(own)
        return cls(
            per_token=per_token,
            starts=np.concatenate(starts),
            numbers=np.concatenate([part.numbers for part in parts]),
            costs=np.concatenate([part.costs for part in parts]),
            kept=[values for part in parts for values in part.kept],
            ids=np.concatenate([part.ids for part in parts]),
            drawn=np.concatenate(drawn) if drawn else None,
        )


class Documents:
    """Its cursor is the next token's document, its place in that, and the source's window.

    Places count what the documents cost. That is their tokens, unless they are never cut.
    """

    def __init__(self, source: StreamData, lane: LaneSpec, cursor: Cursor) -> None:
        document, token, *window = cursor or (0, 0)
        at = LaneCursor.restored(window, document) if window else LaneCursor()
        self._source = source
        self._is_mixed = lane.is_mixed
        self._counts = lane.context.counts
        self._chunks = source.open(lane, at)
        self._first_uncounted = document + (token > 0)
        self._load_chunk()
        while not self._at.is_end and not self._at.holding(document):
            self._load_chunk()
        if not self._at.is_end:
            self._next_place = int(self._bounds[document - self._first_document]) + token

    @staticmethod
    def check_cursor(source: StreamData, cursor: Cursor) -> None:
        document, token, *window = cursor
        check_counts([document, token], 2)
        source.check_saved(window)

    def cursor(self) -> Cursor | None:
        """Returns `None` if no token is left."""
        if not self._has_token():
            return None
        in_chunk = self._document_at(self._next_place)
        document = self._first_document + in_chunk
        token = self._next_place - int(self._bounds[in_chunk])
        window = self._at.holding(document)
        assert window
        return document, token, *window.saved()

    @property
    def is_within_a_document(self) -> bool:
        return bool(self._bounds[self._document_at(self._next_place)] < self._next_place)

    def take(self, count: int, *, cut_at_multiples_of: int, may_exceed: bool) -> Span:
        """Takes about `count` tokens, up to where a document ends or may be cut."""
        parts = []
        while count > 0 and self._has_token():
            wanted = min(self._next_place + count, int(self._bounds[-1]))
            stop = self._cut_near(wanted, cut_at_multiples_of, may_exceed)
            if stop > self._next_place:
                count -= stop - self._next_place
                parts.append(self._take_until(stop))
            if stop < wanted:
                break
        return Span.join(parts)

    def _cut_near(self, place: int, cut_size: int, may_exceed: bool) -> int:
        document = self._document_at(place - 1)
        start, end = self._bounds[document : document + 2].tolist()
        later_cut = min(place + (start - place) % cut_size, end)
        if may_exceed or later_cut == place:
            return later_cut
        return place - (place - start) % cut_size

    def _take_until(self, stop: int) -> Span:
        chunk = self._chunk
        start = self._next_place
        self._next_place = stop
        first = self._document_at(start)
        last = self._document_at(stop - 1)
        documents = first + np.flatnonzero(chunk.tokens.lengths[first : last + 1])

        offsets = chunk.tokens.offsets
        first_token = offsets[first] + start - self._bounds[first]
        stop_token = offsets[last + 1] + stop - self._bounds[last + 1]
        drawn = None
        if self._drawn is not None:
            drawn = self._drawn[documents]
            if offsets[first] < first_token:
                drawn[0, :, COUNT] = 0  # It was counted where it began.
        ends = np.minimum(self._bounds[documents + 1], stop)
        return Span(
            per_token={name: each[first_token:stop_token] for name, each in self._values.items()},
            starts=np.maximum(offsets[documents], first_token) - first_token,
            numbers=self._first_document + documents,
            costs=ends - np.maximum(self._bounds[documents], start),
            kept=chunk.kept[documents].values,
            ids=self._ids[documents],
            drawn=drawn,
        )

    def _has_token(self) -> bool:
        empty_chunks = 0
        while self._next_place == self._bounds[-1] and not self._at.is_end:
            self._load_chunk()
            empty_chunks += 1
            if empty_chunks > _MOST_EMPTY_CHUNKS and self._source.repeat:
                raise DataError(f"The documents of {self._source!r} have no tokens to pack.")
        return not self._at.is_end

    def _load_chunk(self) -> None:
        rows, self._at = next(self._chunks)
        chunk = Narrowed.of(rows.columns)
        self._chunk = chunk
        self._values = _values_of(chunk)
        costs = np.where(chunk.tokens.lengths > 0, chunk.costs, 0)
        self._bounds = np.append(0, np.cumsum(costs, dtype=np.int64))
        self._first_document = self._at.stop - len(rows.ids)
        self._ids = rows.ids
        self._drawn = rows.drawn
        if rows.drawn is None and self._is_mixed:
            self._drawn = drawn_once(len(rows.ids))
        self._next_place = 0
        counted = max(self._first_uncounted - self._first_document, 0)
        self._counts["too_long"] += int(np.count_nonzero(chunk.is_too_long[counted:]))

    def _document_at(self, place: int) -> int:
        return int(np.searchsorted(self._bounds, place, side="right")) - 1


def _values_of(chunk: Narrowed) -> dict[str, np.ndarray]:
    """Returns each per-token field's values. A document without labels has its tokens as those."""
    tokens = chunk.tokens
    values = {"input_ids": tokens.values}
    if len(chunk.labels.values):
        labels = tokens.values.astype(np.result_type(tokens.values, chunk.labels.values))
        labels[np.repeat(chunk.labels.lengths > 0, tokens.lengths)] = chunk.labels.values
        values["labels"] = labels
    return values | {name: column.values for name, column in chunk.per_token.items()}
