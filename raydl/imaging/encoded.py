"""Image files: what their headers say, and Pillow's decoding of whatever DALI does not take."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np

from raydl.errors import BadImage, describe
from raydl.imaging.ops import Crop, Size

CHANNELS = {"RGB": 3, "BGR": 3, "RGBA": 4, "L": 1}
MAX_PIXELS = 1 << 27
_ROWS_OF_CONTEXT = 64  # Colour is stored coarsely, and is blended with that of the next blocks.
_ORIENTATION_TAG = 0x0112
_PROGRESSIVE = 0xC2
_BASELINE_OR_PROGRESSIVE = (0xC0, 0xC1, _PROGRESSIVE)
_APP1, _START_OF_SCAN = 0xE1, 0xDA
# Pillow knows more, but some of those run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")


class Encoded(NamedTuple):
    data: bytes
    size: Size  # As it decodes, before any EXIF turn.
    orientation: int
    # Where the header of a whole and ordinary JPEG gives its height. Only of such a file is it
    # safe to decode just a region; for any other this is 0.
    height_at: int = 0
    shrink: int = 1  # It is decoded this many times smaller than it is stored.

    @property
    def is_progressive(self) -> bool:
        return bool(self.height_at) and self.data[self.height_at - 4] == _PROGRESSIVE


def read_header(data: bytes) -> Encoded:
    if (jpeg := _plain_jpeg(data)) is not None:
        return jpeg
    image = _open(data)
    return Encoded(data, (image.height, image.width), orientation_of(image))


def check_pixel_count(size: Size, most: int) -> None:
    if size[0] * size[1] > most:
        raise BadImage(
            f"it claims {size[0]}x{size[1]} pixels, more than Decode(max_pixels={most:,})"
        )


def orientation_of(image: Any) -> int:
    # Pillow turns a TIFF upright by itself, and getexif() would decode a PNG to look at its end.
    return 1 if image.format == "TIFF" else _orientation(image.info.get("exif", b""))


def mask_pixels(mask: Any) -> np.ndarray:
    """The stored values of a file or a Pillow image: a palette's indices, not its colours."""
    image = _open(mask) if isinstance(mask, bytes) else mask
    check_pixel_count((image.height, image.width), MAX_PIXELS)
    labels = np.asarray(image)
    return labels.transpose(2, 0, 1) if labels.ndim == 3 else labels


def as_pillow_image(pixels: np.ndarray) -> Any:
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def decode_with_pillow(file: Encoded, mode: str, window: Crop) -> np.ndarray:
    image = _open(_without_rows_below(file, window))
    try:
        left_to_do = file.shrink
        if file.shrink > 1:  # A JPEG decoder shrinks by up to 8 itself, and skips most work then.
            width = image.width
            drafted = image.draft(None, tuple(max(side // file.shrink, 1) for side in image.size))
            left_to_do //= round(width / drafted[1][2]) if drafted else 1
        return window.cut(shrunk(pillow_pixels(image, mode), left_to_do))
    except MemoryError:
        raise
    except Exception as error:
        raise BadImage(f"the {image.format} image is damaged ({describe(error)})") from error


def shrunk(pixels: np.ndarray, factor: int) -> np.ndarray:
    """Each square of `factor` pixels becomes their mean."""
    if factor == 1:
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return np.atleast_3d(np.array(as_pillow_image(pixels).reduce(factor)))
    from PIL import Image

    planes = (Image.fromarray(plane).reduce(factor) for plane in pixels.transpose(2, 0, 1))
    return np.dstack([np.asarray(plane) for plane in planes])


def _without_rows_below(file: Encoded, window: Crop) -> bytes:
    """A JPEG whose header claims fewer rows is decoded only that far, to the same pixels."""
    at = file.height_at
    rows = (window.top + window.height) * file.shrink + _ROWS_OF_CONTEXT
    if not at or file.is_progressive or rows >= int.from_bytes(file.data[at : at + 2]):
        return file.data
    return b"".join([file.data[:at], rows.to_bytes(2), memoryview(file.data)[at + 2 :]])


def pillow_pixels(image: Any, mode: str) -> np.ndarray:
    """An HWC uint8 array in one of the modes of `CHANNELS`."""
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit values, not scale them.
        scaled = (np.asarray(image).clip(0, 65535).astype(np.uint32) + 128) // 257
        image = Image.fromarray(scaled.astype(np.uint8))
    elif image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    wanted = "RGB" if mode == "BGR" else mode
    pixels = np.array(image if image.mode == wanted else image.convert(wanted))
    return np.ascontiguousarray(pixels[..., ::-1]) if mode == "BGR" else np.atleast_3d(pixels)


def _open(data: bytes) -> Any:
    from PIL import Image, UnidentifiedImageError

    if not data:
        raise BadImage("the file is empty")
    Image.init()
    try:
        return Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        raise BadImage(f"it is no image of a known format; it begins {data[:24]!r}") from None
    except Exception as error:
        raise BadImage(f"the image's header is unusable ({describe(error)})") from error


def _plain_jpeg(data: bytes) -> Encoded | None:
    """Walk a JPEG's segments, at a tenth of Pillow's cost. Anything odd is left to Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, size, orientation, height_at = 2, None, None, 0
    try:
        while True:
            start, marker, length = struct.unpack_from(">BBH", data, at)
            if start != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker == _START_OF_SCAN:
                break
            if marker in _BASELINE_OR_PROGRESSIVE:
                bits, height, width = struct.unpack_from(">BHH", data, at + 4)
                size = (height, width) if bits == 8 and height and width else None
                height_at = at + 5
            elif marker == _APP1 and orientation is None and data.startswith(b"Exif\0", at + 4):
                orientation = _orientation(data[at + 4 : at + 2 + length])
            at += 2 + length
    except struct.error:
        return None
    # A file that was cut short would pass or fail depending on the region decoded.
    if size is None or data.rfind(b"\xff\xd9") < at:
        return None
    return Encoded(data, size, orientation or 1, height_at)


def _orientation(exif: bytes) -> int:
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, at + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
