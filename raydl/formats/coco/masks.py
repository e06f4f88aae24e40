"""Draws COCO's polygons and run-length codes, with the same pixels as pycocotools.

Both become *switches*: the ascending places, counted column by column, where a mask turns on and
off in turn.
"""

import itertools

import numpy as np

from raydl.errors import DataError

# COCO draws an outline on a grid this much finer than the pixels. A column of pixels switches
# where the outline steps from its middle grid line to the next.
_FINE = 5
_MIDDLE = 2
LARGEST_COORDINATE = 10**8  # So that it fits in an int32 on that grid.


def on_grid(coordinates: np.ndarray) -> np.ndarray:
    return (coordinates * _FINE + 0.5).astype(np.int32)


def polygon_switches(
    corners: np.ndarray, bounds: np.ndarray, height: int, width: int
) -> list[np.ndarray]:
    """Returns those of each polygon `corners[bounds[i] : bounds[i + 1]]`, as (x, y) on the grid."""
    following = np.arange(1, len(corners) + 1)
    following[bounds[1:] - 1] = bounds[:-1]
    x, y = corners.T.astype(np.int64)
    x_end = x[following]
    y_end = y[following]
    first = np.maximum((np.minimum(x, x_end) + _MIDDLE) // _FINE, 0)
    last = np.minimum((np.maximum(x, x_end) - _MIDDLE - 1) // _FINE, width - 1)
    counts = np.maximum(last - first + 1, 0)
    before = np.concatenate([[0], np.cumsum(counts)])
    edges = np.repeat(np.arange(len(x)), counts)
    columns = np.arange(len(edges)) + (first - before[:-1])[edges]

    heights = _crossings(x, y, x_end, y_end, edges, columns * _FINE + _MIDDLE)
    places = columns * height + ((heights + _MIDDLE) // _FINE).clip(0, height)
    spans = itertools.pairwise(before[bounds].tolist())
    return [np.sort(places[start:stop]) for start, stop in spans]


def _crossings(
    x: np.ndarray,
    y: np.ndarray,
    x_end: np.ndarray,
    y_end: np.ndarray,
    edges: np.ndarray,
    lines: np.ndarray,
) -> np.ndarray:
    """Returns the lesser y of the step in which each edge passes from x = `lines` to the next.

    An edge is walked up its longer axis, and the other coordinate is rounded. The order of the
    floating-point operations decides ties, so it must stay.
    """
    is_steep = np.abs(y_end - y) > np.abs(x_end - x)
    along, across = np.where(is_steep, [y_end - y, x_end - x], [x_end - x, y_end - y])
    x, y = np.where(along < 0, [x_end, y_end], [x, y])
    slopes = across / np.where(along, along, 1)
    x = x[edges]
    y = y[edges]
    slopes = slopes[edges]

    heights = (y + slopes * (lines - x + (slopes < 0)) + 0.5).astype(np.int64)
    steep = np.flatnonzero(is_steep[edges])
    x = x[steep]
    slopes = slopes[steep]
    lines = lines[steep]
    nearest = np.rint((lines + 0.5 - x) / slopes)
    has_passed = (x + slopes * nearest + 0.5 >= lines + 1) == (slopes > 0)
    heights[steep] = y[steep] + nearest - has_passed
    return heights


def run_switches(counts: object, pixels: int) -> np.ndarray:
    """Reads run lengths that begin with a run of zeros: a list, or COCO's compressed text."""
    runs = _decompress(counts) if isinstance(counts, str) else np.asarray(counts)
    if runs.ndim != 1 or runs.dtype.kind != "i" or (runs < 0).any():
        raise DataError("its RLE counts are not run lengths")
    ends = np.cumsum(runs)
    if ends[-1] != pixels:
        raise DataError(f"its RLE covers {ends[-1]} pixels, but the image has {pixels}")
    return ends[: len(ends) & ~1]


def _decompress(text: str) -> np.ndarray:
    """A character holds five bits of a signed number, lowest first, and whether more follow.

    From the fourth on, a number is the difference from the run two before.
    """
    codes = np.frombuffer(text.encode(), np.uint8) - np.uint8(ord("0"))
    if not len(codes) or codes.max() >= 64 or codes[-1] >= 32:
        raise DataError("its compressed RLE is cut off or damaged")
    lasts = np.flatnonzero(codes < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    digits = (codes & 31).astype(np.int64)
    digits[lasts] = (digits[lasts] ^ 16) - 16
    places = np.arange(len(codes)) - np.repeat(firsts, lasts - firsts + 1)
    runs = np.add.reduceat(digits << 5 * places, firsts)
    for same_value in (runs[1::2], runs[2::2]):
        np.cumsum(same_value, out=same_value)
    return runs


def paint(mask: np.ndarray, switches: np.ndarray) -> None:
    """Adds a region to an (H, W) mask."""
    if not len(switches):
        return
    height = len(mask)
    left = int(switches[0]) // height
    right = (int(switches[-1]) + height - 1) // height
    stops = np.concatenate([[left * height], switches, [right * height]])
    values = (np.arange(len(stops) - 1) & 1).astype(np.uint8)
    columns = np.repeat(values, stops[1:] - stops[:-1]).reshape(-1, height)
    # Transposing is the slow part, so it is kept to the region's box.
    rows = np.flatnonzero(columns.max(axis=0, initial=0))
    if len(rows):
        inside = slice(rows[0], rows[-1] + 1)
        mask[inside, left:right] |= np.ascontiguousarray(columns[:, inside].T)
