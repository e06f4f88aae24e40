"""Parses YOLO's label files. Each line is an object, in fractions of the image's size."""

import math
from array import array

import numpy as np

from raydl.core.columns import Jagged
from raydl.errors import DataError
from raydl.formats.coco.annotations import Outlines
from raydl.formats.small_files import lines_of
from raydl.formats.yolo.description import Description
from raydl.storage.listing import File

_MOST_OVERHANG = 0.25  # A box may reach a little past an image's edge.


class Objects:
    """Collects the objects of one file after another. A line that a file repeats counts once.

    `missing_masks` is as for `Coco`, or `None` if no masks are wanted.
    """

    def __init__(self, description: Description, missing_masks: str | None) -> None:
        self.classes = description.classes
        self._description = description
        self._missing_masks = missing_masks
        self._polygons = array("f")
        self._polygon_lengths = array("q")  # Each object's number of corners, which is 0 for a box.
        self._labels = array("q")
        self._corners = array("f")
        self._points = array("f")

    def __len__(self) -> int:
        return len(self._labels)

    def add(self, content: bytes, file: File) -> None:
        seen = set()
        for number, line in enumerate(lines_of(content, file), 1):
            try:
                numbers = tuple(map(float, line.split()))
                if numbers and numbers not in seen:
                    seen.add(numbers)
                    self._add_object(numbers)
            except ValueError as error:
                raise DataError(f"{file}, line {number}: {error}. It reads {line!r:.80}.") from None

    def labels(self) -> np.ndarray:
        return np.array(self._labels, np.int64)

    def boxes(self) -> np.ndarray:
        return np.array(self._corners, np.float32).reshape(-1, 4)

    def keypoints(self) -> np.ndarray | None:
        """Returns x, y and visibility. Points that state none are visible, unless negative."""
        if self._description.keypoint_shape is None:
            return None
        points = np.array(self._points, np.float32)
        points = points.reshape(len(self), *self._description.keypoint_shape)
        if points.shape[2] == 3:
            return points
        is_labelled = (points >= 0).all(axis=2, keepdims=True)
        return np.concatenate([points, 2 * is_labelled], axis=2, dtype=np.float32)

    def outlines(self) -> Outlines | None:
        if self._missing_masks is None:
            return None
        lengths = np.array(self._polygon_lengths, np.int64)
        if not lengths.any() and (len(self) or self._missing_masks == "drop"):
            raise DataError(
                f"No label of {self._description.file} is a polygon. Leave out masks=True."
            )
        corners = np.array(self._polygons, np.float32).reshape(-1, 2)
        return Outlines(
            polygon_bounds=np.concatenate([[0], np.cumsum(lengths > 0)]),
            corners=Jagged.of(corners, lengths[lengths > 0]),
            switches=Jagged.of(np.empty(0, np.int64), np.zeros_like(lengths)),
            is_normalized=True,
        )

    def _add_object(self, numbers: tuple[float, ...]) -> None:
        label, *values = numbers
        if not math.isfinite(label + sum(values)):
            raise ValueError("a number is not finite")
        classes = len(self.classes)
        if not (label.is_integer() and 0 <= label < classes):
            raise ValueError(f"{self._description.file} has only the classes 0 to {classes - 1}")

        if shape := self._description.keypoint_shape:
            wanted = 4 + math.prod(shape)
            if len(values) != wanted:
                raise ValueError(f"kpt_shape asks for {wanted} numbers after the class")
            self._points.extend(values[4:])
            values = values[:4]
        corners = _corners(values)
        if min(corners) < -_MOST_OVERHANG or max(corners) > 1 + _MOST_OVERHANG:
            raise ValueError("coordinates must be fractions of the image's size, from 0 to 1")
        is_box = len(values) == 4
        if is_box and self._missing_masks == "drop":
            return
        if is_box and self._missing_masks == "error":
            raise ValueError(
                'it is a box, and no polygon. Pass missing_masks="drop" to leave such objects out, '
                'or "empty" to give them empty masks, or leave out masks=True'
            )
        if self._missing_masks:
            polygon = [] if is_box else values
            self._polygons.extend(polygon)
            self._polygon_lengths.append(len(polygon) // 2)
        self._labels.append(int(label))
        self._corners.extend(corners)


def _corners(values: list[float]) -> list[float]:
    """Returns the xyxy box of a centre and a size, or the one around a polygon."""
    if len(values) == 4:
        x, y, width, height = values
        if width < 0 or height < 0:
            raise ValueError("the box has a negative size")
        return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 6 or len(values) % 2:
        raise ValueError(
            "after the class must come x, y, width and height, or the corners of a polygon, "
            f"but there are {len(values)} numbers"
        )
    xs = values[::2]
    ys = values[1::2]
    return [min(xs), min(ys), max(xs), max(ys)]
