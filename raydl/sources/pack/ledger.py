"""Records which documents of a window went into which rows.

With that, a saved state can say which documents of a mix are used up. It could not find them by
packing the window again, since some of the mix's sources may be gone by then.
"""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from raydl.core import bitmask
from raydl.sources.pack.documents import Span
from raydl.sources.pack.pieces import Pieces
from raydl.streams.cursors import Cursor, LaneCursor
from raydl.streams.mixing import Delivered, Ranges


def of_window(window: Span, pieces: Pieces, first_document: int, goes_on: bool) -> list[Any]:
    """Returns it as JSON values. `goes_on` says that the next window has the last one's rest."""
    in_order = np.argsort(pieces.starts)
    places = np.searchsorted(window.starts, pieces.starts[in_order], side="right") - 1
    steps = np.diff(window.numbers[places], prepend=first_document)
    return [goes_on, *map(_to_text, (steps, pieces.lengths[in_order], pieces.rows[in_order]))]


def saved_note(ledger: list[Any], cursor: Cursor, rows: int) -> list[Any]:
    """Returns what a state holds once so many of the window's rows are delivered.

    That is the first document that is not used up, a mask of the used ones from there on, and the
    tokens of those that are used in part.
    """
    first_document, first_token, *_ = cursor
    goes_on, *texts = ledger
    steps, lengths, row_of_piece = map(_from_text, texts)
    documents = np.cumsum(steps)  # Of each piece, counted from the first.
    is_delivered = row_of_piece < rows

    is_used = np.ones(documents[-1] + 1, bool)  # Empty documents have no pieces.
    is_used[documents[~is_delivered]] = False
    is_used[-1] &= not goes_on
    begun = {*documents[is_delivered & ~is_used[documents]].tolist()}
    if first_token and not is_used[0]:
        begun.add(0)

    parts = []
    for document in sorted(begun):
        own = documents == document
        before = first_token if document == 0 else 0
        stops = before + np.cumsum(lengths[own])
        ranges = np.stack([stops - lengths[own], stops], axis=1)[is_delivered[own]].tolist()
        parts.append([first_document + document, _merged([[0, before], *ranges])])
    used = bitmask.leading(is_used)
    return [first_document + used, bitmask.to_text(is_used[used:]), parts]


def delivered(cursor: Cursor, note: list[Any] | None) -> Delivered:
    """Reads a saved note. There is none at the start of a window."""
    document, token, *window = cursor
    first_unused, mask, parts = note or [document, "", [[document, [[0, token]]]] if token else []]
    before = Delivered.before(LaneCursor.restored(window, document), first_unused)
    return before._replace(mask=np.append(before.mask, bitmask.from_text(mask)), parts=dict(parts))


def _merged(ranges: Ranges) -> Ranges:
    merged: Ranges = []
    for start, stop in ranges:
        if merged and merged[-1][1] == start:
            merged[-1][1] = stop
        elif start < stop:
            merged.append([start, stop])
    return merged


def _to_text(values: np.ndarray) -> str:
    """The first character is the number of bytes that each value has."""
    size = np.min_scalar_type(values.max()).itemsize
    encoded = base64.b64encode(values.astype(f"<u{size}").tobytes())
    return f"{size}{encoded.decode()}"


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text[1:]), f"<u{text[0]}").astype(np.int64)
