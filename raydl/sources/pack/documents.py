"""Reads a lane of documents as one long sequence of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.columns import Jagged
from raydl.errors import DataError
from raydl.sources.pack.tokens import fit_int32, only_tokens
from raydl.streams.base import LaneSpec, StreamData
from raydl.streams.cursors import Cursor, LaneCursor, check_counts
from raydl.streams.rows import COUNT

_MOST_EMPTY_CHUNKS = 1000


class Span(NamedTuple):
    """Consecutive tokens. The other arrays have a value for each document among them."""

    tokens: np.ndarray
    starts: np.ndarray  # Where the document begins in `tokens`.
    ids: np.ndarray  # As in `Rows`, and so is `drawn`.
    drawn: np.ndarray | None

    @classmethod
    def join(cls, parts: Sequence[Span]) -> Span:
        lengths = [len(part.tokens) for part in parts]
        offsets = np.cumsum(lengths) - lengths
        starts = [part.starts + offset for part, offset in zip(parts, offsets, strict=True)]
        drawn = [part.drawn for part in parts if part.drawn is not None]
        return cls(
            tokens=np.concatenate([part.tokens for part in parts]),
            starts=np.concatenate(starts),
            ids=np.concatenate([part.ids for part in parts]),
            drawn=np.concatenate(drawn) if drawn else None,
        )


class Documents:
    """Its cursor is the next token's document, its place in that, and the source's window."""

    def __init__(self, source: StreamData, lane: LaneSpec, eos: int | None, cursor: Cursor) -> None:
        document, token, *window = cursor or (0, 0)
        at = LaneCursor.restored(window, document) if window else LaneCursor()
        self._source = source
        self._eos = eos
        self._chunks = source.open(lane, at)
        self._load_chunk()
        while not self._at.is_end and not self._at.holding(document):
            self._load_chunk()
        if not self._at.is_end:
            self._next_token = int(self._tokens.offsets[document - self._first_document]) + token

    @staticmethod
    def check_cursor(source: StreamData, cursor: Cursor) -> None:
        document, token, *window = cursor
        check_counts([document, token], 2)
        source.check_saved(window)

    def cursor(self) -> Cursor | None:
        """Returns `None` if no token is left."""
        if not self._has_token():
            return None
        in_chunk = self._document_of(self._next_token)
        document = self._first_document + in_chunk
        token = self._next_token - int(self._tokens.offsets[in_chunk])
        window = self._at.holding(document)
        assert window
        return document, token, *window.saved()

    def take(self, count: int, *, cut_at_multiples_of: int) -> Span:
        """Takes `count` tokens, and goes on to where the last document ends or may be cut."""
        parts = []
        while count > 0 and self._has_token():
            parts.append(self._take_from_chunk(count, cut_at_multiples_of))
            count -= len(parts[-1].tokens)
        return Span.join(parts)

    def _take_from_chunk(self, count: int, cut_size: int) -> Span:
        offsets = self._tokens.offsets
        start = self._next_token
        stop = min(start + count, len(self._tokens.values))
        first = self._document_of(start)
        last = self._document_of(stop - 1)
        next_cut = stop + (offsets[last] - stop) % cut_size
        stop = int(min(next_cut, offsets[last + 1]))
        self._next_token = stop

        lengths = np.diff(offsets[first : last + 2])
        documents = first + np.flatnonzero(lengths)
        drawn = None
        if self._drawn is not None:
            drawn = self._drawn[documents]
            if offsets[first] < start:
                drawn[0, :, COUNT] = 0  # It was counted where it began.
        return Span(
            tokens=self._tokens.values[start:stop],
            starts=np.maximum(offsets[documents], start) - start,
            ids=self._ids[documents],
            drawn=drawn,
        )

    def _has_token(self) -> bool:
        empty_chunks = 0
        while self._next_token == len(self._tokens.values) and not self._at.is_end:
            self._load_chunk()
            empty_chunks += 1
            if empty_chunks > _MOST_EMPTY_CHUNKS and self._source.repeat:
                raise DataError(f"The documents of {self._source!r} have no tokens to pack.")
        return not self._at.is_end

    def _load_chunk(self) -> None:
        rows, self._at = next(self._chunks)
        self._tokens: Jagged = only_tokens(None, rows.columns).fields
        if self._eos is not None:
            self._tokens = _with_eos(self._tokens, self._eos)
        self._first_document = self._at.stop - len(rows.ids)
        self._ids = rows.ids
        self._drawn = rows.drawn
        self._next_token = 0

    def _document_of(self, token: int) -> int:
        return int(np.searchsorted(self._tokens.offsets, token, side="right")) - 1


def _with_eos(documents: Jagged, eos: int) -> Jagged:
    dtype = np.result_type(documents.values, np.int32 if fit_int32(eos) else np.int64)
    values = np.insert(documents.values.astype(dtype, copy=False), documents.offsets[1:], eos)
    return Jagged(values, documents.offsets + np.arange(len(documents) + 1))
