"""The corner of a crop, which stays true when its image is mirrored or cropped again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from raydl.imaging import ops
from raydl.imaging.labels.bound_field import BoundField, LostBinding


@dataclass(frozen=True)
class CropCorner(BoundField):
    """Holds the (top, left) at which an image lies in the whole that it was cut from.

    A step moves that whole along with the image. So after a flip, the corner is the one that the
    same crop has in the flipped whole.
    """

    whole: ops.Size = (0, 0)

    def moved_by(self, op: ops.Geometric) -> Self:
        self.require_movable()
        size = op.output_size(self.size)
        if isinstance(op, ops.Affine):  # A slanted window has no such corner, so the old one stays.
            return self.copy_with(size=size)
        corner = np.asarray(self.value)
        if corner.shape != (2,):
            raise LostBinding("a Map has reshaped crop_top_left. Put it after the geometric steps.")
        top, left = corner.tolist()
        height, width = self.whole
        ends = [[-left, width - left], [-top, height - top], [1, 1]]
        columns, rows, _ = (op.matrix(self.size) @ ends).tolist()
        moved = np.array([round(-min(rows)), round(-min(columns))], corner.dtype)
        whole = (round(abs(rows[1] - rows[0])), round(abs(columns[1] - columns[0])))
        return self.copy_with(value=moved, size=size, whole=whole)


def cannot_follow(library: str) -> LostBinding:
    return LostBinding(
        f"crop_top_left cannot follow the geometric steps of {library}. Put them before "
        "ResizeToBucket, or use raydl's own."
    )
