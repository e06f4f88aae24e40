"""What a machine without DALI, such as a laptop, does in its place."""

import importlib.util
from functools import cache
from typing import Any

import numpy as np

from raydl.errors import MissingExtraError
from raydl.imaging import encoded
from raydl.imaging.encoded import Encoded
from raydl.imaging.ops import Crop

_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}


@cache
def is_missing() -> bool:
    """Returns whether DALI is not installed. Importing it to find out would take a second."""
    return not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def decode_16_bits(file: Encoded, mode: str) -> np.ndarray:
    """Decodes the whole image to DALI's values, and refuses a file for which Pillow cannot."""
    pixels = encoded.decode_with_pillow(file, mode, Crop(0, 0, *file.size))
    image: Any = encoded.open_image(file.data)
    if image.mode in ("1", "L") or image.mode.startswith("I"):
        return pixels
    if mode != "L" and image.format in ("JPEG", "MPO", "WEBP", "GIF", "BMP", "PNG"):
        stored = image.tile[0].args if image.format == "PNG" else ""
        if ";16" not in stored:
            return pixels
        if stored in _LOW_BYTES:
            # Pillow keeps the high byte of each value. With the other byte order, it keeps the low.
            image.tile = [image.tile[0]._replace(args=_LOW_BYTES[stored])]
            return pixels & 0xFF00 | encoded.pillow_pixels(image, mode)
    raise MissingExtraError(
        f'Decode(dtype="uint16", mode="{mode}") needs DALI for a {image.format} image in colour. '
        'Install nvidia-dali-cuda120, which is only for Linux, or read PNG files with mode="RGB".'
    )
