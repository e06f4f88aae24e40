"""Finds where the records of plainly quoted CSV begin, so that a resume need not parse them."""

import numpy as np

from raydl.formats.text.skipping import Excerpt

_QUOTE = ord('"')
_SPACE = ord(" ")


def record_starts(
    excerpt: Excerpt, delimiter: str, width: int, skip_spaces: bool
) -> np.ndarray | None:
    """Returns the first line of each record that is not blank, or `None` if only a parser can."""
    if not delimiter.isascii() or delimiter == " ":
        return None
    bounds = _record_bounds(excerpt, delimiter, skip_spaces)
    if bounds is None:
        return None
    starts = bounds[:-1]
    stops = bounds[1:]
    if delimiter == "\t":  # A line that fills a row may be one, whatever its quotes.
        for line in starts[stops - starts > 1].tolist():
            if excerpt.text(line, line + 1).count("\t") + 1 == width:
                return None

    # A record is not blank if one of its first two bytes is visible text. Others get a close look.
    is_solid = np.zeros(256, bool)
    is_solid[ord("!") : ord("~") + 1] = True
    is_solid[[_QUOTE, ord(delimiter)]] = False
    first = excerpt.bounds[starts]
    second = np.minimum(first + 1, excerpt.bounds[stops] - 1)
    is_filled = is_solid[excerpt.bytes[first]] | is_solid[excerpt.bytes[second]]
    for record in np.flatnonzero(~is_filled).tolist():
        text = excerpt.text(starts[record], stops[record])
        is_filled[record] = bool(text.replace(delimiter, "").replace('"', "").strip())
        if '"' in text and not is_filled[record]:
            return None
    return starts[is_filled]


def _record_bounds(excerpt: Excerpt, delimiter: str, skip_spaces: bool) -> np.ndarray | None:
    """Returns the lines that begin outside quotes, if quotes stand around whole cells or none."""
    every = np.arange(len(excerpt) + 1)
    data = excerpt.bytes[: excerpt.bounds[-1]]
    if excerpt.data.find(b'"', 0, len(data)) < 0:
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
    all_open_a_cell = (opens | (before == _QUOTE))[::2].all()
    all_close_a_cell = is_edge[data[quotes[1::2] + 1]].all()
    if not (all_open_a_cell and all_close_a_cell):
        return None
    return every[np.searchsorted(quotes, excerpt.bounds) % 2 == 0]
