"""Parses YOLO's label files. Each line is an object, in fractions of the image's size."""

import math
from array import array

import numpy as np

from raydl.errors import DataError
from raydl.formats.small_files import lines_of
from raydl.formats.yolo.description import Description
from raydl.storage.listing import File

_MOST_OVERHANG = 0.25  # A box may reach a little past an image's edge.


class Objects:
    """Collects the objects of one file after another."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._labels = array("q")
        self._corners = array("f")
        self._points = array("f")

    def __len__(self) -> int:
        return len(self._labels)

    def add(self, content: bytes, file: File) -> None:
        for number, line in enumerate(lines_of(content, file), 1):
            try:
                if words := line.split():
                    self._add_object(words)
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

    def _add_object(self, words: list[str]) -> None:
        label, *values = map(float, words)
        if not math.isfinite(label + sum(values)):
            raise ValueError("a number is not finite")
        classes = len(self._description.classes)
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
