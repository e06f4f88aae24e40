"""Cuts a window of documents into pieces, and builds padded rows from those."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from raydl.core.columns import Columns, Jagged, PerSample
from raydl.core.randomness import derive
from raydl.sources.pack.documents import Span
from raydl.sources.pack.fields import IGNORED
from raydl.sources.pack.fitting import fit
from raydl.streams.lineage import Lineage, Several
from raydl.streams.rows import COUNT, PASS, TOKENS, Rows


class Pieces(NamedTuple):
    """Parts of a window's documents, each within one row, in the order of their rows."""

    starts: np.ndarray  # Where each piece begins in the window.
    lengths: np.ndarray
    rows: np.ndarray  # The row that each piece goes into.

    @property
    def row_count(self) -> int:
        return int(self.rows[-1] - self.rows[0]) + 1

    def in_groups(self, rows: int) -> Iterator[Pieces]:
        """Yields the pieces of so many rows at a time."""
        first_rows = np.arange(0, self.row_count, rows)
        bounds = [*np.searchsorted(self.rows, first_rows).tolist(), len(self.rows)]
        for start, stop in itertools.pairwise(bounds):
            yield Pieces(self.starts[start:stop], self.lengths[start:stop], self.rows[start:stop])

    def gather(self, values: np.ndarray) -> np.ndarray:
        """Returns the pieces' values of a per-token field of the window, end to end."""
        stops = self.starts + self.lengths
        if np.array_equal(self.starts[1:], stops[:-1]):
            return values[self.starts[0] : stops[-1]]
        return Jagged.of(values, [len(values)]).parts(self.starts, self.lengths).values


def end_to_end(window: Span, length: int) -> Pieces:
    """Keeps the documents in order, and cuts them wherever a row ends."""
    total = window.token_count
    starts = np.union1d(window.starts, np.arange(0, total, length))
    return Pieces(starts, lengths=np.diff(starts, append=total), rows=starts // length)


def fitted(window: Span, length: int, seed: int) -> Pieces:
    """Cuts only the documents that are longer than a row, and fits the pieces whole."""
    pieces_a_document = (window.costs + length - 1) // length
    cut_off = _count_within(pieces_a_document) * length
    starts = np.repeat(window.starts, pieces_a_document) + cut_off
    lengths = np.diff(starts, append=window.token_count)
    costs = np.minimum(np.repeat(window.costs, pieces_a_document) - cut_off, length)

    rows = fit(costs, length)
    # The rows were filled from the longest piece down, which batches must not show.
    shuffled = np.argsort(derive(seed, np.arange(rows.max() + 1)))
    rows = shuffled[rows]

    by_row = np.argsort(rows, kind="stable")
    return Pieces(starts[by_row], lengths[by_row], rows[by_row])


def as_rows(
    pieces: Pieces, window: Span, length: int, pad: int, keep: Sequence[str], lineage: Lineage
) -> Rows:
    """Builds the rows. Each has the ID of its first document."""
    first_pieces = np.flatnonzero(np.diff(pieces.rows, prepend=-1))  # Of each row.
    documents = np.searchsorted(window.starts, pieces.starts, side="right") - 1
    is_shown = ~lineage.excludes(window.ids[documents])  # For each piece.
    per_token = _padded(pieces, window, first_pieces, length, pad)
    if not is_shown.all():
        per_token = _with_only(is_shown, per_token, first_pieces, pad)

    by_row = []
    if keep or lineage.traces:
        bounds = np.searchsorted(np.flatnonzero(is_shown), first_pieces[1:])
        by_row = np.split(documents[is_shown], bounds)
    columns = Columns({**per_token, **_kept(window, by_row, keep)}, pieces.row_count)
    ids = window.ids[documents[first_pieces]]
    if lineage.traces:
        members = (window.ids[own] for own in by_row)
        ids = np.array(list(map(Several, ids, members)), object)
    if window.drawn is None:
        return Rows(columns, ids)

    by_piece = window.drawn[documents]
    begins_a_document = pieces.starts == window.starts[documents]
    begins_a_document &= is_shown
    counts = by_piece[..., COUNT] * begins_a_document[:, None]
    drawn = np.empty((len(first_pieces), *by_piece.shape[1:]), np.int32)
    drawn[..., COUNT] = np.add.reduceat(counts, first_pieces)
    drawn[..., PASS] = np.maximum.reduceat(by_piece[..., PASS], first_pieces)
    tokens = np.zeros(counts.shape, np.int32)
    source_of_piece = (by_piece[..., PASS] > 0).argmax(axis=1)
    tokens[np.arange(len(tokens)), source_of_piece] = pieces.lengths * is_shown
    drawn[..., TOKENS] = np.add.reduceat(tokens, first_pieces)
    return Rows(columns, ids, drawn)


def _padded(
    pieces: Pieces, window: Span, first_pieces: np.ndarray, length: int, pad: int
) -> dict[str, np.ndarray]:
    carried = {name: pieces.gather(values) for name, values in window.per_token.items()}
    tokens = carried.pop("input_ids")
    labels = carried.pop("labels", tokens).astype(np.int64)
    # A piece's first token cannot be predicted from the document before it.
    labels[np.cumsum(pieces.lengths) - pieces.lengths] = IGNORED
    pieces_a_row = np.diff(first_pieces, append=len(pieces.rows))
    flat = {
        "input_ids": tokens.astype(np.int64),
        "position_ids": _count_within(pieces.lengths),
        "segment_ids": np.repeat(_count_within(pieces_a_row) + 1, pieces.lengths),
        "labels": labels,
        **carried,
    }
    shape = (pieces.row_count, length)
    if len(tokens) == pieces.row_count * length:
        return {name: values.reshape(shape) for name, values in flat.items()}

    tokens_a_row = np.add.reduceat(pieces.lengths, first_pieces)
    is_token = np.arange(length) < tokens_a_row[:, None]
    padded = {}
    for name, values in flat.items():
        padded[name] = np.full(shape, _padding_of(name, pad), values.dtype)
        padded[name][is_token] = values
    return padded


def _with_only(
    is_shown: np.ndarray, per_token: dict[str, np.ndarray], first_pieces: np.ndarray, pad: int
) -> dict[str, np.ndarray]:
    """Makes padding of the other pieces, and moves none."""
    segments = per_token["segment_ids"]
    is_hidden = ~is_shown[first_pieces[:, None] + segments - 1] & (segments > 0)
    changed = {name: values.copy() for name, values in per_token.items()}
    for name, values in changed.items():
        values[is_hidden] = _padding_of(name, pad)
    return changed


def _padding_of(name: str, pad: int) -> int:
    return {"input_ids": pad, "labels": IGNORED}.get(name, 0)


def _kept(window: Span, by_row: list[np.ndarray], keep: Sequence[str]) -> dict[str, PerSample]:
    """Returns each kept field as a list for each row, given the documents of each row."""
    return {
        name: PerSample([[window.kept[each][number] for each in row.tolist()] for row in by_row])
        for number, name in enumerate(keep)
    }


def _count_within(lengths: np.ndarray) -> np.ndarray:
    """Counts from 0 within each run: [2, 3] gives [0, 1, 0, 1, 2]."""
    before = np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.subtract(np.arange(len(before)), before, out=before)
