"""Tells arrays that are images from arrays of vectors, such as a robot's next 16 actions.

`Normalize` and `statistics` both ask here, so that what one measures is what the other applies.
"""

import re
from functools import lru_cache

from raydl.core import schema
from raydl.imaging.lazy_image import channels_first

_IMAGE_WORDS = {"image", "img", "photo", "picture", "rgb", "video", "depth", "disparity", "mask"}
_VECTOR_WORDS = {"action", "state", "joint", "pose", "point", "keypoint", "embedding", "audio"}
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SMALLEST_SIDE = 16  # Of what passes for an image by its shape alone.


@lru_cache(1024)
def named_as_vectors(name: str) -> bool | None:
    """Returns what a field's name says, if anything. Its last telling word decides."""
    for word in reversed(_WORD.findall(name)):
        singular = word.lower().removesuffix("s")
        if singular in _VECTOR_WORDS or singular in _IMAGE_WORDS:
            return singular in _VECTOR_WORDS
    return None


def channels_and_sides(kind: schema.Array) -> tuple[int | None, ...] | None:
    """Returns the (C, H, W) of the images that such an array would be, if it can be any."""
    has_an_image_dtype = kind.dtype in ("uint8", "uint16") or kind.dtype.startswith("float")
    shape = kind.shape[-3:]
    if not has_an_image_dtype or len(shape) < 2:
        return None
    if len(shape) == 2:
        return (1, *shape)
    return shape if channels_first(shape) else (shape[2], *shape[:2])


def has_the_looks_of_an_image(kind: schema.Array) -> bool:
    """Returns whether it has integer pixels, or the height and width of a picture."""
    shape = channels_and_sides(kind)
    if shape is None:
        return False
    are_large = all(side is None or side >= _SMALLEST_SIDE for side in shape[1:])
    return are_large or kind.dtype in ("uint8", "uint16")
