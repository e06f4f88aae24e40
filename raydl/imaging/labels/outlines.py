"""The convex polygon in which an image has pixels of its own, and none that a step has added."""

import numpy as np

from raydl.imaging.ops import Size

Outline = tuple[tuple[float, float], ...]


def whole(size: Size) -> Outline:
    height, width = size
    return (0, 0), (width, 0), (width, height), (0, height)


def moved(outline: Outline, matrix: np.ndarray, size: Size) -> Outline:
    """Applies an affine matrix, and cuts off what is then outside an image of this size."""
    (xx, xy, shift_x), (yx, yy, shift_y) = matrix[:2].tolist()
    outline = tuple((xx * x + xy * y + shift_x, yx * x + yy * y + shift_y) for x, y in outline)
    height, width = size
    outline = _cut(outline, [x for x, _ in outline])
    outline = _cut(outline, [y for _, y in outline])
    outline = _cut(outline, [width - x for x, _ in outline])
    return _cut(outline, [height - y for _, y in outline])


def _cut(outline: Outline, margins: list[float]) -> Outline:
    """Keeps the part inside a line, given how far inside it each corner is."""
    margins = [round(margin, 6) for margin in margins]  # Or rounding would make tiny edges.
    if min(margins, default=0) >= 0:
        return outline
    kept = []
    for number, ((x, y), margin) in enumerate(zip(outline, margins, strict=True)):
        last_x, last_y = outline[number - 1]
        last_margin = margins[number - 1]
        if margin * last_margin < 0:
            share = last_margin / (last_margin - margin)
            kept.append((last_x + share * (x - last_x), last_y + share * (y - last_y)))
        if margin >= 0:
            kept.append((x, y))
    return tuple(kept)
