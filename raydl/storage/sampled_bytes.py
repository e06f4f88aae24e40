"""A digest of pieces of files, which tells files apart that have the same names and sizes.

Saved states hold it, so the choice of pieces never changes.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from raydl.storage.fetcher import Fetcher, Span
from raydl.storage.listing import File, Listing

_MOST_FILES = 128
_PIECES = 256  # Of all files together.
_PIECE_BYTES = 8 << 10
_GZIP = b"\x1f\x8b\x08"


def digest_of_files(listings: Sequence[Listing], fetcher: Fetcher) -> str | None:
    """Returns `None` if there is no file, or if a server would send whole files for the pieces."""
    files = _evenly_spaced(listings)
    if not files or not all(file.store.has_ranges(file.path) for file in files):
        return None
    spans = [span for file in files for span in _pieces(file, _PIECES // len(files))]
    state = hashlib.blake2b(digest_size=6)
    for span, piece in zip(spans, fetcher.read(spans), strict=True):
        if span.offset == 0 and piece.startswith(_GZIP):
            piece = piece[8:]  # The header says when the file was compressed.
        state.update(piece)
    return state.hexdigest()


def _evenly_spaced(listings: Sequence[Listing]) -> list[File]:
    starts = np.cumsum([0, *map(len, listings)])
    total = int(starts[-1])
    files = []
    for number in _spread(total - 1, min(total, _MOST_FILES)):
        owner = int(np.searchsorted(starts, number, side="right")) - 1
        files.append(listings[owner][number - int(starts[owner])])
    return files


def _pieces(file: File, count: int) -> list[Span]:
    """They include both ends: many formats keep a checksum or statistics at the far one."""
    if not file.size:
        return []
    if file.size <= count * _PIECE_BYTES:
        return [Span(file, 0, file.size)]
    offsets = _spread(file.size - _PIECE_BYTES, count)
    return [Span(file, offset, _PIECE_BYTES) for offset in offsets]


def _spread(last: int, count: int) -> list[int]:
    """Returns `count` evenly spaced integers from 0 to `last`."""
    return [number * last // max(count - 1, 1) for number in range(count)]
