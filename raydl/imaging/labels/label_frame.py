"""Finds the frame in which a photo was labelled, from the size that its annotations state."""

from typing import NamedTuple

import numpy as np

from raydl.errors import BadImage, DataError
from raydl.imaging.encoded import MAX_PIXELS, Encoded, read_header
from raydl.imaging.ops import Size

_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap width and height.
_MOST_OVERHANG = 1.25  # Boxes may reach a little past an image's edge.


class LabelFrame(NamedTuple):
    """Scales labels from the size that the annotations state to the size that the photo has."""

    stated: Size
    size: Size  # It differs from `stated` if the photo was resized after labelling.
    is_turned: bool = False  # Whether EXIF orientation was applied before labelling.

    def points(self, points: np.ndarray) -> np.ndarray:
        """Scales rows that begin with x and y."""
        scales = np.ones(points.shape[-1])
        scales[:2] = np.divide(self.size, self.stated)[::-1]
        return (points * scales).astype(points.dtype)

    def boxes(self, boxes: np.ndarray) -> np.ndarray:
        corners = boxes.reshape(-1, 2)
        if (corners > _MOST_OVERHANG * np.array(self.stated[::-1])).any():
            raise DataError(
                f"its boxes do not fit the size that the annotations state, {_text(self.stated)}, "
                f"and the photo is {_text(self.size)}. Correct its width and height"
            )
        return self.points(corners).reshape(-1, 4)

    def masks(self, masks: np.ndarray) -> np.ndarray:
        """Scales (N, H, W) masks. Each pixel takes the label that lies under its centre."""
        if len(masks) and self.size[0] * self.size[1] > MAX_PIXELS:
            raise DataError(
                f"the photo claims to be {_text(self.size)}, too large to scale masks to"
            )
        for axis, before, after in zip((1, 2), self.stated, self.size, strict=True):
            masks = masks.take((2 * np.arange(after) + 1) * before // (2 * after), axis)
        return masks


def find(data: bytes, stated: Size, has_objects: bool, labelled_on: str | None) -> LabelFrame:
    """Returns a photo's frame. If it has objects, exactly one frame must fit them."""
    try:
        file = read_header(data)
    except BadImage:  # Decode says so, and the user's own decoder may know the format.
        return LabelFrame(stated, stated)
    if not has_objects:
        return LabelFrame(stated, file.size)

    frames = {name: frame._replace(stated=stated) for name, frame in _frames(file).items()}
    fitting = [frame for frame in frames.values() if frame.size == stated]
    if not fitting:
        fitting = [frame for frame in frames.values() if _is_scaled(stated, frame.size)]
    if not fitting:
        raise DataError(
            f"the annotations state a size of {_text(stated)}, but the photo is "
            f"{_text(file.size)}. It was cropped, stretched or turned after labelling, or the "
            "size is wrong. Use the photo that was labelled, or correct its width and height"
        )
    if len(fitting) == 1:
        return fitting[0]
    return _chosen(frames, file.orientation, labelled_on)


def find_unstated(data: bytes, has_objects: bool, labelled_on: str | None) -> LabelFrame:
    """Returns the frame of a photo whose annotations state no size."""
    file = read_header(data)
    frames = _frames(file)
    if len(frames) == 1 or not (has_objects or labelled_on):
        return frames["stored"]
    return _chosen(frames, file.orientation, labelled_on)


def _frames(file: Encoded) -> dict[str, LabelFrame]:
    """Returns the ways in which a labelling tool may have shown the photo."""
    frames = {"stored": LabelFrame(file.size, file.size)}
    if file.orientation != 1:
        height, width = file.size
        upright = (width, height) if file.orientation in _SIDEWAYS else file.size
        frames["upright"] = LabelFrame(upright, upright, is_turned=True)
    return frames


def _chosen(frames: dict[str, LabelFrame], orientation: int, labelled_on: str | None) -> LabelFrame:
    if labelled_on is None:
        raise DataError(
            f"the photo has EXIF orientation {orientation}, and its size does not tell whether it "
            'was turned before labelling. Pass labelled_on="upright" to the source if the '
            'labelling tool showed it upright, and "stored" otherwise'
        )
    return frames[labelled_on]


def _is_scaled(before: Size, after: Size) -> bool:
    """Returns whether one factor turns both sides into their new lengths, to within a pixel."""
    least = max((new - 1) / old for old, new in zip(before, after, strict=True))
    most = min((new + 1) / old for old, new in zip(before, after, strict=True))
    return least < most


def _text(size: Size) -> str:
    return f"{size[1]} wide and {size[0]} high"
