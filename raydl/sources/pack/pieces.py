"""Cuts a window of documents into pieces, and builds padded rows from those."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raydl.core.columns import Columns, Jagged
from raydl.core.randomness import derive
from raydl.sources.pack.documents import Span
from raydl.sources.pack.fitting import fit
from raydl.streams.rows import COUNT, PASS, Rows

FIELDS = ("input_ids", "position_ids", "segment_ids")


class Pieces(NamedTuple):
    """Parts of documents, each within one row, in the order of their rows."""

    tokens: np.ndarray  # Those of all pieces, end to end.
    starts: np.ndarray  # Where each piece begins in the window.
    lengths: np.ndarray
    rows: np.ndarray  # The row that each piece goes into.

    def in_groups(self, rows: int) -> Iterator[Pieces]:
        """Yields the pieces of so many rows at a time."""
        first_rows = np.arange(0, self.rows[-1] + 1, rows)
        bounds = [*np.searchsorted(self.rows, first_rows).tolist(), len(self.rows)]
        offsets = np.append(0, np.cumsum(self.lengths))
        for start, stop in itertools.pairwise(bounds):
            own = slice(start, stop)
            tokens = self.tokens[offsets[start] : offsets[stop]]
            yield Pieces(tokens, self.starts[own], self.lengths[own], self.rows[own])


def end_to_end(window: Span, length: int) -> Pieces:
    """Keeps the documents in order, and cuts them wherever a row ends."""
    total = len(window.tokens)
    starts = np.union1d(window.starts, np.arange(0, total, length))
    lengths = np.diff(starts, append=total)
    return Pieces(window.tokens, starts, lengths, rows=starts // length)


def fitted(window: Span, length: int, seed: int) -> Pieces:
    """Cuts only the documents that are longer than a row, and fits the pieces whole."""
    total = len(window.tokens)
    document_lengths = np.diff(window.starts, append=total)
    pieces_a_document = (document_lengths + length - 1) // length
    starts = np.repeat(window.starts, pieces_a_document)
    starts += _count_within(pieces_a_document) * length
    lengths = np.diff(starts, append=total)

    rows = fit(lengths, length)
    # The rows were filled from the longest piece down, which batches must not show.
    shuffled = np.argsort(derive(seed, np.arange(rows.max() + 1)))
    rows = shuffled[rows]

    by_row = np.argsort(rows, kind="stable")
    starts = starts[by_row]
    lengths = lengths[by_row]
    tokens = Jagged.of(window.tokens, [total]).parts(starts, lengths).values
    return Pieces(tokens, starts, lengths, rows[by_row])


def as_rows(pieces: Pieces, window: Span, length: int, pad: int) -> Rows:
    """Builds the rows. Each has the ID of its first document."""
    first_pieces = np.flatnonzero(np.diff(pieces.rows, prepend=-1))  # Of each row.
    columns = _columns(pieces, first_pieces, length, pad)
    documents = np.searchsorted(window.starts, pieces.starts, side="right") - 1
    ids = window.ids[documents[first_pieces]]
    if window.drawn is None:
        return Rows(columns, ids)

    by_piece = window.drawn[documents]
    begins_a_document = pieces.starts == window.starts[documents]
    counts = by_piece[..., COUNT] * begins_a_document[:, None]
    drawn = np.empty((len(first_pieces), *by_piece.shape[1:]), np.int32)
    drawn[..., COUNT] = np.add.reduceat(counts, first_pieces)
    drawn[..., PASS] = np.maximum.reduceat(by_piece[..., PASS], first_pieces)
    return Rows(columns, ids, drawn)


def _columns(pieces: Pieces, first_pieces: np.ndarray, length: int, pad: int) -> Columns:
    row_count = len(first_pieces)
    pieces_a_row = np.diff(first_pieces, append=len(pieces.rows))
    segments = _count_within(pieces_a_row) + 1
    flat = {
        "input_ids": pieces.tokens.astype(np.int64),
        "position_ids": _count_within(pieces.lengths),
        "segment_ids": np.repeat(segments, pieces.lengths),
    }
    if len(pieces.tokens) == row_count * length:
        full = {name: values.reshape(row_count, length) for name, values in flat.items()}
        return Columns(full, row_count)

    tokens_a_row = np.add.reduceat(pieces.lengths, first_pieces)
    is_token = np.arange(length) < tokens_a_row[:, None]
    padded = {}
    for name, values in flat.items():
        padded[name] = np.full((row_count, length), pad if name == "input_ids" else 0, np.int64)
        padded[name][is_token] = values
    return Columns(padded, row_count)


def _count_within(lengths: np.ndarray) -> np.ndarray:
    """Counts from 0 within each run: [2, 3] gives [0, 1, 0, 1, 2]."""
    before = np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.subtract(np.arange(len(before)), before, out=before)
