"""Where the records of plainly quoted CSV begin, without parsing them."""

import numpy as np

from raydl.formats.text.skipping import Piece

_QUOTE, _SPACE = b'" '


def record_starts(piece: Piece, delimiter: str, width: int, skip_spaces: bool) -> np.ndarray | None:
    """The first line of each record that is not blank, or `None` where a parser must decide."""
    if not delimiter.isascii() or delimiter == " ":
        return None
    bounds = _record_bounds(piece, delimiter, skip_spaces)
    if bounds is None:
        return None
    starts, stops = bounds[:-1], bounds[1:]
    if delimiter == "\t":  # A line that fills a row may be one, whatever its quotes.
        for line in starts[stops - starts > 1].tolist():
            if piece.text(line, line + 1).count("\t") + 1 == width:
                return None

    is_solid = np.zeros(256, bool)
    is_solid[ord("!") : ord("~") + 1] = True
    is_solid[[_QUOTE, ord(delimiter)]] = False
    first, last = piece.bounds[starts], piece.bounds[stops] - 1
    is_filled = is_solid[piece.bytes[first]] | is_solid[piece.bytes[np.minimum(first + 1, last)]]
    for record in np.flatnonzero(~is_filled).tolist():
        text = piece.text(starts[record], stops[record])
        is_filled[record] = bool(text.replace(delimiter, "").replace('"', "").strip())
        if '"' in text and not is_filled[record]:
            return None
    return starts[is_filled]


def _record_bounds(piece: Piece, delimiter: str, skip_spaces: bool) -> np.ndarray | None:
    """The lines that begin outside quotes, if those stand around whole cells or around none."""
    every, data = np.arange(len(piece) + 1), piece.bytes[: piece.bounds[-1]]
    if piece.data.find(b'"', 0, len(data)) < 0:
        return every
    is_edge = np.zeros(256, bool)
    is_edge[list(f"{delimiter}\r\n".encode())] = True
    quotes = np.flatnonzero(data == _QUOTE)
    before = data[quotes - 1]  # The last byte ends a line, as does the one before the first.
    opens = is_edge[before]
    if skip_spaces:
        is_spaced = before == _SPACE
        further = data[quotes[is_spaced] - 2]
        if (further == _SPACE).any():
            return None
        opens[is_spaced] = is_edge[further]
    if not opens.any():
        return every
    is_edge[_QUOTE] = True  # A doubled quote counts as one that closes and one that opens.
    if not ((opens | (before == _QUOTE))[::2].all() and is_edge[data[quotes[1::2] + 1]].all()):
        return None
    return every[np.searchsorted(quotes, piece.bounds) % 2 == 0]
